"""Tells the user what it costs to load data again: ahead of any failure, and while a new process does it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.data import get_worker_info

from samestep._protocol.messages import DataReplay, WorkerNotice

NO_STATE = "its stream has no state_dict(); give the stream state_dict() and load_state_dict() to resume at once"
SHUFFLE_BUFFER = (
    "the state_dict() of a shuffled Hugging Face stream leaves out its buffer; shuffle the data ahead of time, or use "
    "a map-style data set, to resume at once"
)
WHOLE_TABLES = (
    "the state_dict() of a Hugging Face stream skips rows after a map() or a filter() over Arrow data; call "
    'with_format("python") before the first map(), and filter after that, to resume at once'
)
UNUSABLE_STATE = (
    "its stream's state_dict() raises, can't be pickled or is over 1 MiB; make it small and plain to resume at once"
)
WRONG_STATE = "the data set gave another batch after it had been given its saved state; put all of it in state_dict()"
HIDDEN_STATE = (
    "its data set keeps an iterator, or counts through something too large to carry; give the data set state_dict() "
    "and load_state_dict() to resume at once"
)
DRAWING_SAMPLER = "its sampler draws from a global generator as it goes; give it a generator of its own"
NO_ORDER = "the loader's batches have no fixed places, after an error or with in_order=False"
OPAQUE = (
    "samestep can't tell where its iterator stands; take the items from a DataLoader, or from an object with "
    "state_dict() and load_state_dict(), to resume at once"
)

_TIMED_BATCHES = 4
_FIRST_REPORT_S = 0.5
_REPORT_EVERY_S = 1.0
_SHORTEST_REPORTED_S = 2.0


class ReplayProgress:
    """One stretch of items that are passed over. Each is a sign of life, so no time limit ends a replay that moves."""

    def __init__(self, total: int, tick: Callable[[], None], report: Callable[[DataReplay], None]) -> None:
        self._total = total
        self._tick = tick
        self._report = report
        self._first: tuple[int, float] | None = None  # the first item also starts workers, and so is not timed
        self._report_at = 0.0
        self._has_reported = False
        self.obstacle = ""

    def on_done(self, done: int) -> None:
        self._tick()
        now = time.monotonic()
        if self._first is None:
            self._first = (done, now)
            self._report_at = now + _FIRST_REPORT_S
        elif now >= self._report_at and self._first[0] < done < self._total:
            self._report_at = now + _REPORT_EVERY_S
            left_s = (now - self._first[1]) / (done - self._first[0]) * (self._total - done)
            if self._has_reported or left_s >= _SHORTEST_REPORTED_S:
                self._has_reported = True
                self._report(DataReplay(done, self._total, left_s, self.obstacle))

    def end(self) -> None:
        if self._has_reported:
            self._report(DataReplay(self._total, self._total, 0.0, self.obstacle))


class Replays:
    """Those of one process."""

    def __init__(self) -> None:
        self._tick: Callable[[], None] = lambda: None
        self._report: Callable[[DataReplay], None] = lambda _: None
        self._say: Callable[[str], None] = lambda _: None
        self._under_way: list[ReplayProgress] = []
        self._seconds: dict[str, list[float]] = {}  # of the first batches, by what loaded them
        self._has_replayed = False

    def show_life_to(self, tick: Callable[[], None]) -> None:
        self._tick = tick

    def report_to(self, send: Callable[[DataReplay | WorkerNotice], None], rank: int) -> None:
        self._report = send
        if rank == 0:  # the others would say the same, with other figures
            self._say = lambda text: send(WorkerNotice(text))

    @contextmanager
    def of(self, total: int, obstacle: str = "") -> Iterator[ReplayProgress]:
        replay = ReplayProgress(total, self._tick, self._report)
        replay.obstacle = obstacle
        self._has_replayed = True
        self._under_way.append(replay)
        try:
            yield replay
        finally:
            self._under_way.pop()
            replay.end()

    def on_any_batch(self) -> None:
        """One item of a replay may take any number of batches."""
        if self._under_way:
            self._tick()

    def on_batch(self, what: str, obstacle: str, seconds: float, least_s: float = 0.0) -> None:
        """For each batch that a replacement would have to load again. The rank's first worker says what that costs."""
        if self._under_way:
            self._under_way[-1].obstacle = self._under_way[-1].obstacle or obstacle
        timed = self._seconds.setdefault(what, [])
        if self._has_replayed or len(timed) > _TIMED_BATCHES:
            return
        timed.append(seconds)
        typical_s = sorted(timed)[len(timed) // 2]
        if len(timed) > _TIMED_BATCHES and typical_s >= least_s and get_worker_info() is None:
            self._say(
                f"after a failure, {what} is read again from the start of its pass, which takes about "
                f"{typical_s * 10_000:,.0f} s for each 10,000 batches: {obstacle}"
            )
