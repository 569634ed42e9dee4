"""One node's probing of its peers."""

import time
from dataclasses import dataclass

from samestep._clock import nic, packets
from samestep._clock.packets import Probe, Sealer
from samestep._clock.partner import SILENT_S, Partner
from samestep._clock.stamping import StampedSocket
from samestep._clock.wall import Wall
from samestep._protocol.clock import Edge, Sightings
from samestep._protocol.cluster import Address
from samestep._transport import addresses

_SILENT_EVERY_S = 0.2  # packets for a dead host wait for ARP, and would fill the socket's buffer


@dataclass(frozen=True)
class Tempo:
    probe_s: float  # between pairs to one peer
    report_s: float
    window_s: float


@dataclass
class _Peer:
    name: str
    address: Address
    partner: Partner


class Prober:
    def __init__(self, name: str, socket: StampedSocket, secret: str, wall: Wall, tempo: Tempo) -> None:
        self._tag, self._socket, self._sealer = packets.tag_of(name), socket, Sealer(secret)
        self._wall, self._tempo, self._era = wall, tempo, wall.era
        self._peers: dict[bytes, _Peer] = {}
        self._pairs = 0
        self.foreign_packets = 0

    def meet(self, peers: dict[str, Address]) -> None:
        """What is known of a peer that stays is kept. Of each two nodes, one fits the line."""
        known, self._peers, window_ns = self._peers, {}, round(self._tempo.window_s * 1e9)
        for name, address in peers.items():
            tag = packets.tag_of(name)
            partner = known[tag].partner if tag in known else Partner(window_ns, self._is_fitted_here(tag))
            self._peers[tag] = _Peer(name, address, partner)
        if peers and not known:
            self._socket.use(nic.find(addresses.source_towards(next(iter(peers.values()))[0])))

    def _is_fitted_here(self, tag: bytes) -> bool:
        """A toss that both ends agree on, so that each node fits about half of its edges."""
        return (self._tag < tag) == bool((self._tag[-1] ^ tag[-1]) & 1)

    def tick(self) -> None:
        now_s = time.monotonic()
        self._collect(now_s)
        self._probe(now_s)

    def _collect(self, now_s: float) -> None:
        departures, arrivals = list(self._socket.departures()), list(self._socket.arrivals())
        if self._has_stepped():  # which of these stamps came before it is not known
            return
        skewed = self._wall.skew.apply
        for packet, stamp_ns, is_nic in departures:
            target, pair, place = packets.identify(packet)
            if peer := self._peers.get(target):
                peer.partner.on_departure(pair, place, skewed(stamp_ns), is_nic)
        for peer in self._peers.values():
            peer.partner.settle_departures(now_s)
        for packet, stamp_ns in arrivals:
            probe = self._sealer.unpack(packet)
            if probe is None or probe.target != self._tag:
                self.foreign_packets += 1
            elif peer := self._peers.get(probe.source):
                peer.partner.on_arrival(probe, skewed(stamp_ns), self._era, now_s)

    def _has_stepped(self) -> bool:
        if self._wall.check_era() == self._era:
            return False
        self._era = self._wall.era
        for peer in self._peers.values():
            peer.partner.reset()
        return True

    def _probe(self, now_s: float) -> None:
        self._pairs += 1
        due = [(tag, peer) for tag, peer in self._peers.items() if _is_due(peer.partner, now_s)]
        # The first packet after a sleep meets cold caches, so the peers take turns at being first.
        turn = self._pairs % (len(due) or 1)
        due = due[turn:] + due[:turn]
        probes = [
            (self._pack(tag, peer.partner, place), peer.address) for place in (0, 1) for tag, peer in due
        ]  # fmt: skip
        times_ns = [time.time_ns()]
        for packet, address in probes:
            self._socket.send(packet, address)
            times_ns.append(time.time_ns())
        times_ns = list(map(self._wall.skew.apply, times_ns))
        for index, (_, peer) in enumerate(due):
            before_ns = [times_ns[index], times_ns[index + len(due)]]
            peer.partner.on_sending(self._pairs, before_ns, times_ns[index + 1], now_s)

    def _pack(self, tag: bytes, partner: Partner, place: int) -> bytes:
        return self._sealer.pack(Probe(self._tag, tag, self._era, partner.echo, self._pairs, place, *partner.news()))

    def sightings(self) -> Sightings:
        self._has_stepped()
        now_ns, edges = self._wall.now_ns(), []
        since_ns = now_ns - round(self._tempo.window_s * 1e9 / 2)
        for peer in self._peers.values():
            gauge = peer.partner.gauge
            if line := gauge.estimate(now_ns):
                transits = gauge.transit(True, since_ns), gauge.transit(False, since_ns)
                edges.append(Edge(peer.name, peer.partner.era, line, *transits))
        return Sightings(self._socket.port, self._era, now_ns, tuple(edges), self._socket.has_nic_stamps)


def _is_due(partner: Partner, now_s: float) -> bool:
    return now_s - partner.heard_s < SILENT_S or now_s - partner.probed_s > _SILENT_EVERY_S
