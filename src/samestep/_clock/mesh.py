"""The correction over the mesh: offsets round any loop sum to zero, so all edges are fitted together. Pure.

Nothing else depends on it. Without it, the result is that of `tree.chain`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samestep._clock.tree import ClockLink, follow
from samestep._protocol.clock import ClockLine

Floats = NDArray[np.float64]
_MOST_ROUNDS = 500
_PASSES = 3
_LEAST_WEIGHT = 1e-4


def correct(chained: dict[str, ClockLine], links: Sequence[ClockLink], reference: str) -> dict[str, ClockLine]:
    names = [reference, *(name for name in chained if name != reference)]
    number = {name: index for index, name in enumerate(names)}
    ends = []
    rows = []
    for near, far, line in links:
        if near in chained and far in chained:
            # Only what the chains leave unexplained is solved for, which is small enough for floats.
            start = chained[near]
            end = chained[far]
            around = follow(start, line)
            bounds = around.bound_ns - start.bound_ns, around.drift_bound - start.drift_bound
            excess = abs(around.offset_ns - end.offset_ns) - around.bound_ns - end.bound_ns
            ends.append((number[near], number[far]))
            rows.append((around.offset_ns - end.offset_ns, around.drift - end.drift, *bounds, excess))
    if not ends:
        return chained
    gaps_ns, drift_gaps, bounds_ns, drift_bounds, excesses_ns = np.array(rows, dtype=np.float64).T
    shifts_ns = _reweighted(np.array(ends), gaps_ns, 1 / (bounds_ns + 1) ** 2, len(names))
    drift_shifts = _reweighted(np.array(ends), drift_gaps, 1 / (drift_bounds + 1e-12) ** 2, len(names))
    # A loop that can't close within its bounds has an edge that is wrong, and which one is not known.
    extra_bound_ns = 2 * max(0.0, float(excesses_ns.max()))
    corrected = {reference: chained[reference]}
    for name, shift_ns, drift_shift in zip(names[1:], shifts_ns[1:].tolist(), drift_shifts[1:].tolist(), strict=True):
        line = chained[name]
        bounds = line.bound_ns + abs(shift_ns) + extra_bound_ns + 1, line.drift_bound + abs(drift_shift)
        corrected[name] = ClockLine(line.at_ns, line.offset_ns + round(shift_ns), line.drift + drift_shift, *bounds)
    return corrected


def _reweighted(ends: NDArray[np.int_], gaps: Floats, weights: Floats, count: int) -> Floats:
    """Iteratively reweighted least squares.

    A few edges had no undistorted probe and are far off, so each pass lowers the weights of those that fit badly.
    """
    solution = _least_squares(ends, gaps, weights, count)
    for _ in range(_PASSES):
        misses = abs(gaps - solution[ends[:, 1]] + solution[ends[:, 0]])
        median_miss = float(np.sort(misses)[len(misses) // 2])
        if not median_miss:
            break
        factors = np.maximum(1 / (1 + (misses / (3 * median_miss)) ** 2), _LEAST_WEIGHT)
        solution = _least_squares(ends, gaps, weights * factors, count)
    return solution


def _least_squares(ends: NDArray[np.int_], gaps: Floats, weights: Floats, count: int) -> Floats:
    """The x with x[0] = 0 that best meets x[far] - x[near] = gap. By conjugate gradients: the matrix is sparse."""
    near, far = ends.T

    def spread(flows: Floats) -> Floats:
        sums = np.bincount(far, weights * flows, count) - np.bincount(near, weights * flows, count)
        sums[0] = 0
        return sums.astype(np.float64)

    diagonal = np.bincount(far, weights, count) + np.bincount(near, weights, count)
    solution = np.zeros(count)
    residual = spread(gaps)
    direction = residual / diagonal
    size = (residual * direction).sum()
    first_size = size
    for _ in range(_MOST_ROUNDS):
        if size <= first_size * 1e-10:
            break
        pushed = spread(direction[far] - direction[near])
        step = size / (direction * pushed).sum()
        solution = solution + step * direction
        residual = residual - step * pushed
        before = size
        size = (residual * residual / diagonal).sum()
        direction = residual / diagonal + size / before * direction
    return solution
