"""Whether a job's result may differ from an undisturbed run's. The lease, the event log and checkpoints store this."""

from collections.abc import Sequence

from msgspec import Struct

from samestep._protocol.points import Spans

_MOST_REASONS_NAMED = 3


class PastRecovery(Struct, frozen=True):
    """A recovery that training has gone on from."""

    incident: int  # its own, or else the last before it
    step: int
    replaced: Spans = ()  # the ranks that got new workers


class PastCheckpoint(Struct, frozen=True):
    step: int
    path: str
    is_inexact: bool = False  # known only under --strict, which does not resume from it


class ExactnessRecord(Struct, frozen=True, omit_defaults=True):
    """Its size is bounded, however long the job runs."""

    inexact: tuple[str, ...] = ()  # why the result may differ; empty if there is no reason to think so
    uncarried: tuple[str, ...] = ()  # the state that a recovery would lose
    recoveries: tuple[PastRecovery, ...] = ()  # the latest; the first entry stands for all earlier ones
    checkpoints: tuple[PastCheckpoint, ...] = ()  # under --strict, in the order in which they were written


def name_reasons(reasons: Sequence[str]) -> str:
    """On one line."""
    named = [" ".join(reason.split()).rstrip(".") for reason in reasons[:_MOST_REASONS_NAMED]]
    more = ["`samestep report` has more reasons"] if len(reasons) > _MOST_REASONS_NAMED else []
    return "; ".join(named + more)


def describe_result(reasons: Sequence[str]) -> str:
    return f"the result is inexact, so its bits may differ from an undisturbed run's: {name_reasons(reasons)}"
