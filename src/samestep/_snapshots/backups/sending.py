"""Sends copies of a rank's snapshots, slot labels and set-up log to the other nodes of its stripe."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import xxhash

from samestep._protocol.cluster import Address
from samestep._snapshots.backups import wire
from samestep._snapshots.files import BODY_START, File, SealedFile, read
from samestep._snapshots.store import SnapshotStore
from samestep._transport import frames
from samestep._transport.outbox import Outbox

_SYNC = frames.encode(wire.Sync())


class Sender:
    """Sends one generation's copies. The `offer` methods never wait."""

    def __init__(
        self, snapshot_store: SnapshotStore, rank: int, mates: Sequence[Address], secret: str, generation: int
    ) -> None:
        self.generation = generation
        self._snapshot_store = snapshot_store
        self._rank = rank
        self._offering = threading.Lock()  # so that copies arrive in the order of their numbers
        self._flushing = threading.Lock()  # so that no thread takes another's answer for its own
        self._numbers = itertools.count()
        self._setup_log_bytes = 0
        self._outboxes = [Outbox(mate, secret, wire.Answer, frames.encode(wire.Open(generation))) for mate in mates]

    @property
    def error(self) -> str:
        return next((outbox.error for outbox in self._outboxes if outbox.error), "")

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
            self._offer(snapshot.file, seal.label, read(snapshot.file, seal.body_bytes, BODY_START))

    def offer_slot(self, slot: SealedFile[Any]) -> None:
        """An empty slot is sent too, so that no node keeps a label whose chunks have been overwritten."""
        seal = slot.sealed()
        self._offer(slot.file, seal.label if seal else b"", b"")

    def _offer(self, file: File, label: bytes, data: bytes) -> None:
        number = self._snapshot_store.files.index(file)
        checksum = xxhash.xxh3_64_intdigest(label + data)
        with self._offering:
            copy = wire.Copy(self._rank, number, (self.generation, next(self._numbers)), label, len(data), checksum)
            message = frames.encode(copy) + data
            for outbox in self._outboxes:
                outbox.send(message)

    def flush(self) -> bool:
        """Returns whether every node has all that was offered. If not, the generation is over."""
        with self._flushing:
            try:
                for outbox in self._outboxes:
                    outbox.send(_SYNC)
                return not self.error and all(outbox.receive() for outbox in self._outboxes)
            except BaseException:
                self.abort()  # an unread answer would pass for that of the next flush
                raise

    def abort(self) -> None:
        """Aborts the sending, and wakes a `flush` that waits."""
        for outbox in self._outboxes:
            outbox.end("the sending was aborted")
