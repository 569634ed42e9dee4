"""One generation's copies of a rank's snapshot store, on their way to the other nodes of its stripe."""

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

_Item = tuple[wire.Copy | wire.Share | wire.Sync, bytes] | None


class Sender:
    def __init__(
        self,
        snapshot_store: SnapshotStore,
        rank: int,
        lane: int,
        holders: Sequence[Address],
        secret: str,
        generation: int,
    ):
        self.generation = generation
        self.error = ""
        self.gap = ""  # why a holder did not keep the last backup
        self._snapshot_store, self._rank, self._lane, self._secret = snapshot_store, rank, lane, secret
        self._changed = threading.Condition()
        self._sent: dict[int, Point] = {}  # by slot
        self._setup_log_bytes = self._unanswered = 0
        self._is_cut = False
        self._connections: list[Connection] = []
        self._queues: list[queue.SimpleQueue[_Item]] = [queue.SimpleQueue() for _ in holders]
        for address, items in zip(holders, self._queues, strict=True):
            threading.Thread(target=self._run, args=(address, items), name="samestep-mirror", daemon=True).start()

    def offer_snapshot(self, index: int) -> None:
        """The mark, the set-up log if that has grown, and the slots that the mark needs if they are whole."""
        snapshot, setup_log = self._snapshot_store.snapshots[index], self._snapshot_store.setup_log_file
        if (size := setup_log.size()) != self._setup_log_bytes:
            self._setup_log_bytes = size
            self._offer_copy(wire.SETUP_LOG, START, b"", read(setup_log, size))
        if seal := snapshot.sealed():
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
            # Twice would take it out of the parity again.
            if index >= SPILL_SLOT or self._sent.get(index) == point:
                return
            slot = self._snapshot_store.slots[index]
            seal, label = slot.sealed(), slot.label()
            if not (seal and label and label.point == point):
                return
            self._sent[index] = point
            segment = -(-seal.body_bytes // len(self._queues))
            for number, items in enumerate(self._queues):
                count = max(0, min(segment, seal.body_bytes - number * segment))
                items.put((wire.Share(self._rank, self._lane, index, point, seal.label, number * segment, count), b""))

    def flush(self) -> bool:
        """Returns whether every holder has all that was offered. If not, the generation is over."""
        with self._changed:
            self.gap, self._unanswered = "", len(self._queues)
            for items in self._queues:
                items.put((wire.Sync(), b""))
            self._changed.wait_for(lambda: self._is_cut or self.error or not self._unanswered)
            return not (self._is_cut or self.error)

    def cut(self) -> None:
        with self._changed:
            self._is_cut = True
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
                while (item := items.get()) and not self._is_cut:
                    self._send(connection, *item)
        except (OSError, HandshakeRefused) as error:
            with self._changed:
                self.error = f"the connection to {name_address(address)} failed: {error}"
                self._changed.notify_all()

    def _send(self, connection: Connection, request: wire.Copy | wire.Share | wire.Sync, data: bytes) -> None:
        connection.send(request)
        if isinstance(request, wire.Copy):
            connection.socket.sendall(data)
        elif isinstance(request, wire.Share):
            file, done = self._snapshot_store.slots[request.index].file, 0
            assert isinstance(file, MemoryFile)
            while done < request.count:
                offset = BODY_START + request.offset + done
                if not (sent := os.sendfile(connection.socket.fileno(), file.fd, offset, request.count - done)):
                    raise OSError("a slot was emptied on its way")
                done += sent
        else:
            answer: wire.Answer = connection.receive()
            with self._changed:
                self.gap = answer.error or self.gap
                self._unanswered -= 1
                self._changed.notify_all()
