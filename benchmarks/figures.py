"""How the benchmarks state a figure."""

from itertools import chain
from random import Random
from statistics import median


def spread(values, digits=3):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratio_of_turns(times, baseline):
    """The ratio of the totals, and where it falls in 95% of resamplings of the pairs of turns."""
    pairs = list(zip(times, baseline, strict=True))
    random = Random(0)

    def ratio(chosen):
        return sum(mine for mine, _ in chosen) / sum(theirs for _, theirs in chosen)

    resampled = sorted(ratio(random.choices(pairs, k=len(pairs))) for _ in range(1000))
    return f"{ratio(pairs):.3f} ({resampled[25]:.3f} to {resampled[-26]:.3f})"


def print_table(heads, rows):
    for cells in chain([heads, ["---"] * len(heads)], rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
