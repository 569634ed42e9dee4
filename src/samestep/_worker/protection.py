"""Which of a rank's units its replicas protect and which need a backup, and what is not protected."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import torch

from samestep._compat.parallelism import is_zero
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_bytes, name_error
from samestep._protocol.points import Policy, to_spans
from samestep._snapshots import digests, packing, tensors
from samestep._snapshots.tensor_records import Entry
from samestep._worker.driver import Driver
from samestep._worker.slot_writer import OVERLAP_SHARE, staging_device
from samestep._worker.state.bulk import Unit, comparable
from samestep._worker.state.registry import Registry
from samestep._worker.transfers.channel import ChannelBroken

T = TypeVar("T")

_LEAST_SHARE_FOR_REPLICAS = 0.1
_SECTIONS = 32
_LOG_SHARE = 0.04
_LEAST_LOG_BYTES = 8 << 20
_UNPROTECTED = "state with no replica is not protected, so the loss of a worker falls back to the last checkpoint"
_COSTLY_SHARE = 0.05
_COST_WINDOW_S = 10.0
_COST_WINDOW_STEPS = 3


class Split:
    """The units, sorted by how they are protected."""

    def __init__(self, units: dict[str, Unit], assignment: m.Assignment, uses_replicas: bool) -> None:
        self._assignment = assignment
        # Where replicas share only a few biases and norms, a backup of those too is cheap and outlives them all.
        sizes = {name: tensors.local(unit.param).nbytes for name, unit in units.items()}
        shared = sum(sizes[name] for name, unit in units.items() if self._protects(unit.param_replicas))
        uses_replicas &= shared >= _LEAST_SHARE_FOR_REPLICAS * sum(sizes.values())
        self.replica_held = [unit for unit in units.values() if uses_replicas and self._protects(unit.replicas)]
        self.backed_up = [unit for unit in units.values() if not (uses_replicas and self._protects(unit.replicas))]
        self.replica_sets = tuple(dict.fromkeys(unit.replicas for unit in self.replica_held))
        self.replica_units = msgspec.msgpack.encode(
            [
                [(unit.name, bool(unit.optimizers)) for unit in self.replica_held if unit.replicas == ranks]
                for ranks in self.replica_sets
            ]
        )

    def _protects(self, replicas: tuple[int, ...]) -> bool:
        """In a job of several nodes, replicas on one node are one copy."""
        size = self._assignment.node_size
        if size == self._assignment.world_size:
            return bool(replicas)
        return any(replica // size != self._assignment.rank // size for replica in replicas)


def is_trained(unit: Unit) -> bool:
    return (unit.param.requires_grad or unit.is_master) and bool(unit.optimizers)


def _changes(unit: Unit) -> bool:
    return is_trained(unit) or unit.is_gathered


def _updates_each_by_itself(optimizer: Any) -> bool:
    """Another package's optimizer may use a norm over all parameters, as LAMB and Prodigy do."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def sections_of(units: list[Unit]) -> list[list[Entry]]:
    """Runs of whole units. Frozen ones come first and apart, so that their chunks are the same in every step."""
    frozen = [entry for unit in units if not _changes(unit) for entry in unit.entries()]
    trained = cut_into_runs([list(unit.entries()) for unit in units if _changes(unit)], size_of)
    return ([frozen] if frozen else []) + [[entry for entries in run for entry in entries] for run in trained]


def cut_into_runs(items: list[T], size: Callable[[T], int]) -> list[list[T]]:
    """A few runs of about equal size, each but the last at least a chunk."""
    sizes = list(map(size, items))
    least_bytes = max(sum(sizes) // _SECTIONS, packing.chunk_bytes(staging_device()))
    runs: list[list[T]] = []
    filled_bytes = least_bytes
    for item, item_bytes in zip(items, sizes, strict=True):
        if filled_bytes >= least_bytes:
            runs.append([])
            filled_bytes = 0
        runs[-1].append(item)
        filled_bytes += item_bytes
    return runs


def size_of(entries: list[Entry]) -> int:
    return sum(tensors.local(entry.tensor).nbytes for entry in entries)


class Protection:
    """Tells the coordinator what is protected, what that takes, and where there is a gap."""

    def __init__(self, driver: Driver, registry: Registry) -> None:
        self._driver = driver
        self._registry = registry
        self._progress = driver.progress
        self._split: tuple[Any, bool, Split] | None = None
        self._split_policy = Policy(0)  # the policy under which that was last found to hold
        self._updated_versions: Any = None  # of the weights, as the last update left them
        self._updated_digest: int | None = None
        self._are_weights_as_updated = False
        self._gap = ""
        self._reported_gap = ""
        self._window_began_at = 0.0
        self._window_generation = -1
        self._window_steps = 0
        self._waited_s = 0.0
        self._has_reported_cost = False

    @property
    def split(self) -> Split:
        units = self._registry.units
        policy = self._progress.policy
        if self._split is None or self._split[0] is not units or policy is not self._split_policy:
            uses_replicas = Policy.REPLICAS_DIFFER not in policy
            if self._split is None or self._split[0] is not units or self._split[1] != uses_replicas:
                self._split = units, uses_replicas, Split(units, self._driver.assignment, uses_replicas)
            self._split_policy = policy
        return self._split[2]

    @property
    def backs_up_this_step(self) -> bool:
        """Periodic backups begin once the first steps are over."""
        every = self._driver.assignment.backup_every
        return every == 1 or not self.split.backed_up or (every > 1 and self._driver.machine.plan.is_logged)

    @property
    def has_gap(self) -> bool:
        return bool(self._gap)

    @contextmanager
    def noting_gaps(self, what: list[list[Entry]] | int | None, is_for_undo: bool = False) -> Iterator[None]:
        """`what` is being copied: tensors, a number of bytes, or None if the protection does not depend on it."""
        try:
            yield
        except ChannelBroken:
            raise
        except (MemoryError, OSError) as error:
            if what is not None:
                self.on_lack_of_memory(error, what if isinstance(what, int) else sum(map(size_of, what)), is_for_undo)

    def on_lack_of_memory(self, error: Exception, needed_bytes: int, is_for_undo: bool = False) -> None:
        lost = "a step that changes weights early can't be undone" if is_for_undo else _UNPROTECTED
        self._gap = f"there is too little memory for a backup of {name_bytes(needed_bytes)} ({error}); {lost}"

    def on_copy_failed(self, error: Exception) -> None:
        self._gap = f"the copy of a backup failed ({name_error(error)}); {_UNPROTECTED}"

    def begin_call(self) -> None:
        self._gap = ""  # a gap lasts until a whole call has passed without one
        updated = self._updated_versions
        self._are_weights_as_updated = updated is not None and updated == self._registry.versions()
        if self._updated_digest is not None and self._updated_digest != self._digest():
            self._progress.note_late_weight_change()
        self._updated_digest = None
        if self._driver.machine.call.is_step:
            self._measure_cost()

    def on_updated(self) -> None:
        if not self.split.backed_up:
            return
        self._updated_versions = self._registry.versions()
        # Writes through `.data` leave the version alone. Only the first steps can afford to look for those.
        if self._driver.machine.plan.is_logged:
            self._updated_digest = self._digest()

    def _digest(self) -> int:
        return digests.digest(unit.param for unit in comparable(self.split.backed_up))

    def log_bytes(self) -> int | None:
        """How large the collective log may grow in this call. One of the first steps also has a copy of all state."""
        if not self._driver.machine.plan.is_logged:
            return None
        state_bytes = size_of(self._registry.entries(self._registry.units.values()))
        return max(int(_LOG_SHARE * state_bytes), _LEAST_LOG_BYTES)

    def report(self) -> None:
        registry = self._registry
        split = self.split
        policy = self._progress.policy
        backup_bytes = size_of(registry.entries(split.backed_up))
        replica_bytes = size_of(registry.entries(split.replica_held))
        large_bytes = size_of(registry.capture().large)
        gradient_bytes = sum(tensors.local(unit.param).nbytes for unit in split.backed_up if is_trained(unit))
        trained_bytes = size_of(registry.entries(filter(_changes, split.backed_up)))
        mates = len(self._driver.control.routes.mates)
        snapshot_bytes = max(snapshot.size() for snapshot in self._driver.snapshot_store.snapshots)
        memory_bytes = large_bytes * (2 if mates else 1) + 6 * snapshot_bytes * (1 + mates)
        every = self._driver.assignment.backup_every
        if Policy.UNDO in policy:
            memory_bytes += replica_bytes + (backup_bytes if mates or every != 1 else 0)
        if every > 1 and backup_bytes:
            memory_bytes += (backup_bytes + replica_bytes) * (3 if mates else 2)
        elif every == 1 and Policy.UNDO in policy:
            memory_bytes += backup_bytes + trained_bytes
        elif every == 1:
            overlap_bytes = int(OVERLAP_SHARE * backup_bytes) if self._has_separable_update() else trained_bytes
            memory_bytes += backup_bytes + gradient_bytes + overlap_bytes
        self._reported_gap = self._gap
        settled = Policy.SETTLED in policy
        replica_sets = tuple(map(to_spans, split.replica_sets))
        report = m.ProtectionReport(
            replica_bytes,
            backup_bytes + large_bytes,
            memory_bytes,
            settled,
            self._gap,
            replica_sets,
            bool(split.backed_up),
        )
        self._driver.control.send(report)

    def report_if_changed(self) -> None:
        if bool(self._gap) != bool(self._reported_gap):
            self.report()

    def can_overwrite_backup(self) -> bool:
        """Whether a replacement could finish a step from a mix of units that have had its update and units that have
        not. That takes an update which treats each unit by itself, and no change to the weights after it.
        """
        return self._are_weights_as_updated and self._has_separable_update()

    def _has_separable_update(self) -> bool:
        if any(unit.sharded_by for unit in self.split.backed_up):
            return False  # a few flat shards, whose gradients have names of their own
        optimizers = [
            layer for part in self._registry.optimizers for layer in part.layers.values() if not is_zero(layer)
        ]
        return not self._progress.counters.changes_weights_late and all(map(_updates_each_by_itself, optimizers))

    # The cost.

    def on_waited(self, seconds: float) -> None:
        if self.split.backed_up:
            self._waited_s += seconds

    def _measure_cost(self) -> None:
        """Reports once if the waits for backups have slowed the job much."""
        if self._driver.machine.plan.is_logged or self._window_generation != self._driver.pool.generation:
            self._window_generation = self._driver.pool.generation
            self._window_steps = 0
            return
        now = time.monotonic()
        elapsed_s = now - self._window_began_at
        least_steps = _COST_WINDOW_STEPS * self._driver.assignment.backup_every
        if self._window_steps >= max(least_steps, 1) and elapsed_s >= _COST_WINDOW_S:
            if self._waited_s > _COSTLY_SHARE * (elapsed_s - self._waited_s) and not self._has_reported_cost:
                self._has_reported_cost = True
                self._driver.control.send(
                    m.BackupCost(self._waited_s / self._window_steps, elapsed_s / self._window_steps)
                )
            self._window_steps = 0
        if not self._window_steps:
            self._window_began_at = now
            self._waited_s = 0.0
        self._window_steps += 1
