"""Brings a replacement's weights and optimizer state from its own snapshot store and from its replicas."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import MOST_DONORS
from samestep._snapshots import tensors
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.slots import SlotReader
from samestep._snapshots.store import SnapshotLabel, TensorRecord
from samestep._worker.state import transfer
from samestep._worker.state.bulk import Unit, fill_units


@dataclass
class Restorer:
    """Fills each unit in place: from several donors at once if it has replicas, and else from the rank's backup."""

    secret: str
    label: SnapshotLabel
    reader: SlotReader
    copied_bytes: int = 0
    copy_s: float = 0.0

    def replica_held(self, units: dict[str, Unit]) -> list[Unit]:
        return [unit for unit in units.values() if unit.replicas in self.label.replica_sets]

    def install(self, units: dict[str, Unit], resume: m.Resume) -> dict[str, int]:
        """Returns each tensor's checksum. Raises OSError if a donor fails."""
        started = time.monotonic()
        from_replicas = self.replica_held(units)
        own = {name: unit for name, unit in units.items() if unit.replicas not in self.label.replica_sets}
        differing = (own.keys() - self.reader.units.keys()) | (self.reader.units.keys() - units.keys())
        if differing:
            raise SamestepError(
                f"the saved state is from another model: only one of them has {min(differing)}; use the same model"
            )
        shares: dict[m.Donor, list[Unit]] = defaultdict(list)
        loads: dict[m.Donor, int] = defaultdict(int)
        donors = {replicas: self._choose_donors(replicas, resume) for replicas in self.label.replica_sets}
        for unit in from_replicas:
            donor = min(donors[unit.replicas], key=loads.__getitem__)
            shares[donor].append(unit)
            loads[donor] += tensors.local(unit.param).nbytes
        accelerator.synchronize()  # a warm-up's kernels may still be writing, on any stream
        with ThreadPoolExecutor(MOST_DONORS, initializer=accelerator.thread_initializer()) as pool:
            copies = [pool.submit(self._fetch, donor, share, resume) for donor, share in shares.items()]
            records = fill_units(self.reader, own)
            for copy in copies:
                records |= copy.result()
        self.copy_s += time.monotonic() - started
        self.copied_bytes += sum(record.nbytes for record in records.values())
        return {name: record.checksum for name, record in records.items()}

    def _choose_donors(self, replicas: tuple[int, ...], resume: m.Resume) -> list[m.Donor]:
        able = [donor for donor in resume.donors if donor.rank in replicas]
        live = [donor for donor in able if donor.is_live]
        return live or able

    def _fetch(self, donor: m.Donor, units: list[Unit], resume: m.Resume) -> dict[str, TensorRecord]:
        if donor.is_live:
            return transfer.fetch(donor.address, self.secret, units)
        with closing(SnapshotClient(donor.address, self.secret, resume.generation)) as site:
            found = site.snapshot_store(donor.rank).find_whole_slot(resume.committed)
            if found is None:
                raise OSError(f"rank {donor.rank}'s copy of the weights is gone")
            return fill_units(SlotReader([found]), {unit.name: unit for unit in units})
