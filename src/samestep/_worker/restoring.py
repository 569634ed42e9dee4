"""Brings a replacement's weights and optimizer state from its backup and from its replicas."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import MOST_DONORS, Phase
from samestep._snapshots import slots, tensors
from samestep._snapshots.arena import Arena
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.slots import Corrupt, Slot, SlotReader
from samestep._snapshots.store import SlotLabel, SnapshotLabel, find_sources
from samestep._snapshots.tensor_records import GRADIENT
from samestep._worker.driver import Driver
from samestep._worker.slot_writer import SlotWriter, staging_device
from samestep._worker.state.bulk import Unit, fill_units, masters_in_gathered
from samestep._worker.transfers.client import Client, copy_live_units


class Restorer:
    """Fills each unit in place: from several donors at once if it has replicas, and else from the rank's backup.

    Its methods raise OSError if a peer fails. After `close` they connect again, to the peers of the plan then given.
    """

    def __init__(self, driver: Driver, own_slots: SlotWriter, label: SnapshotLabel) -> None:
        self.label = label
        self.copied_bytes = 0
        self.copy_s = 0.0
        self._driver = driver
        self._own_slots = own_slots
        sources = find_sources(label, driver.snapshot_store.slot_labels())
        assert sources, "the coordinator chose a point that the snapshot store does not hold"
        self._sources = sources
        self._reader: SlotReader | None = None
        self._opened = ExitStack()

    @property
    def newer(self) -> SlotLabel | None:
        """The slot that has units from a later point than the snapshot's, if any."""
        return self._sources.newer if self.label.points[0].phase != Phase.ENTRY else None

    def replica_held(self, units: dict[str, Unit]) -> list[Unit]:
        return [unit for unit in units.values() if unit.replicas in self.label.replica_sets]

    def updated_names(self) -> set[str]:
        """The units of the rank's own backup that have already had the update of the snapshot's commit."""
        return set() if self.label.points[0].phase == Phase.ENTRY else self._sources.updated_units

    def reader(self, resume: m.Resume) -> SlotReader:
        if self._reader is None:
            holder = self._connect(resume) if self._sources.epoch is not None else None
            self._reader = SlotReader(self._open(label, holder) for label in self._sources.labels)
            self._opened.callback(self._reader.close)
            if self._sources.newer and self._sources.newer.is_partial:
                self._reader.leave_out(name + GRADIENT for name in self.updated_names())  # they may be overwritten
        return self._reader

    def _connect(self, resume: m.Resume) -> Client | Arena:
        holder = resume.holder
        assert holder
        if holder.is_live:
            client = Client(self._driver.transfer_context, lambda: holder.address)
            self._opened.callback(client.channel.close)
            return client
        site = self._opened.enter_context(closing(self._connect_to_agent(holder, resume)))
        return Arena(site.snapshot_store(holder.rank).held_arena)

    def _connect_to_agent(self, donor: m.Donor, resume: m.Resume) -> SnapshotClient:
        return SnapshotClient(donor.address, self._driver.secret, resume.generation, self._driver.progress.tick)

    def _open(self, label: SlotLabel, holder: Client | Arena | None) -> Slot:
        if holder is None or label.is_local:
            return self._own_slots.open(label)
        if isinstance(holder, Client):
            return holder.open_held(label)
        return Slot(label, slots.from_arena(holder, label, is_held=True), staging_device())

    def close(self) -> None:
        self._reader = None
        self._opened.close()

    def install(self, units: dict[str, Unit], resume: m.Resume) -> None:
        started = time.monotonic()
        reader = self.reader(resume)
        own = {name: unit for name, unit in units.items() if unit.replicas not in self.label.replica_sets}
        differing = (own.keys() - reader.units.keys()) | (reader.units.keys() - units.keys())
        if differing:
            raise SamestepError(
                f"the saved state is from another model: only one of them has {min(differing)}; use the same model"
            )
        shares: dict[m.Donor | None, list[Unit]] = defaultdict(list)
        loads: dict[m.Donor | None, int] = defaultdict(int)
        donors = {replicas: self._choose_donors(replicas, resume) for replicas in self.label.replica_sets}
        for unit in self.replica_held(units):
            donor = min(donors[unit.replicas], key=loads.__getitem__)
            shares[donor].append(unit)
            loads[donor] += tensors.local(unit.param).nbytes
        last = {name: own.pop(name) for name in masters_in_gathered(units) & own.keys()}
        accelerator.synchronize()  # a warm-up's kernels may still be writing, on any stream
        with ThreadPoolExecutor(MOST_DONORS, initializer=accelerator.thread_initializer()) as pool:
            copies = [pool.submit(self._fetch, donor, share, resume) for donor, share in shares.items()]
            copied_bytes = fill_units(reader, own) + sum(copy.result() for copy in copies)
        if last:
            accelerator.synchronize()
            copied_bytes += fill_units(reader, last)
        accelerator.synchronize()
        self.copy_s += time.monotonic() - started
        self.copied_bytes += copied_bytes

    def _choose_donors(self, replicas: tuple[int, ...], resume: m.Resume) -> Sequence[m.Donor | None]:
        """None stands for the rank's own snapshot store."""
        able = [donor for donor in resume.donors if donor.rank in replicas]
        live = [donor for donor in able if donor.is_live]
        is_unverified = self.label.replica_checksum is not None
        if (is_unverified or not live) and self._driver.snapshot_store.find_whole_slot(resume.committed):
            return [None]
        return live or able

    def _fetch(self, donor: m.Donor | None, units: list[Unit], resume: m.Resume) -> int:
        if donor and donor.is_live:
            return copy_live_units(self._driver.transfer_context, donor.address, units)
        with ExitStack() as stack:
            store = self._driver.snapshot_store
            if donor:
                site = stack.enter_context(closing(self._connect_to_agent(donor, resume)))
                store = site.snapshot_store(donor.rank)
            label = store.find_whole_slot(resume.committed)
            if label is None:
                raise OSError("a replica's copy of the weights is gone")
            if donor:
                slot = Slot(label, slots.from_arena(Arena(store.local_arena), label), staging_device())
            else:
                slot = self._own_slots.open(label)
            reader = stack.enter_context(closing(SlotReader([slot])))
            for unit in units:
                if unit.name not in reader.units:
                    raise Corrupt(f"a replica's copy of the weights lacks {unit.name}")
            return fill_units(reader, {unit.name: unit for unit in units})
