"""What nodes tell each other about their clocks. Times are in nanoseconds, and a drift is a ratio."""

from typing import Literal

from msgspec import Struct

from samestep._protocol.cluster import Address

Mode = Literal["mesh", "pairs", "off"]
Direction = Literal["outbound", "inbound"]
WANDER = 2e-6  # how far two clocks' rates are assumed to part after they were last compared


class ClockLine(Struct, frozen=True, gc=False):
    """How far one clock is ahead of another, as a function of the other's time."""

    at_ns: int
    offset_ns: int = 0
    drift: float = 0.0
    bound_ns: float = 0.0
    drift_bound: float = 0.0

    def offset_at(self, time_ns: int) -> int:
        return self.offset_ns + round(self.drift * (time_ns - self.at_ns))

    def bound_at(self, time_ns: int) -> float:
        return self.bound_ns + (self.drift_bound + WANDER) * abs(time_ns - self.at_ns)

    def moved_to(self, time_ns: int) -> "ClockLine":
        return ClockLine(time_ns, self.offset_at(time_ns), self.drift, self.bound_at(time_ns), self.drift_bound)

    def other_time(self, time_ns: int) -> int:
        """What the other clock shows when this one shows that."""
        return self.at_ns + round((time_ns - self.offset_ns - self.at_ns) / (1 + self.drift))

    def reversed(self) -> "ClockLine":
        rate = 1 + self.drift
        return ClockLine(self.at_ns + self.offset_ns, -self.offset_ns, 1 / rate - 1, self.bound_ns, self.drift_bound)


class Transit(Struct, frozen=True, gc=False):
    """How long the latest probes took in one direction."""

    median_ns: int
    most_ns: int


class PeerOffset(Struct, frozen=True, gc=False):
    """A peer's clock against that of the node that reports it."""

    peer: str
    era: int
    line: ClockLine
    out: Transit | None = None
    back: Transit | None = None


class ProbeReport(Struct, tag=True, gc=False):
    """From an agent to the coordinator: what its probes have measured."""

    port: int  # where the node takes probes
    era: int  # random, and new after each step of its clock
    now_ns: int
    edges: tuple[PeerOffset, ...] = ()
    has_nic_stamps: bool = False


class Peers(Struct, tag=True, gc=False):
    """From the coordinator: the nodes to probe, by their agents' ids."""

    addresses: dict[str, Address]


class Congestion(Struct, frozen=True, gc=False):
    """One direction of a node's link is congested, or with a `peer` only the path to that."""

    direction: Direction
    evidence: tuple[str, ...]
    peer: str = ""


class ClockCorrection(Struct, tag=True, gc=False):
    """From the coordinator: a node's clock against the reference's."""

    era: int
    base: int  # the reference's era
    line: ClockLine | None  # None on the reference itself
    congested_links: tuple[Congestion, ...] = ()


class Delay(Struct, frozen=True, gc=False):
    """The one-way delay from one node to another."""

    source: str
    target: str
    median_ns: int
    most_ns: int
    bound_ns: int


class ClockReading(Struct, tag=True, frozen=True):
    """From the coordinator, in answer to `AskClock`: all clocks against the reference's."""

    reference: str
    time_ns: int  # on the reference's clock
    lines: dict[str, ClockLine | None]  # None for a node that no probes tie to the reference
    delays: tuple[Delay, ...] = ()
    nic_stamped: tuple[str, ...] = ()
    is_mesh: bool = True


class AskClock(Struct, tag=True):
    """From a command, which gets `Reading`."""


class ClockMoment(Struct, frozen=True, gc=False):
    """A time on the job's base."""

    time_ns: int
    bound_ns: int | None = None  # None: it is the node's own time, since its offset is not known
    base: int = 0  # moments on different bases can't be compared


class FaultSeen(Struct, tag=True, gc=False):
    """From an agent: a fault of a worker, which happened at `moment` or up to `lag_ns` before."""

    rank: int
    text: str
    is_symptom: bool
    moment: ClockMoment
    lag_ns: int
    monotonic_ns: int


FromClock = ProbeReport | FaultSeen
ToClock = Peers | ClockCorrection
