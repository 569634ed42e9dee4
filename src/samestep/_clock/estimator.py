"""The estimate of one peer's clock over time. Pure."""

from collections import deque
from collections.abc import Iterable

from samestep._clock.fit import LEAST_PAIRS, NoLineFits, Pair, fit
from samestep._clock.packets import Received, Sent
from samestep._protocol.clock import ClockLine, Transit

ESTIMATE_LIFETIME_NS = 60 * 10**9  # a silent peer's bound widens for this long, and then it has no estimate
_MOST_PAIRS = 1024


class OffsetEstimator:
    """Fits a line to the probe pairs of a sliding window.

    The last line is kept while the peer is silent. If no line fits, the oldest pairs are dropped until one does.
    """

    def __init__(self, window_ns: int) -> None:
        self._window_ns = window_ns
        self._out: deque[Pair] = deque(maxlen=_MOST_PAIRS)
        self._back: deque[Pair] = deque(maxlen=_MOST_PAIRS)
        # By direction (True is outbound): our time, the limit on the offset, and the wait in the sender's queue.
        self._queued: dict[bool, deque[tuple[int, int, int]]] = {
            way: deque(maxlen=_MOST_PAIRS) for way in (True, False)
        }
        self._line: ClockLine | None = None

    def add(self, sent: Sent, received: Received, is_out: bool) -> None:
        ours, theirs = (sent, received) if is_out else (received, sent)
        pair = Pair((ours[1], theirs[1] - ours[1]), (ours[2], theirs[2] - ours[2]))
        (self._out if is_out else self._back).append(pair)
        self._queued[is_out].append((*pair.first, sent.queued_ns))

    def estimate(self, now_ns: int) -> ClockLine | None:
        for samples in (self._out, self._back):
            while samples and samples[0].first[0] < now_ns - self._window_ns:
                samples.popleft()
        held = self._line if self._line and now_ns - self._line.at_ns < ESTIMATE_LIFETIME_NS else None
        while True:
            try:
                line = fit(self._out, self._back)
                break
            except NoLineFits:
                held = None
                self._drop_older_half()
        if line and held:
            # A queue that stands for a whole window looks like an offset of half its length. What was known before
            # it is better, for as long as its bound is smaller and the probes allow it.
            before = held.moved_to(line.at_ns)
            if before.bound_ns < line.bound_ns and abs(before.offset_ns - line.offset_ns) <= line.bound_ns:
                line = before
        self._line = line or held
        return self._line

    def _drop_older_half(self) -> None:
        for samples in (self._out, self._back):
            for _ in range((len(samples) + 1) // 2):
                samples.popleft()
        for delays in self._queued.values():
            delays.clear()

    def transit(self, is_out: bool, since_ns: int) -> Transit | None:
        """The one-way delay of all pairs, distorted or not, including the wait in the sender's own queue."""
        samples = self._queued[is_out]
        while samples and samples[0][0] < since_ns:
            samples.popleft()
        if self._line is None or len(samples) < LEAST_PAIRS:
            return None
        sign = 1 if is_out else -1
        offset_at = self._line.offset_at
        return _summarize(sign * (limit - offset_at(at_ns)) + queued_ns for at_ns, limit, queued_ns in samples)


def _summarize(delays_ns: Iterable[int]) -> Transit:
    ordered = sorted(delays_ns)
    return Transit(ordered[len(ordered) // 2], ordered[-1])
