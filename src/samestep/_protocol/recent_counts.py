"""The counts that limit a coordinator's decisions. The lease stores them, so add only fields that have defaults."""

from msgspec import Struct


class NodeCounts(Struct, frozen=True, omit_defaults=True):
    outage_ages_s: tuple[float, ...] = ()
    is_last_resort: bool = False
    is_suspect: bool = False


class RankCounts(Struct, frozen=True, omit_defaults=True):
    deaths: int = 0  # since the commit `failing_since_call`
    failing_since_call: int = -1
    short_lives: int = 0
    first_exception: str = ""  # the type of the one that struck the worker before those
    joined_at_step: int | None = None  # of its worker, while that could still have a short life
    repairs: int = 0
    fair_ratio: float = 1.0  # how much longer than its peers it rightly works


class RecentCounts(Struct, frozen=True, omit_defaults=True):
    """Times are ages, because the next coordinator has another clock. Its size is bounded."""

    move_ages_s: tuple[float, ...] = ()  # of the moves that count against the hourly limit
    failovers: int = 0
    nodes: dict[str, NodeCounts] = {}  # by the agent's id
    ranks: dict[int, RankCounts] = {}
