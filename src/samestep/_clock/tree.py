"""Every clock against the reference's, from pairs alone: along the chain of edges with the smallest bound. Pure."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from samestep._protocol.clock import ClockLine

STRIDES = 5  # a node probes twice as many peers


class ClockLink(NamedTuple):
    near: str
    far: str
    line: ClockLine  # the far clock against the near one


def neighbours(index: int, count: int) -> set[int]:
    """The peers of a node, on a ring at strides that grow geometrically, so any two nodes are few hops apart.

    The relation is symmetric.
    """
    strides = [1]
    for power in range(1, STRIDES):
        strides.append(max(strides[-1] + 1, round(count ** (power / STRIDES))))
    return {(index + sign * stride) % count for stride in strides for sign in (1, -1)} - {index}


def follow(near: ClockLine, edge: ClockLine) -> ClockLine:
    """The far clock against the reference's, given the near one's."""
    step = edge.moved_to(near.at_ns + near.offset_ns)
    drift = near.drift + step.drift + near.drift * step.drift
    bounds = near.bound_ns + step.bound_ns, near.drift_bound + step.drift_bound
    return ClockLine(near.at_ns, near.offset_ns + step.offset_ns, drift, *bounds)


def chain(links: Sequence[ClockLink], reference: str, now_ns: int) -> dict[str, ClockLine]:
    """Bounds add up along a chain, so the truth lies within the result's if it does within each edge's."""
    edges = defaultdict(list)
    for near, far, line in links:
        edges[near].append((far, line))
        edges[far].append((near, line.reversed()))
    found: dict[str, ClockLine] = {}
    candidates = {reference: ClockLine(now_ns)}
    queue = [(0.0, reference)]
    while queue:
        _, node = heapq.heappop(queue)
        if node in found:
            continue
        found[node] = candidates[node]
        for other, edge in edges[node]:
            if other not in found:
                candidate = follow(found[node], edge)
                if other not in candidates or candidate.bound_ns < candidates[other].bound_ns:
                    candidates[other] = candidate
                    heapq.heappush(queue, (candidate.bound_ns, other))
    return found
