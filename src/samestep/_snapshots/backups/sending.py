"""Sends copies of a rank's snapshots, slot labels and set-up log to the other nodes of its stripe."""

import itertools
import logging
import queue
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import xxhash

from samestep._protocol.cluster import Address
from samestep._snapshots.backups import wire
from samestep._snapshots.files import File, SealedFile, read
from samestep._snapshots.store import SnapshotStore
from samestep._transport.addresses import name_address
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused

_log = logging.getLogger(__name__)

_Item = tuple[wire.Copy | wire.Sync, bytes] | None


class Sender:
    """Sends one generation's copies, with a thread and a queue for each node. The `offer` methods only queue."""

    def __init__(
        self, snapshot_store: SnapshotStore, rank: int, mates: Sequence[Address], secret: str, generation: int
    ) -> None:
        self.generation = generation
        self.error = ""
        self._snapshot_store = snapshot_store
        self._rank = rank
        self._secret = secret
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._setup_log_bytes = 0
        self._sync_count = 0
        self._answer_counts = [0] * len(mates)
        self._is_aborted = False
        self._connections: list[Connection] = []
        self._queues: list[queue.SimpleQueue[_Item]] = [queue.SimpleQueue() for _ in mates]
        for place, address in enumerate(mates):
            threading.Thread(target=self._run, args=(place, address), name="samestep-copies", daemon=True).start()

    def offer_snapshot(self, index: int) -> None:
        """With the set-up log, if that has grown."""
        setup_log = self._snapshot_store.setup_log_file
        size = setup_log.size()
        if size != self._setup_log_bytes:
            self._setup_log_bytes = size
            self._offer(setup_log, b"", read(setup_log, size))
        snapshot = self._snapshot_store.snapshots[index]
        seal = snapshot.sealed()
        if seal:
            self._offer(snapshot.file, seal.label, snapshot.body())

    def offer_slot(self, slot: SealedFile[Any]) -> None:
        """An empty slot is sent too, so that no node keeps a label whose chunks have been overwritten."""
        seal = slot.sealed()
        self._offer(slot.file, seal.label if seal else b"", b"")

    def _offer(self, file: File, label: bytes, data: bytes) -> None:
        number = self._snapshot_store.files.index(file)
        checksum = xxhash.xxh3_64_intdigest(label + data)
        with self._changed:
            copy = wire.Copy(self._rank, number, (self.generation, next(self._numbers)), label, len(data), checksum)
            for items in self._queues:
                items.put((copy, data))

    def flush(self) -> bool:
        """Returns whether every node has all that was offered. If not, the generation is over."""
        with self._changed:
            self._sync_count += 1
            count = self._sync_count
            for items in self._queues:
                items.put((wire.Sync(), b""))
            self._changed.wait_for(lambda: self._is_aborted or self.error or min(self._answer_counts) >= count)
            return not (self._is_aborted or self.error)

    def abort(self) -> None:
        """Aborts the sending, and wakes a `flush` that waits."""
        with self._changed:
            self._is_aborted = True
            for connection in self._connections:
                connection.interrupt()
            for items in self._queues:
                items.put(None)
            self._changed.notify_all()

    def _run(self, place: int, address: Address) -> None:
        try:
            with closing(Connection.open(address, self._secret, wire.Answer)) as connection:
                with self._changed:
                    self._connections.append(connection)
                connection.send(wire.Open(self.generation))
                while (item := self._queues[place].get()) and not self._is_aborted:
                    self._send(place, connection, *item)
        except (OSError, HandshakeRefused) as error:
            _log.debug("copies of generation %d to %s ended: %s", self.generation, name_address(address), error)
            with self._changed:
                self.error = f"the connection to {name_address(address)} failed: {error}"
                self._changed.notify_all()

    def _send(self, place: int, connection: Connection, request: wire.Copy | wire.Sync, data: bytes) -> None:
        connection.send(request)
        if isinstance(request, wire.Copy):
            connection.socket.sendall(data)
            return
        connection.receive()
        with self._changed:
            self._answer_counts[place] += 1
            self._changed.notify_all()
