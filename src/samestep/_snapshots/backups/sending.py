"""Sends backups of a rank's snapshot store to the other nodes of its stripe."""

import logging
import os
import queue
import threading
from collections.abc import Sequence
from contextlib import closing

import msgspec
import xxhash

from samestep._protocol.cluster import Address
from samestep._protocol.points import START, Point
from samestep._snapshots.backups import wire
from samestep._snapshots.files import BODY_START, MemoryFile, read
from samestep._snapshots.store import SPILL_SLOT, SnapshotLabel, SnapshotStore
from samestep._transport.addresses import name_address
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused

_log = logging.getLogger(__name__)

_Item = tuple[wire.Copy | wire.Share | wire.Sync, bytes] | None


class Sender:
    """Sends one generation's backups, with a thread and a queue for each holder.

    Every holder gets the whole of each snapshot, and one segment of each slot. The `offer` methods only queue: a slot
    is read while it is sent, so it must not change until `flush` returns.
    """

    def __init__(
        self,
        snapshot_store: SnapshotStore,
        rank: int,
        local_rank: int,
        holders: Sequence[Address],
        secret: str,
        generation: int,
    ):
        self.generation = generation
        self.error = ""
        self.refusal = ""  # why a holder did not keep the last backup
        self._snapshot_store = snapshot_store
        self._rank = rank
        self._local_rank = local_rank
        self._secret = secret
        self._changed = threading.Condition()
        self._sent: dict[int, Point] = {}  # by slot
        self._setup_log_bytes = 0
        self._unanswered = 0
        self._is_aborted = False
        self._connections: list[Connection] = []
        self._queues: list[queue.SimpleQueue[_Item]] = [queue.SimpleQueue() for _ in holders]
        for address, items in zip(holders, self._queues, strict=True):
            threading.Thread(target=self._run, args=(address, items), name="samestep-backup", daemon=True).start()

    def offer_snapshot(self, index: int) -> None:
        """Queues the snapshot, the set-up log if it has grown, and the snapshot's slots if they are complete."""
        snapshot = self._snapshot_store.snapshots[index]
        setup_log = self._snapshot_store.setup_log_file
        size = setup_log.size()
        if size != self._setup_log_bytes:
            self._setup_log_bytes = size
            self._offer_copy(wire.SETUP_LOG, START, b"", read(setup_log, size))
        seal = snapshot.sealed()
        if seal:
            label = msgspec.msgpack.decode(seal.label, type=SnapshotLabel)
            self._offer_copy(index, label.points[0], seal.label, snapshot.body())
            for slot, point in label.slots:
                self.offer_slot(slot, point)

    def _offer_copy(self, index: int, point: Point, label: bytes, data: bytes) -> None:
        copy = wire.Copy(self._rank, index, point, label, len(data), xxhash.xxh3_64_intdigest(label + data))
        for items in self._queues:
            items.put((copy, data))

    def offer_slot(self, index: int, point: Point) -> None:
        with self._changed:
            # A segment that was sent twice would cancel itself out of the XOR.
            if index >= SPILL_SLOT or self._sent.get(index) == point:
                return
            slot = self._snapshot_store.slots[index]
            seal = slot.sealed()
            label = slot.label()
            if not (seal and label and label.point == point):
                return
            self._sent[index] = point
            segment = -(-seal.body_bytes // len(self._queues))
            for number, items in enumerate(self._queues):
                count = max(0, min(segment, seal.body_bytes - number * segment))
                items.put(
                    (wire.Share(self._rank, self._local_rank, index, point, seal.label, number * segment, count), b"")
                )

    def flush(self) -> bool:
        """Returns whether every holder has all that was offered. If not, the generation is over."""
        with self._changed:
            self.refusal = ""
            self._unanswered = len(self._queues)
            for items in self._queues:
                items.put((wire.Sync(), b""))
            self._changed.wait_for(lambda: self._is_aborted or self.error or not self._unanswered)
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

    def _run(self, address: Address, items: "queue.SimpleQueue[_Item]") -> None:
        try:
            with closing(Connection.open(address, self._secret, wire.Answer)) as connection:
                with self._changed:
                    self._connections.append(connection)
                connection.send(wire.Open(self.generation))
                while (item := items.get()) and not self._is_aborted:
                    self._send(connection, *item)
        except (OSError, HandshakeRefused) as error:
            _log.debug("backups of generation %d to %s ended: %s", self.generation, name_address(address), error)
            with self._changed:
                self.error = f"the connection to {name_address(address)} failed: {error}"
                self._changed.notify_all()

    def _send(self, connection: Connection, request: wire.Copy | wire.Share | wire.Sync, data: bytes) -> None:
        connection.send(request)
        if isinstance(request, wire.Copy):
            connection.socket.sendall(data)
        elif isinstance(request, wire.Share):
            file = self._snapshot_store.slots[request.index].file
            done = 0
            assert isinstance(file, MemoryFile)
            while done < request.count:
                offset = BODY_START + request.offset + done
                sent = os.sendfile(connection.socket.fileno(), file.fd, offset, request.count - done)
                if not sent:
                    raise OSError("a slot was cleared while it was being sent")
                done += sent
        else:
            answer: wire.Answer = connection.receive()
            with self._changed:
                self.refusal = answer.error or self.refusal
                self._unanswered -= 1
                self._changed.notify_all()
