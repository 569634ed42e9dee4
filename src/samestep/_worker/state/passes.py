"""Where one pass of a loader stands, in a form that lets another process go straight there."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from samestep._snapshots.serialization import serialize
from samestep._worker.state import items, replays, streams
from samestep._worker.state.loader_workers import WorkerBatch


@dataclass
class PassPosition:
    """The moment before a batch is taken. Checkpoints hold these fields, in this order."""

    count: int  # of the batches before it
    states: tuple[bytes, ...]  # of each worker process after its latest batch among those, or else of this process
    workers: int = 0  # a script may be given another number before it resumes
    next_worker: int = 0
    loader_state: bytes = b""  # of a StatefulDataLoader
    # Of the next batches, as they come. The new process checks its own against these.
    fingerprints: list[int | None] = field(default_factory=list)

    def as_stored(self) -> tuple[Any, ...]:
        return self.count, self.states, self.workers, self.next_worker, self.loader_state, list(self.fingerprints)


class Pass:
    """Workers load ahead, so their present state is of no use. Each sends its state along with each batch instead."""

    def __init__(self, loader: Any, site: str, is_stateful: bool) -> None:
        self.site = site
        self.workers: int = loader.num_workers
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.obstacle = find_obstacle(loader)  # why the pass has no position, if it has none
        self.length: int | None = None  # once it has ended
        self.pending: PassPosition | None = None  # to go to, or to check, when the next batch is asked for
        self._iterator: weakref.ref[Any] | None = None
        self._states = [b""] * self.workers  # empty for a worker whose samples have depended on their index alone
        self._next_worker = 0
        # A StatefulDataLoader goes back to its last snapshot, and loads the batches since.
        self._snapshot_every = loader.snapshot_every_n_steps if is_stateful else 1
        self._snapshot: tuple[bytes, ...] | None = None
        # Each worker's part of a stream has a state of its own, which may be the only one that is wrong.
        self.checked_batches = max(1, self.workers) if self.is_stream else 1
        self._awaiting: list[PassPosition] = []

    @property
    def iterator(self) -> Any:
        """None once that is freed, or has gone on to another pass."""
        iterator = self._iterator() if self._iterator else None
        return iterator if iterator is not None and iterator._samestep_pass is self else None

    def on_begun(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)
        iterator._samestep_pass = self

    def on_batch(self, loaded: Any, count: int) -> Any:
        """Returns the batch as the script expects it. `count` includes it."""
        batch = loaded
        if type(loaded) is WorkerBatch:
            batch = loaded.batch
            self._next_worker = (loaded.worker + 1) % self.workers
            if isinstance(loaded.state, str):
                self.block(loaded.state)
            else:
                self._states[loaded.worker] = loaded.state
        elif self.workers:
            self._next_worker = count % self.workers
            if self.is_stream:
                self.block(replays.NO_STATE)
        # Until each worker has had its turn, one that has sent nothing may yet have state from an earlier pass.
        if count >= self.workers > 0 and self._snapshot_every and not count % self._snapshot_every:
            self._snapshot = tuple(self._states)
        if self._awaiting:
            fingerprint = items.fingerprint(batch)
            for position in self._awaiting:
                position.fingerprints.append(fingerprint)
            self._awaiting = [each for each in self._awaiting if len(each.fingerprints) < self.checked_batches]
        return batch

    def on_end(self, length: int) -> None:
        self.length = length

    def block(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    @property
    def worker_states(self) -> tuple[bytes, ...] | None:
        return None if self.obstacle else self._snapshot

    def position(self, count: int, states: tuple[bytes, ...], loader_state: Any, is_checked: bool) -> PassPosition:
        if self._awaiting and self._awaiting[-1].count == count:
            return self._awaiting[-1]
        stored = serialize(loader_state) if loader_state else b""
        position = PassPosition(count, states, self.workers, self._next_worker, stored)
        if is_checked:
            self._awaiting.append(position)
        return position

    def begin_at(self, position: PassPosition) -> None:
        if self.workers and position.states:
            self._states = list(position.states)
            self._snapshot = position.states
            self._next_worker = position.next_worker

    def expect(self, position: PassPosition | None) -> None:
        self.pending = position


def pass_of(iterator: object) -> Pass | None:
    """For the iterator of a loader."""
    found = getattr(iterator, "__dict__", {}).get("_samestep_pass")
    return found if type(found) is Pass else None


def find_obstacle(loader: Any) -> str:
    """What can be told before the first batch."""
    if loader.num_workers and not getattr(loader, "in_order", True):
        return replays.NO_ORDER
    return streams.find_lost_rows(loader.dataset) if isinstance(loader.dataset, IterableDataset) else ""
