"""The state that the script has attached, and all that keeps it recoverable."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from msgspec import structs

from samestep import _accelerator as accelerator
from samestep._compat import c10d, parallelism
from samestep._protocol import messages as m
from samestep._protocol.cluster import Address
from samestep._snapshots import replay_log
from samestep._snapshots.device_reads import DeviceReads
from samestep._snapshots.replay_log import RankState, ReplayLog
from samestep._snapshots.tensor_records import allocate, blank_record
from samestep._transport.addresses import EVERYWHERE, is_loopback
from samestep._worker.collectives.fetches import FetchCollectives
from samestep._worker.collectives.ops import Op
from samestep._worker.driver import Driver
from samestep._worker.marked import MarkedFunctions
from samestep._worker.recorded_results import GAP_BYTES
from samestep._worker.replica_check import ReplicaCheck
from samestep._worker.snapshot_writer import SnapshotWriter
from samestep._worker.state import fetch_log, iterators, loaders
from samestep._worker.state.bulk import Unit
from samestep._worker.state.registry import Registry, SmallState
from samestep._worker.state.unattached.audit import Audit
from samestep._worker.state.unattached.changes import Changes
from samestep._worker.transfers.server import TransferServer
from samestep._worker.workload import Workload


class Attached:
    """What marked calls, loops and a replacement's catch-up all work on. It also serves the driver in a recovery."""

    def __init__(self, driver: Driver, registry: Registry) -> None:
        self.driver = driver
        self.registry = registry
        self.progress = driver.progress
        registry.scan_sharded()
        self.claim_gpu()
        self.functions = MarkedFunctions()
        self.object_ids = {id(obj) for obj in registry.attached.values()}
        self.replay_log = ReplayLog()
        self.writer = SnapshotWriter(driver, registry, self.replay_log)
        self.replica_check = ReplicaCheck(driver, registry)
        self.workload = Workload(driver, registry)
        self.audit: Audit | None = None
        self._earlier_units: dict[str, Unit] = {}
        fetch_log.watch_collectives(FetchCollectives(driver.dispatcher))
        iterators.connect(driver.control.report_inexact, self._apart, self.progress.tick)
        host = driver.control.routes.host
        self._server = TransferServer(
            host if is_loopback(host) else EVERYWHERE,
            driver.transfer_context,
            driver.pool,
            driver.snapshot_store,
            lambda: self._earlier_units | registry.units,
        )
        driver.attach(self)

    def replace(self, state: dict[str, Any]) -> None:
        """Until a call has committed with the new state, a replacement may still ask for the units of the old."""
        self.writer.thread.finish()
        self._earlier_units = self.registry.units
        parallelism.forget_other_ddps(state.values())
        self.registry.replace(state)
        self.registry.scan_sharded()
        self.claim_gpu()
        self.functions = MarkedFunctions()
        self.object_ids = {id(obj) for obj in state.values()}

    def watch_unattached(self) -> Changes:
        """At the end of set-up. From here on, whatever else changes is carried too, or is named."""
        control = self.driver.control
        loaders.leave_to_owners(self.registry.attached.values())
        self.registry.unattached = Changes(self.registry, self.functions.bodies(), control.report_inexact)
        self.audit = Audit(self.registry.unattached, control.report_uncarried)
        return self.registry.unattached

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """While an iterator passes over items. What that does to the script's variables has been done before."""
        unattached = self.registry.unattached
        with self.driver.dispatcher.offline(Op.fill_placeholders), unattached.kept() if unattached else nullcontext():
            yield

    def drop_earlier_units(self) -> None:
        self._earlier_units = {}

    def claim_gpu(self) -> None:
        params = [unit.param for unit in self.registry.units.values()]
        gpus = accelerator.claim_for([*params, *self.registry.buffers().values()])
        if len(gpus) > 1:
            self.driver.control.warn(
                f"this rank's state is on {len(gpus)} GPUs, and samestep follows only {accelerator.device()}, "
                "so a recovery may change the bits; use one GPU for each rank"
            )

    def capture(
        self, reads: DeviceReads | None = None, checksums_large: bool = False, **changed_counters: Any
    ) -> tuple[RankState, SmallState]:
        """The counters and the small state as they are now. What was added to `reads` before shares their wait."""
        small = self.registry.capture(reads, checksums_large)
        changed_counters |= {"groups": c10d.group_count(), "comms": self.driver.capture_comms()}
        counters = structs.replace(self.progress.counters, **changed_counters)
        return RankState(counters, small.blob), small

    def adopt_counters(self, moment: RankState) -> None:
        self.progress.adopt(moment.counters)
        c10d.catch_up_group_count(moment.counters.groups)
        self.driver.adopt_comms(moment.counters.comms)

    def restore(self, moment: RankState) -> None:
        self.registry.restore(moment.own)
        self.adopt_counters(moment)

    def log_results(self, next_budget_bytes: int | None = GAP_BYTES) -> None:
        """Moves the results of the collectives since the last event onto the replay log."""
        self.driver.dispatcher.wait_for_all()
        self.replay_log.extend(self.driver.recorder.restart(next_budget_bytes))
        self.progress.tick()

    def extend_setup_log(self, entries: list[Any]) -> None:
        try:
            self.driver.snapshot_store.extend_setup_log([replay_log.encode(entry) for entry in entries])
        except OSError as error:
            self.driver.control.warn(f"no memory is left to record the set-up ({error}); it may not repeat")

    def refer_to(self, obj: object) -> object | None:
        """For `serialize`: an attached object in a call's arguments or result is stored as its keyword."""
        if not isinstance(obj, torch.Tensor) and id(obj) in self.object_ids:
            return next(key for key, attached in self.registry.attached.items() if attached is obj)
        if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
            raise TypeError("a copy of it would be of no use")
        return None

    def resolve(self, reference: Any) -> Any:
        """For `deserialize`: the attached object, or zeros for a tensor that was left out."""
        if isinstance(reference, str):
            return self.registry.attached[reference]
        return allocate(blank_record(*reference))

    # For the driver, in a recovery.

    @property
    def donor_port(self) -> int:
        return self._server.port

    def listeners(self) -> set[Address]:
        return self._server.listeners()

    def end_transfers(self) -> None:
        self.writer.thread.finish()
        self._server.end_transfers()

    def finish_backup(self) -> None:
        self.writer.thread.finish()

    def checksums(self) -> m.Checksums | None:
        return self.replica_check.sliced_checksums(has_tried=self.workload.begun_call == self.progress.at.call)

    def repair(self, order: m.Repair) -> None:
        self.replica_check.repair(order)

    def spill(self, order: m.Spill) -> None:
        self.writer.spill(order.with_replicas)

    def drop_spill(self) -> None:
        self.writer.drop_spill()
