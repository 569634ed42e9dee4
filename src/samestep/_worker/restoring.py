"""Brings a replacement's weights and optimizer state from its own vault and from its twins."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import MOST_DONORS
from samestep._shadows.remote import Site
from samestep._state import tensors, transfer
from samestep._state.bulk import Unit
from samestep._state.slots import Shelf
from samestep._vault.vault import MarkLabel, TensorRecord


@dataclass
class Restorer:
    secret: str
    label: MarkLabel
    shelf: Shelf
    copied_bytes: int = 0
    copy_s: float = 0.0

    def twin_held(self, units: dict[str, Unit]) -> list[Unit]:
        return [unit for unit in units.values() if unit.twins in self.label.twin_sets]

    def install(self, units: dict[str, Unit], resume: m.Resume) -> dict[str, int]:
        """Returns each tensor's checksum. Raises OSError if a donor fails."""
        started, from_twins = time.monotonic(), self.twin_held(units)
        own = {name: unit for name, unit in units.items() if unit.twins not in self.label.twin_sets}
        if differing := (own.keys() - self.shelf.units.keys()) | (self.shelf.units.keys() - units.keys()):
            raise SamestepError(
                f"the saved state is from another model: only one of them has {min(differing)}; use the same model"
            )
        shares: dict[m.Donor, list[Unit]] = defaultdict(list)
        loads: dict[m.Donor, int] = defaultdict(int)
        donors = {twins: self._choose_donors(twins, resume) for twins in self.label.twin_sets}
        for unit in from_twins:
            donor = min(donors[unit.twins], key=loads.__getitem__)
            shares[donor].append(unit)
            loads[donor] += tensors.local(unit.param).nbytes
        accelerator.synchronize()  # a rehearsal's kernels may still be writing, on any stream
        with ThreadPoolExecutor(MOST_DONORS, initializer=accelerator.thread_initializer()) as pool:
            copies = [pool.submit(self._fetch, donor, share, resume) for donor, share in shares.items()]
            records = self.shelf.fill_units(own)
            for copy in copies:
                records |= copy.result()
        self.copy_s += time.monotonic() - started
        self.copied_bytes += sum(record.nbytes for record in records.values())
        return {name: record.checksum for name, record in records.items()}

    def _choose_donors(self, twins: tuple[int, ...], resume: m.Resume) -> list[m.Donor]:
        able = [donor for donor in resume.donors if donor.rank in twins]
        live = [donor for donor in able if donor.is_live]
        return live or able

    def _fetch(self, donor: m.Donor, units: list[Unit], resume: m.Resume) -> dict[str, TensorRecord]:
        if donor.is_live:
            return transfer.fetch(donor.address, self.secret, units)
        with closing(Site(donor.address, self.secret, resume.generation)) as site:
            found = site.vault(donor.rank).find_whole_slot(resume.committed)
            if found is None:
                raise OSError(f"rank {donor.rank}'s copy of the weights is gone")
            return Shelf([found]).fill_units({unit.name: unit for unit in units})
