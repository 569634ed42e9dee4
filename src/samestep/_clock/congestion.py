"""Which link is congested, and in which direction, from one-way delays. Pure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from samestep._protocol.clock import Congestion, Delay, Direction
from samestep._protocol.phrases import name_time

_MOST_LINES = 4
# By direction: the node whose link a path uses that way.
_DIRECTIONS: dict[Direction, Callable[[Delay], str]] = {
    "outbound": lambda delay: delay.source,
    "inbound": lambda delay: delay.target,
}


def find_congestion(
    delays: Sequence[Delay], limit_ns: float, name: Callable[[str], str]
) -> dict[str, list[Congestion]]:
    """The congestion of each node. A node's link is blamed if most paths through it are slow.

    A slow path that no link explains is reported by itself.
    """
    slow = [delay for delay in delays if delay.median_ns - delay.bound_ns > limit_ns]
    medians_ns = {(delay.source, delay.target): delay.median_ns for delay in delays}

    def describe(delay: Delay) -> str:
        back_ns = medians_ns.get((delay.target, delay.source))
        back = "" if back_ns is None else f", and {name_time(back_ns)} back"
        way = f"{name(delay.source)} to {name(delay.target)}"
        return f"{way} takes {name_time(delay.median_ns)}{back}, each within {name_time(delay.bound_ns)}"

    congested: dict[str, list[Congestion]] = defaultdict(list)
    explained: set[Delay] = set()
    for direction, node_of in _DIRECTIONS.items():
        paths = Counter(map(node_of, delays))
        through = defaultdict(list)
        for delay in slow:
            through[node_of(delay)].append(delay)
        for node, found in through.items():
            if len(found) > max(1, paths[node] / 2):
                congested[node].append(Congestion(direction, tuple(map(describe, found[:_MOST_LINES]))))
                explained.update(found)
    for delay in slow:
        if delay not in explained:
            congested[delay.source].append(Congestion("outbound", (describe(delay),), name(delay.target)))
    return congested
