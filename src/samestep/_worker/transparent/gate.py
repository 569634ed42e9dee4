"""Stops a rank between collectives, at a point where all other ranks can stop too.

Each rank counts what it has issued on every channel: a group, or one direction between two ranks. For a move, the
coordinator gives all ranks the highest count of each channel. A rank goes on only while it is behind on one of its
own. If it gets ahead on another meanwhile it says so, and the targets rise. Once no rank is behind, all that was issued
has been matched, and can finish.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from samestep._protocol import messages as m
from samestep._protocol.points import Spans

CountedGroup = tuple[str, Spans]


class Gate:
    def __init__(self, rank: int, report: Callable[[m.FromWorker], None]) -> None:
        self._rank = rank
        self._report = report
        self._changed = threading.Condition()
        self._counts: Counter[CountedGroup] = Counter()
        self._targets: dict[CountedGroup, int] = {}
        self._passing = 0
        self._passed = 0
        self._is_over = False
        self.ticket: int | None = None  # of the latest order to hold

    @contextmanager
    def passage(self) -> Iterator[None]:
        """Around the issuing of a collective."""
        with self._changed:
            if self.ticket is not None and not _is_backend_thread():
                self._changed.wait_for(lambda: self.ticket is None or self._is_behind())
            self._passing += 1
        try:
            yield
        finally:
            with self._changed:
                self._passing = self._passing - 1
                self._passed = self._passed + 1
                self._changed.notify_all()

    def count(self, channel: CountedGroup, by: int = 1) -> None:
        with self._changed:
            self._counts[channel] += by
            if self.ticket is not None and self._counts[channel] > self._targets.get(channel, 0):
                self._report(m.CollectivesCounted((m.CollectiveCount(*channel, self._counts[channel]),)))

    def hold(self, order: m.Hold) -> None:
        with self._changed:
            if self._is_over:
                self._report(m.Declined(order.ticket, "its script has ended"))
                return
            if self.ticket is None:
                self._report(
                    m.CollectivesCounted(
                        tuple(m.CollectiveCount(*channel, count) for channel, count in self._counts.items())
                    )
                )
            self.ticket = order.ticket
            for target in order.targets:
                if any(self._rank in range(*span) for span in target.ranks):
                    self._targets[target.channel, target.ranks] = target.count
            self._changed.notify_all()

    def await_quiet(self, ticket: int, drain: Callable[[], None]) -> bool:
        """Returns False if a later order has come first."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.ticket != ticket or not (self._passing or self._is_behind()))
                if self.ticket != ticket:
                    return False
                passed = self._passed
            drain()
            with self._changed:
                if passed == self._passed and not self._passing:
                    return self.ticket == ticket

    def open(self) -> None:
        with self._changed:
            self.ticket = None
            self._targets = {}
            self._changed.notify_all()

    def leave(self) -> None:
        """At the script's end. If a move has begun, the other ranks need this one to connect again."""
        with self._changed:
            self._is_over = True
            if self.ticket is not None:
                self._report(m.Declined(self.ticket, "its script has ended"))
            self._changed.wait_for(lambda: self.ticket is None)

    def _is_behind(self) -> bool:
        return any(self._counts[channel] < target for channel, target in self._targets.items())


def _is_backend_thread() -> bool:
    """A future's callback may issue the next collective, and its own is not done until it has."""
    return "gloo" in Path("/proc/thread-self/comm").read_text()
