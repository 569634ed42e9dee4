"""Finds silent corruption by comparing what replicas share, and repairs it on the coordinator's order."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import torch
import xxhash

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.points import CHECKSUM_SLICES, Phase, Spans, ranks_in, to_spans
from samestep._snapshots import digests, tensors
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.slots import Corrupt
from samestep._worker.driver import Driver
from samestep._worker.state.bulk import Unit, comparable
from samestep._worker.state.registry import Registry
from samestep._worker.transfers.client import copy_live_units

FULL_CHECKSUM_SHARE = 0.001  # of the time
_SAMPLED_ELEMENTS = 1024
_SAMPLED_GRADIENTS = 3
_HASH_MASK = (1 << 32) - 1  # so that a sum over any number of ranks fits

Ranks = tuple[int, ...]


def _sample_signs(units: list[Unit]) -> list[torch.Tensor]:
    gradients = (unit.param.grad for unit in reversed(units))
    dense = (tensors.local(gradient) for gradient in gradients if gradient is not None and not gradient.is_sparse)
    flat = (gradient.view(-1) for gradient in dense if gradient.is_contiguous() and gradient.is_floating_point())
    return [values[:: len(values) // _SAMPLED_ELEMENTS + 1] > 0 for values in islice(flat, _SAMPLED_GRADIENTS)]


def _read_start(data: torch.Tensor, reads: DeviceReads) -> Later[bytes]:
    if not data.is_contiguous():
        return reads.add([data[:1]])
    if not data.is_cpu:
        return reads.add([data.view(-1)[:_SAMPLED_ELEMENTS]])
    start = tensors.host_bytes(data, _SAMPLED_ELEMENTS * data.itemsize)
    return lambda: start


class ReplicaCheck:
    """Each rank adds to its vote the checksum of what it shares with its replicas, and the first of them subtracts it
    once for each of the others. So the sum is zero when all agree, and comparing costs no further message.
    """

    def __init__(self, driver: Driver, registry: Registry) -> None:
        self._driver = driver
        self._registry = registry
        self._progress = driver.progress
        self._units: dict[str, Unit] | None = None
        self._sets: dict[Ranks, list[Unit]] = {}
        self._affordable_at = 0.0
        self._was_repaired = False
        self._gradient_signs: tuple[int, dict[Ranks, list[torch.Tensor]]] | None = None

    def _shared(self) -> dict[Ranks, list[Unit]]:
        """By set of replicas. Under ZeRO they share a parameter, but not its optimizer state."""
        if self._units is not self._registry.units:
            self._units = self._registry.units
            self._sets = defaultdict(list)
            for unit in comparable(self._units.values()):
                if unit.param_replicas:
                    self._sets[unit.param_replicas].append(Unit(unit.name, unit.param) if unit.is_zero else unit)
        return self._sets

    def _weigh(self, ranks: Ranks, checksum: int) -> int:
        weight = 1 - len(ranks) if self._driver.assignment.rank == ranks[0] else 1
        return (checksum & _HASH_MASK) * weight

    def sample_checksum(self, call: int, reads: DeviceReads) -> Later[int]:
        """Cheap enough for every step: the start of one parameter, another each time."""
        samples = {}
        for ranks, units in self._shared().items():
            data = tensors.local(units[call % len(units)].param)
            samples[ranks] = _read_start(data, reads)
        return lambda: sum(self._weigh(ranks, xxhash.xxh3_64_intdigest(read())) for ranks, read in samples.items())

    def before_update(self) -> None:
        """After a recovery, keeps the signs of a few gradients. They stay on the device unless there is a halt.

        Replicas that differ although their gradients agree have lost state, and are not trained apart on purpose.
        """
        if self._driver.machine.recovered_at_call is not None and self._progress.trusts_replicas:
            signs = {ranks: _sample_signs(units) for ranks, units in self._shared().items()}
            self._gradient_signs = self._progress.at.call, signs

    def _digest_signs(self) -> tuple[int, tuple[tuple[Spans, int], ...]] | None:
        if self._gradient_signs is None:
            return None
        call, by_set = self._gradient_signs
        return call, tuple((to_spans(ranks), tensors.digest(signs)) for ranks, signs in by_set.items() if signs)

    def full_checksum(self, reads: DeviceReads) -> Later[int]:
        began_at = time.monotonic()
        streams = [accelerator.current_stream()] if accelerator.is_in_use() else []
        begun = [accelerator.stamp(stream) for stream in streams]
        parts = []
        for ranks, units in self._shared().items():
            entries = self._registry.entries(units)
            names = xxhash.xxh3_64_intdigest(" ".join(entry.name for entry in entries).encode())
            parts.append((ranks, names, digests.digest_later((entry.tensor for entry in entries), reads)))
        ended = [accelerator.stamp(stream) for stream in streams]
        host_s = time.monotonic() - began_at
        for stream in streams:
            reads.include(stream)

        def finish() -> int:
            reads.wait()
            # The wait is also for the rest of the step, so only the GPU knows what the checksum cost.
            device_s = sum(first.elapsed_time(last) for first, last in zip(begun, ended, strict=True)) / 1000
            self._affordable_at = began_at + max(host_s, device_s) / FULL_CHECKSUM_SHARE
            return sum(self._weigh(ranks, names ^ contents()) for ranks, names, contents in parts)

        return finish

    def can_afford_full_checksum(self) -> bool:
        return time.monotonic() >= self._affordable_at

    def sliced_checksums(self, has_tried: bool) -> m.Checksums | None:
        """For the coordinator. Only at a call's entry: anywhere else the script may be half way through a change."""
        machine = self._driver.machine
        progress = self._progress
        is_at_entry = machine.call.name and progress.at.phase == Phase.ENTRY and not machine.is_undecided
        if not is_at_entry or progress.are_weights_in_flux or not progress.trusts_replicas:
            return None
        sets = tuple((to_spans(ranks), self._slices(units)) for ranks, units in self._shared().items())
        checked_at = machine.steps_at_last_full_checksum
        unchecked_steps = None if checked_at is None else progress.committed_steps - checked_at
        return m.Checksums(sets, unchecked_steps, machine.is_new_to_job, has_tried, self._digest_signs())

    def _slices(self, units: list[Unit]) -> tuple[int, ...]:
        entries = self._registry.entries(units)
        return digests.sliced_digests((entry.tensor for entry in entries), CHECKSUM_SLICES, self._progress.tick)

    def repair(self, order: m.Repair) -> None:
        """The checksums that follow show whether it worked."""
        self._was_repaired = True
        with suppress(OSError, Corrupt):
            for replicas, donor in order.donors:
                units = self._shared().get(tuple(sorted(ranks_in(replicas))), [])
                copy_live_units(self._driver.transfer_context, donor.address, units)

    def take_repaired(self) -> bool:
        """Whether it has been repaired since this was last asked. If so, the snapshot of this call's entry is wrong."""
        was_repaired = self._was_repaired
        self._was_repaired = False
        return was_repaired
