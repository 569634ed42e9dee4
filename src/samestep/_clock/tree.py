"""Every clock against the reference's, from pairs alone: along the chain of edges with the smallest bound. Pure."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from samestep._protocol.clock import ClockLine

STRIDES = 5  # a node probes twice as many peers


class Link(NamedTuple):
    near: str
    far: str
    line: ClockLine  # the far clock against the near one


def neighbours(index: int, count: int) -> set[int]:
    """On a ring, at strides that grow by a factor, so that any node is few hops from any other. It is mutual."""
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


def chain(links: Sequence[Link], reference: str, now_ns: int) -> dict[str, ClockLine]:
    """Bounds add up along a chain, so the truth lies within the result's if it does within each edge's."""
    edges = defaultdict(list)
    for near, far, line in links:
        edges[near].append((far, line))
        edges[far].append((near, line.reversed()))
    found: dict[str, ClockLine] = {}
    offers, queue = {reference: ClockLine(now_ns)}, [(0.0, reference)]
    while queue:
        if (node := heapq.heappop(queue)[1]) in found:
            continue
        found[node] = offers[node]
        for other, edge in edges[node]:
            if other not in found:
                offer = follow(found[node], edge)
                if other not in offers or offer.bound_ns < offers[other].bound_ns:
                    offers[other] = offer
                    heapq.heappush(queue, (offer.bound_ns, other))
    return found
