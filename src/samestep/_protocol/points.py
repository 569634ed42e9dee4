"""Points in a script that mean the same on every rank.

All ranks make the same sequence of marked calls (steps and protected functions), numbered from 0. Each call has an
entry, a commit and a return. A recovery picks one such point that every rank can go on from.
"""

from collections.abc import Iterator
from enum import IntEnum, IntFlag
from functools import lru_cache

from msgspec import Struct


class Phase(IntEnum):
    """How far a marked call has got."""

    START = 0
    ENTRY = 1
    COMMIT = 2
    RETURN = 3


class Point(Struct, frozen=True, order=True, array_like=True, gc=False):
    """A phase of one marked call. Points compare in the order in which a script passes them."""

    call: int
    phase: Phase


START = Point(-1, Phase.START)
MOST_DONORS = 4  # that a replacement copies from at once, each with one chunk in flight
CHECKSUM_SLICES = 16  # each covers a part of every tensor: a flipped bit changes one, training apart changes all


class Policy(IntFlag):
    """What the ranks have learned about the script. Bits are set by a vote and never cleared."""

    SETTLED = 1  # no more lazy state is being built, so a step may be dropped and done again
    REPLICAS_DIFFER = 2  # ranks that the layout calls replicas were seen to differ, so everything has a backup
    UNDO = 4  # a step changes weights before its last collective, so it commits at its end


Spans = tuple[tuple[int, int, int], ...]  # ranks as ranges: thousands of replicas are three numbers


@lru_cache(64)
def to_spans(ranks: tuple[int, ...]) -> Spans:
    spans: list[range] = []
    for rank in sorted(ranks):
        if spans and (len(spans[-1]) == 1 or rank == spans[-1][-1] + spans[-1].step):
            spans[-1] = range(spans[-1].start, rank + 1, rank - spans[-1][-1])
        else:
            spans.append(range(rank, rank + 1))
    return tuple((span.start, span.stop, span.step) for span in spans)


def ranks_in(spans: Spans) -> Iterator[int]:
    return (rank for span in spans for rank in range(*span))


class Resumable(Struct, frozen=True, gc=False):
    """A point that a rank's snapshot store can start a replacement from."""

    point: Point
    steps: int
    function: str
    replica_sets: tuple[Spans, ...] = ()  # it needs one donor from each
    held_epoch: int | None = None  # it needs the backup that its holder keeps under this epoch


class Holdings(Struct, frozen=True, gc=False):
    """What a rank's snapshot store holds."""

    committed: int = -1  # the last call that the rank knew to have committed
    steps: int = 0  # steps done once that call has returned
    policy: int = 0
    points: tuple[Resumable, ...] = ()
    whole_after: tuple[int, ...] = ()  # it has every tensor as it stood after each of these calls
    held_epoch: int | None = None  # of the backup that it keeps for a rank of another node
    with_live_units: tuple[Resumable, ...] = ()  # those that need a backup, as they are if the worker stands in for it


class Position(Struct, frozen=True, gc=False):
    """Where a live worker has stopped for a recovery."""

    at: Point
    function: str
    committed: int
    steps: int
    policy: int
    undecided: bool  # it voted in the call at `at` and never heard the result
    repeats_from: Point | None  # it can issue again every collective since this point
    donor_port: int | None  # None while its weights are between two commits
    holdings: Holdings

    @property
    def live_points(self) -> tuple[Resumable, ...]:
        """The snapshots for which this worker's own tensors can take the place of the backup."""
        return tuple(
            snapshot
            for snapshot in (self.holdings.with_live_units if self.donor_port else ())
            if snapshot.point == self.at
            or (snapshot.point.phase != Phase.ENTRY and snapshot.point.call == self.committed)
        )
