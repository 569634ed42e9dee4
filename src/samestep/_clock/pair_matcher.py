"""Matches the four stamps of each pair that goes to one peer or comes from it. Pure."""

from collections import deque
from dataclasses import dataclass
from typing import TypeVar

from samestep._clock.estimator import OffsetEstimator
from samestep._clock.packets import Probe, Received, Sent
from samestep._clock.stamping import NIC_LAG_NS

T = TypeVar("T")
SILENT_S = 1.0
_MOST_OPEN = 256  # pairs whose stamps are not all in
_MOST_TO_REPORT = 4


@dataclass(slots=True)
class _OutgoingPair:
    stamps_ns: list[int]  # our own readings from before the send, until the kernel's come
    handed_ns: int  # just after the first was sent
    is_stamped: list[bool]
    since_s: float

    def as_sent(self, pair: int) -> Sent:
        first_ns, second_ns = self.stamps_ns
        return Sent(pair, first_ns, second_ns, max(0, first_ns - self.handed_ns))


def _put_bounded(open_pairs: dict[int, T], pair: int, value: T) -> None:
    open_pairs[pair] = value
    if len(open_pairs) > _MOST_OPEN:
        del open_pairs[next(iter(open_pairs))]


class PairMatcher:
    """Collects the departure and arrival times of the pairs exchanged with one peer.

    Only one of the two nodes fits the line. The other reports its timestamps in later probes. All timestamps are
    dropped when either clock is stepped.
    """

    def __init__(self, window_ns: int, is_fitted_here: bool) -> None:
        self._window_ns = window_ns
        self._is_fitted_here = is_fitted_here
        self.era = 0  # the peer's era that the stamps belong to
        self.echo = 0  # the peer's era that our probes echo
        self.heard_s = float("-inf")
        self.probed_s = float("-inf")
        self.reset()

    def reset(self) -> None:
        self.estimator = OffsetEstimator(self._window_ns)
        self._outgoing: dict[int, _OutgoingPair] = {}
        self._sent: dict[int, Sent] = {}
        self._incoming: dict[int, list[int]] = {}
        self._sent_to_report: deque[Sent] = deque(maxlen=_MOST_TO_REPORT)
        self._received_to_report: deque[Received] = deque(maxlen=_MOST_TO_REPORT)

    def take_stamps_to_report(self) -> tuple[Sent, Received]:
        sent = self._sent_to_report
        received = self._received_to_report
        return sent.popleft() if sent else Sent(), received.popleft() if received else Received()

    def on_sending(self, pair: int, before_ns: list[int], handed_ns: int, now_s: float) -> None:
        self._outgoing[pair] = _OutgoingPair(before_ns, handed_ns, [False, False], now_s)
        self.probed_s = now_s

    def on_departure(self, pair: int, position: int, stamp_ns: int, is_nic: bool) -> None:
        """The kernel stamps a packet at each virtual device on its way. The first mirrors the peer's stamp."""
        outgoing = self._outgoing.get(pair)
        if outgoing is None:
            return
        later_ns = stamp_ns - outgoing.stamps_ns[position]
        is_usable = later_ns < NIC_LAG_NS if is_nic else not outgoing.is_stamped[position]
        if later_ns > 0 and is_usable:
            outgoing.stamps_ns[position] = stamp_ns
            outgoing.is_stamped[position] = True

    def settle_departures(self, now_s: float) -> None:
        for pair, outgoing in list(self._outgoing.items()):
            if all(outgoing.is_stamped) or now_s - outgoing.since_s > SILENT_S:  # some drivers don't stamp
                sent = self._outgoing.pop(pair).as_sent(pair)
                if self._is_fitted_here:
                    _put_bounded(self._sent, pair, sent)
                else:
                    self._sent_to_report.append(sent)

    def on_arrival(self, probe: Probe, stamp_ns: int, own_era: int, now_s: float) -> None:
        if probe.echo != own_era:  # a first probe, one from before a clock step, or a replay of another run
            if now_s - self.heard_s > SILENT_S / 2:
                self.echo = probe.era
            return
        if probe.era != self.era:
            self.reset()
        self.era = probe.era
        self.echo = probe.era
        if probe.pair not in self._incoming:
            _put_bounded(self._incoming, probe.pair, [0, 0])
        stamps_ns = self._incoming[probe.pair]
        if stamps_ns[probe.position & 1]:
            return  # a repeat
        stamps_ns[probe.position & 1] = stamp_ns
        self.heard_s = now_s
        if self._is_fitted_here:
            self._match_reported_stamps(probe)
        elif all(stamps_ns):
            self._received_to_report.append(Received(probe.pair, *stamps_ns))

    def _match_reported_stamps(self, probe: Probe) -> None:
        outgoing = self._outgoing.pop(probe.received.pair, None)
        if outgoing:  # the pair has arrived, so no departure stamp will come any more
            self._sent[probe.received.pair] = outgoing.as_sent(probe.received.pair)
        sent = self._sent.pop(probe.received.pair, None)
        if sent:
            self.estimator.add(sent, probe.received, is_out=True)
        arrivals_ns = self._incoming.get(probe.sent.pair, [0])
        if all(arrivals_ns):
            self.estimator.add(probe.sent, Received(probe.sent.pair, *arrivals_ns), is_out=False)
