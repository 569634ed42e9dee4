"""Backs up the gradients of units with no replica, which a replacement needs to repeat a committed update."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from msgspec import structs

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors
from samestep._snapshots.store import SlotLabel
from samestep._snapshots.tensor_records import Entry
from samestep._worker.backup_thread import BackupThread
from samestep._worker.driver import Driver
from samestep._worker.protection import Protection, Split, cut_into_runs, is_trained
from samestep._worker.slot_writer import SlotWriter, stream_position
from samestep._worker.state.bulk import Unit
from samestep._worker.state.registry import Registry

_MOST_SKIPPED_STEPS = 32


class GradientBackups:
    """The commit waits for them, so each run of units is sent as soon as the backward pass has finished with it.

    That is a guess: clipping, say, may change the gradients afterwards. The commit takes every checksum again, and
    sends only the chunks that differ. Where the guess keeps failing, it is made less and less often.
    """

    def __init__(
        self, driver: Driver, registry: Registry, protection: Protection, slots: SlotWriter, thread: BackupThread
    ) -> None:
        self._driver = driver
        self._registry = registry
        self._protection = protection
        self._slots = slots
        self._thread = thread
        self._split: Split | None = None
        self._runs: list[list[Unit]] = []
        self._hooks: list[Any] = []
        # By run: how often its gradients were added to. With micro-batches, only the last time is worth sending.
        self._counts: Counter[int] = Counter()
        self._counts_of_last_step: Counter[int] = Counter()
        self._blank: SlotLabel | None = None  # while early copies are wanted
        self._sent: dict[int, SlotLabel] = {}  # by run
        self._skipped_steps = 0
        self._steps_to_skip = 0

    def begin_step(self, blank: SlotLabel) -> None:
        self._follow_split()
        self._counts = Counter()
        self._blank = None if self._steps_to_skip else blank
        self._steps_to_skip = max(self._steps_to_skip - 1, 0)

    def stop(self) -> None:
        """Early copies that have not begun are left out."""
        self._blank = None

    def _follow_split(self) -> None:
        split = self._protection.split
        if split is self._split:
            return
        self._split = split
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self._runs = cut_into_runs(split.backed_up, lambda unit: tensors.local(unit.param).nbytes)
        # On one node's CPUs, the early copy would take as much from the step as it saves the commit.
        if len(self._runs) > 1 and (self._driver.replicator.holder is not None or accelerator.is_in_use()):
            self._hooks = [
                unit.param.register_post_accumulate_grad_hook(partial(self._on_accumulated, number))
                for number, run in enumerate(self._runs)
                for unit in run
                if is_trained(unit) and unit.param.is_leaf and not unit.is_master
            ]

    def _on_accumulated(self, number: int, _: torch.Tensor) -> None:
        self._counts[number] += 1
        blank = self._blank
        if blank is None or self._counts[number] != self._counts_of_last_step[number]:
            return
        entries = self._registry.gradients(self._runs[number])
        after = stream_position()

        def send() -> None:
            if self._blank is blank and not any(entry.tensor.is_sparse for entry in entries):
                with self._protection.noting_gaps(None):
                    self._send(number, blank, entries, after)

        self._thread.submit(send)

    def _send(self, number: int, blank: SlotLabel, entries: list[Entry], after: Any) -> SlotLabel:
        self._sent[number] = self._slots.write_backup(blank, [entries], after)
        self._slots.keep_unsealed(list(self._sent.values()))
        return self._sent[number]

    def write(self, blank: SlotLabel, after: Any) -> SlotLabel:
        """At the commit."""
        self._follow_split()
        label = blank
        hits = []
        for number, run in enumerate(self._runs):
            early = self._sent.get(number)
            final = self._send(number, blank, self._registry.gradients(run), after)
            if early:
                hits.append(early.chunks == final.chunks)
            offset = label.nbytes
            records = [structs.replace(record, offset=offset + record.offset) for record in final.records]
            label = structs.replace(final, records=label.records + records, chunks=label.chunks + final.chunks)
        if hits:
            has_failed = 2 * sum(hits) < len(hits)
            self._skipped_steps = min(2 * self._skipped_steps + 1, _MOST_SKIPPED_STEPS) if has_failed else 0
            self._steps_to_skip = self._skipped_steps
        self._counts_of_last_step = self._counts.copy()
        return label

    def forget(self) -> None:
        """Once the commit's slot is sealed, or its step is over."""
        self._sent = {}
        self._slots.keep_unsealed([])
