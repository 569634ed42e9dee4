"""The commit: one small sum over all ranks. Whoever gets its result knows that every rank got this far."""

from collections import defaultdict
from typing import NamedTuple

import xxhash

from samestep._snapshots import tensors
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.state.bulk import Unit

_SAMPLED_ELEMENTS = 1024
_HASH_MASK = (1 << 32) - 1  # so that a sum over any number of ranks fits


class Ballot(NamedTuple):
    call: int  # a hash of the call's number and function
    at_end: int
    pause: int
    checkpoint: int
    wants_undo: int
    unsettled: int
    surveyed: int
    survey: int  # these two sum to zero when all replicas agree
    sample: int
    can_survey: int  # the next call does, if all can


def name_call(call: int, function: str) -> int:
    return xxhash.xxh32_intdigest(f"{call} {function}".encode())


def cast(dispatcher: Dispatcher, spec: GroupSpec, ballot: Ballot) -> Ballot | None:
    """Returns the sum of all ballots, or None if the groups were cut first."""
    tally = dispatcher.add_up(spec, ballot)
    return None if tally is None else Ballot(*tally)


class ReplicaCheck:
    """Each rank adds the checksum of what it shares with its replicas, and the first of them takes it off for all."""

    def __init__(self, units: dict[str, Unit], rank: int) -> None:
        self.units, self._rank = units, rank
        self._sets: dict[tuple[int, ...], list[Unit]] = defaultdict(list)
        for unit in units.values():
            if unit.param_replicas:
                self._sets[unit.param_replicas].append(unit)

    def _weigh(self, ranks: tuple[int, ...], checksum: int) -> int:
        return (checksum & _HASH_MASK) * (1 - len(ranks) if self._rank == ranks[0] else 1)

    def survey(self) -> int:
        total = 0
        for ranks, units in self._sets.items():
            entries = [entry for unit in units for entry in list(unit.entries())[: 1 if unit.is_zero else None]]
            names = xxhash.xxh3_64_intdigest(" ".join(entry.name for entry in entries).encode())
            total += self._weigh(ranks, names ^ tensors.digest(entry.tensor for entry in entries))
        return total

    def sample(self, call: int) -> int:
        """Cheap enough for every step: the start of one parameter, another each time."""
        total = 0
        for ranks, units in self._sets.items():
            data = tensors.local(units[call % len(units)].param)
            piece = data.view(-1)[:_SAMPLED_ELEMENTS] if data.is_contiguous() else data[:1]
            total += self._weigh(ranks, tensors.digest([piece]))
        return total
