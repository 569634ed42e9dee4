"""Tells replicas that differ because a recovery lost state from corruption, and from a script that parts them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samestep._protocol.exactness import PastRecovery
from samestep._protocol.points import ranks_in

SOON_STEPS = 16  # the replicas last agreed no later than this after the recovery


@dataclass(frozen=True)
class Difference:
    """What is known of one set of replicas that differ."""

    values: Mapping[int, object]  # by rank: its checksums
    is_narrow: bool  # as after a flipped bit
    agreed_at: int  # the last step at which they are known to have agreed
    gradients_agree: bool | None  # False if the script has stopped averaging them; None if that is not known


@dataclass(frozen=True)
class LostState:
    recovery: PastRecovery
    witnesses: list[int]  # they agree, and the others may copy from them; empty if that could do harm


def explain(difference: Difference, recoveries: Sequence[PastRecovery], proven: set[PastRecovery]) -> LostState | None:
    """The latest recovery that accounts for the difference. Those in `proven` have caused one before."""
    older = set(difference.values)
    for recovery in reversed(recoveries):
        replaced = older.intersection(ranks_in(recovery.replaced))
        older -= replaced
        if replaced and len({difference.values[rank] for rank in older}) == 1:
            return _blame_replacements(difference, recovery, sorted(older), recovery in proven)
    # The ranks that were not replaced differ too. They may have redone a step that left a trace on some of them.
    if difference.is_narrow or difference.gradients_agree is False:
        return None
    recent = next((one for one in reversed(recoveries) if _is_soon(difference, one)), None)
    if recent is None:
        return None
    first = difference.values[min(difference.values)]
    alike = [rank for rank, value in difference.values.items() if value == first]
    return LostState(recent, alike if difference.gradients_agree else [])


def _blame_replacements(
    difference: Difference, recovery: PastRecovery, older: list[int], is_proven: bool
) -> LostState | None:
    if difference.is_narrow:
        return LostState(recovery, older) if is_proven or _is_soon(difference, recovery) else None
    if len(older) > 1 or difference.gradients_agree:
        return LostState(recovery, older)
    # A script that trains its ranks apart from some step on also leaves one rank that agrees with itself.
    is_at_once = difference.agreed_at <= recovery.step + 1
    return LostState(recovery, []) if is_at_once or difference.gradients_agree is None else None


def _is_soon(difference: Difference, recovery: PastRecovery) -> bool:
    return difference.agreed_at <= recovery.step + SOON_STEPS
