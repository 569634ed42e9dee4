"""A peer's offset and drift, from the probes of a few seconds. Pure.

No packet arrives before it leaves. So each probe to the peer puts a ceiling on its offset at that moment, and each
probe from it a floor. The truth is one of the lines that pass between them all. We take the one with the widest
margin, and its bound reaches to the furthest of the others.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from samestep._protocol.clock import ClockLine

GUARD_NS = 100  # a pair whose spacing changed by less always counts as undistorted
LEAST_PAIRS = 3
_MOST_DRIFT = 0.2  # above any slew that a time daemon asks for

Point = tuple[int, int]  # our time, and a limit on the offset then


class Pair(NamedTuple):
    """Two probes sent back to back. If their spacing changed on the way, one of them waited in a queue."""

    first: Point
    second: Point

    @property
    def distortion_ns(self) -> int:
        return abs(self.second[1] - self.first[1])


def undistorted_points(pairs: Sequence[Pair]) -> list[Point]:
    """The points of the pairs that kept their spacing. If few did, the better half is used, and the bound widens."""
    distortions = [pair.distortion_ns for pair in pairs]
    guard_ns = max(GUARD_NS, sorted(distortions)[len(pairs) // 2])
    return [point for pair, ns in zip(pairs, distortions, strict=True) if ns <= guard_ns for point in pair]


def _lower_hull(points: list[Point]) -> list[Point]:
    """The lower convex hull: no line touches another point first."""
    hull: list[Point] = []
    for x, y in sorted(points):
        if hull and hull[-1][0] == x:
            continue
        while len(hull) > 1:
            (x0, y0), (x1, y1) = hull[-2:]
            if (x1 - x0) * (y - y0) > (y1 - y0) * (x - x0):
                break
            hull.pop()
        hull.append((x, y))
    return hull


class NoLineFits(Exception):
    """No line passes: a clock has jumped or changed its rate."""


def fit(out: Sequence[Pair], back: Sequence[Pair]) -> ClockLine | None:
    """The line with the widest margin, or None while the probes don't bound the drift."""
    if min(len(out), len(back)) < LEAST_PAIRS:
        return None
    above = undistorted_points(out)
    below = undistorted_points(back)
    # Whole numbers up to here: a float can't hold a Unix time to the nanosecond.
    end_ns = max(max(above)[0], max(below)[0])
    zero_ns = above[0][1]
    ceiling = [(x - end_ns, y - zero_ns) for x, y in _lower_hull(above)]
    floor = [(x - end_ns, -y - zero_ns) for x, y in _lower_hull([(x, -y) for x, y in below])]

    def highest(slope: float) -> float:
        return min(y - slope * x for x, y in ceiling)

    def lowest(slope: float) -> float:
        return max(y - slope * x for x, y in floor)

    # The margin is concave in the slope, and bends only at the slopes of the hulls' sides.
    sides = {(y1 - y0) / (x1 - x0) for hull in (ceiling, floor) for (x0, y0), (x1, y1) in pairwise(hull)}
    slopes = [-_MOST_DRIFT, *sorted(slope for slope in sides if abs(slope) < _MOST_DRIFT), _MOST_DRIFT]
    margins = [(slope, highest(slope) - lowest(slope)) for slope in slopes]
    drift, widest = max(margins, key=lambda margin: margin[1])
    if widest < 0:
        raise NoLineFits
    if margins[0][1] >= 0 or margins[-1][1] >= 0:
        return None
    least, most = (s0 + (s1 - s0) * m0 / (m0 - m1) for (s0, m0), (s1, m1) in pairwise(margins) if (m0 < 0) != (m1 < 0))
    offset = (highest(drift) + lowest(drift)) / 2
    bound_ns = max(highest(most) - offset, offset - lowest(least)) + 1
    return ClockLine(end_ns, zero_ns + round(offset), drift, bound_ns, max(most - drift, drift - least))
