"""One node's probing of its peers."""

import logging
import time
from dataclasses import dataclass

from samestep._clock import nic, packets
from samestep._clock.packets import Probe, ProbeCodec
from samestep._clock.pair_matcher import SILENT_S, PairMatcher
from samestep._clock.stamping import StampedSocket
from samestep._clock.wall import SystemClock
from samestep._protocol.clock import PeerOffset, ProbeReport
from samestep._protocol.cluster import Address
from samestep._transport import addresses

_log = logging.getLogger(__name__)

_SILENT_EVERY_S = 0.2  # packets for a dead host wait for ARP, and would fill the socket's buffer


@dataclass(frozen=True)
class ProbeTiming:
    """How often to probe and to report, and how long a probe counts."""

    probe_s: float  # between pairs to one peer
    report_s: float
    window_s: float


@dataclass
class _Peer:
    name: str
    address: Address
    matcher: PairMatcher


class Prober:
    """Exchanges probes with this node's peers, and estimates their clocks.

    It never blocks and has no timer: its owner calls `tick` every `probe_s`.
    """

    def __init__(self, name: str, socket: StampedSocket, secret: str, wall: SystemClock, timing: ProbeTiming) -> None:
        self._tag = packets.tag_of(name)
        self._socket = socket
        self._codec = ProbeCodec(secret)
        self._wall = wall
        self._timing = timing
        self._era = wall.era
        self._peers: dict[bytes, _Peer] = {}
        self._pairs = 0
        self.foreign_packets = 0

    def meet(self, peers: dict[str, Address]) -> None:
        """Sets the peers, and keeps what is known of those that stay. Of each two nodes, one fits the line."""
        known = self._peers
        self._peers = {}
        window_ns = round(self._timing.window_s * 1e9)
        for name, address in peers.items():
            tag = packets.tag_of(name)
            matcher = known[tag].matcher if tag in known else PairMatcher(window_ns, self._is_fitted_here(tag))
            self._peers[tag] = _Peer(name, address, matcher)
        if peers and not known:
            self._socket.use(nic.find(addresses.source_towards(next(iter(peers.values()))[0])))

    def _is_fitted_here(self, tag: bytes) -> bool:
        """A pseudo-random choice that both ends agree on, so that each node fits about half of its edges."""
        return (self._tag < tag) == bool((self._tag[-1] ^ tag[-1]) & 1)

    def tick(self) -> None:
        now_s = time.monotonic()
        self._collect(now_s)
        self._probe(now_s)

    def _collect(self, now_s: float) -> None:
        departures = list(self._socket.departures())
        arrivals = list(self._socket.arrivals())
        if self._has_stepped():  # which of these stamps came before it is not known
            return
        skewed = self._wall.skew.apply
        for packet, stamp_ns, is_nic in departures:
            target, pair, position = packets.identify(packet)
            if target in self._peers:
                self._peers[target].matcher.on_departure(pair, position, skewed(stamp_ns), is_nic)
        for peer in self._peers.values():
            peer.matcher.settle_departures(now_s)
        for packet, stamp_ns in arrivals:
            probe = self._codec.unpack(packet)
            if probe is None or probe.target != self._tag:
                self.foreign_packets += 1
            elif probe.source in self._peers:
                self._peers[probe.source].matcher.on_arrival(probe, skewed(stamp_ns), self._era, now_s)

    def _has_stepped(self) -> bool:
        if self._wall.check_era() == self._era:
            return False
        _log.info("the system clock was stepped; dropping the timestamps of %d peers", len(self._peers))
        self._era = self._wall.era
        for peer in self._peers.values():
            peer.matcher.reset()
        return True

    def _probe(self, now_s: float) -> None:
        self._pairs += 1
        due = [(tag, peer) for tag, peer in self._peers.items() if _is_due(peer.matcher, now_s)]
        # The first packet after a sleep meets cold caches, so the peers take turns at being first.
        turn = self._pairs % (len(due) or 1)
        due = due[turn:] + due[:turn]
        probes = [
            (self._pack(tag, peer.matcher, position), peer.address) for position in (0, 1) for tag, peer in due
        ]  # fmt: skip
        times_ns = [time.time_ns()]
        for packet, address in probes:
            self._socket.send(packet, address)
            times_ns.append(time.time_ns())
        times_ns = list(map(self._wall.skew.apply, times_ns))
        for index, (_, peer) in enumerate(due):
            before_ns = [times_ns[index], times_ns[index + len(due)]]
            peer.matcher.on_sending(self._pairs, before_ns, times_ns[index + 1], now_s)

    def _pack(self, tag: bytes, matcher: PairMatcher, position: int) -> bytes:
        return self._codec.pack(
            Probe(self._tag, tag, self._era, matcher.echo, self._pairs, position, *matcher.take_stamps_to_report())
        )

    def probe_report(self) -> ProbeReport:
        """This node's report: its estimate of each peer's clock, and the delays to and from it."""
        self._has_stepped()
        now_ns = self._wall.now_ns()
        edges = []
        since_ns = now_ns - round(self._timing.window_s * 1e9 / 2)
        for peer in self._peers.values():
            estimator = peer.matcher.estimator
            line = estimator.estimate(now_ns)
            if line:
                transits = estimator.transit(True, since_ns), estimator.transit(False, since_ns)
                edges.append(PeerOffset(peer.name, peer.matcher.era, line, *transits))
        return ProbeReport(self._socket.port, self._era, now_ns, tuple(edges), self._socket.has_nic_stamps)


def _is_due(matcher: PairMatcher, now_s: float) -> bool:
    return now_s - matcher.heard_s < SILENT_S or now_s - matcher.probed_s > _SILENT_EVERY_S
