"""Which faults a drill injects, and when."""

import random
from dataclasses import dataclass

KINDS = ("kill", "move", "freeze")


@dataclass(frozen=True)
class PlannedFault:
    step: int
    rank: int
    kind: str
    fraction: float  # of a step's time, after the step has begun


def plan_faults(
    count: int, first_step: int, last_step: int, ranks: int, kinds: list[str], seed: int
) -> list[PlannedFault]:
    """Spread over the run, one a step at most, on every rank in turn."""
    rng = random.Random(seed)
    count = min(count, last_step - first_step)
    order = rng.sample(range(ranks), ranks)
    steps = [first_step + (last_step - first_step) * (2 * index + 1) // (2 * count) for index in range(count)]
    return [
        PlannedFault(step, order[index % ranks], kinds[index % len(kinds)], rng.random())
        for index, step in enumerate(steps)
    ]
