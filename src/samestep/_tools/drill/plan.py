"""Which faults a drill injects, and when."""

import random
from dataclasses import dataclass, replace
from itertools import cycle

from samestep._protocol.drill import FaultMoment
from samestep._tools.drill.traces import Outline

KINDS = ("kill", "move", "freeze")


@dataclass(frozen=True)
class PlannedFault:
    step: int
    rank: int
    kind: str
    fraction: float  # of the moment's time, after it has begun
    moment: FaultMoment = FaultMoment.STEP  # any other comes after the step
    moment_s: float = 0.0  # how long that took in the plain run


def plan_faults(
    count: int, first_step: int, last_step: int, ranks: int, kinds: list[str], seed: int, outline: Outline
) -> list[PlannedFault]:
    """Spread over the run, one a step at most, on every rank in turn. The kills take the moments in turn."""
    rng = random.Random(seed)
    count = min(count, last_step - first_step)
    order = rng.sample(range(ranks), ranks)
    steps = [first_step + (last_step - first_step) * (2 * index + 1) // (2 * count) for index in range(count)]
    faults = [
        PlannedFault(step, order[index % ranks], kinds[index % len(kinds)], rng.random())
        for index, step in enumerate(steps)
    ]
    kills = [index for index, fault in enumerate(faults) if fault.kind == "kill"]
    moments = cycle([FaultMoment.STEP, FaultMoment.EVALUATION, FaultMoment.LOADING])
    second_epoch = min((step for step in outline.loops_begun if first_step < step < last_step), default=first_step)
    for index, moment in zip(kills, moments, strict=False):
        taken = {fault.step for fault in faults if fault is not faults[index]}
        earliest = second_epoch if index == kills[-1] else first_step
        free = [step for step in range(earliest, last_step) if step not in taken]
        faults[index] = _place(faults[index], moment, free, last_step, outline)
    return sorted(faults, key=lambda fault: fault.step)


def _place(fault: PlannedFault, moment: FaultMoment, free: list[int], last_step: int, outline: Outline) -> PlannedFault:
    """At the nearest free step that such a moment follows. If there is none, loading and then a step will do."""
    if moment == FaultMoment.EVALUATION and outline.loading_s:
        seconds = {step: outline.evaluation_s[step + 1] for step in free if step + 1 in outline.evaluation_s}
    elif moment == FaultMoment.STEP:
        seconds = dict.fromkeys(free, 0.0)
    else:  # with no outline, the worker waits for an evaluation until the next fault is due
        seconds = {step: outline.loading_s.get(step + 1, 0.0) for step in free if step + 1 < last_step}
    if seconds:
        step = min(seconds, key=lambda step: abs(step - fault.step))
        return replace(fault, step=step, moment=moment, moment_s=seconds[step])
    if moment == FaultMoment.EVALUATION:
        return _place(fault, FaultMoment.LOADING, free, last_step, outline)
    return fault
