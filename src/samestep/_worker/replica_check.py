"""A worker's part in finding silent corruption: when replicas are compared in full, and what follows if they differ."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

import xxhash

from samestep._protocol import messages as m
from samestep._protocol.points import CHECKSUM_SLICES, Phase, ranks_in, to_spans
from samestep._snapshots import tensors
from samestep._snapshots.slots import Corrupt
from samestep._worker.state import transfer
from samestep._worker.state.bulk import Unit

if TYPE_CHECKING:
    from samestep._worker.collectives.vote import Ballot
    from samestep._worker.session import Session

SURVEY_SHARE = 0.001  # of the time


class Audit:
    def __init__(self, session: "Session") -> None:
        self._session, self._progress = session, session.progress
        self._affordable_at = 0.0
        self._agreed_steps: int | None = None  # the steps done with the last call whose vote compared everything
        self._was_repaired = False

    def survey(self) -> int:
        began = time.monotonic()
        checksum = self._session.replica_check.survey()
        self._affordable_at = began + (time.monotonic() - began) / SURVEY_SHARE
        return checksum

    def can_afford_survey(self) -> bool:
        return time.monotonic() >= self._affordable_at

    def on_commit(self, tally: "Ballot") -> None:
        world_size = self._session.client.assignment.world_size
        if tally.surveyed == world_size:
            self._agreed_steps = self._progress.committed_steps
        self._progress.survey_due |= tally.can_survey == world_size

    def objects_to(self, tally: "Ballot") -> bool:
        """All ranks read the same from the tally, so none commits a step that replicas began with different weights."""
        world_size = self._session.client.assignment.world_size
        differ = tally.sample or (tally.surveyed == world_size and tally.survey)
        if not (differ and tally.at_end in (0, world_size) and self._progress.trusts_replicas):
            return False
        self._session.control.send(m.ReplicasDiffer(self._progress.at.call))
        return True

    def _shared(self) -> dict[tuple[int, ...], list[Unit]]:
        sets = defaultdict(list)
        for unit in self._session.registry.units.values():
            if unit.param_replicas:
                sets[unit.param_replicas].append(Unit(unit.name, unit.param) if unit.is_zero else unit)
        return sets

    def checksums(self) -> m.Checksums | None:
        """Only at a call's entry: anywhere else the script may be half way through changing weights."""
        progress = self._progress
        at_entry = progress.function and progress.at.phase == Phase.ENTRY and not (progress.undecided or progress.dirty)
        if not (at_entry and progress.trusts_replicas):
            return None
        sets = tuple((to_spans(ranks), self._slice(units)) for ranks, units in self._shared().items())
        unchecked = None if self._agreed_steps is None else progress.committed_steps - self._agreed_steps
        return m.Checksums(
            sets, unchecked, self._session.is_replacement, self._session.workload.begun_call == progress.at.call
        )

    def _slice(self, units: list[Unit]) -> tuple[int, ...]:
        sums = [xxhash.xxh3_64() for _ in range(CHECKSUM_SLICES)]
        for entry in self._session.registry.entries(units):
            for chunk in tensors.read_chunks(tensors.local(entry.tensor)):
                self._progress.ticks += 1
                for index, checksum in enumerate(sums):
                    checksum.update(chunk[len(chunk) * index // len(sums) : len(chunk) * (index + 1) // len(sums)])
        return tuple(checksum.intdigest() for checksum in sums)

    def repair(self, order: m.Repair) -> None:
        """The checksums that follow show whether it worked."""
        shared, self._was_repaired = self._shared(), True
        with suppress(OSError, Corrupt):
            for replicas, donor in order.donors:
                for unit in shared[tuple(sorted(ranks_in(replicas)))]:
                    transfer.fetch(donor.address, self._session.client.runtime.secret, [unit])
                    self._progress.ticks += 1

    def take_repaired(self) -> bool:
        """If so, the snapshot store's copy of this call's entry is wrong."""
        was_repaired, self._was_repaired = self._was_repaired, False
        return was_repaired
