"""Names the state that changes and can't be carried, before a failure loses it."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samestep._snapshots.device_reads import DeviceReads
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.baseline import Path, SetupObject, name_of
from samestep._worker.state.unattached.changes import Changes
from samestep._worker.state.unattached.encoding import FROM_A_THREAD, NOT_ATTACHED, Left
from samestep._worker.state.unattached.kinds import Kind
from samestep._worker.state.unattached.watches import sample_later

SHARE = 0.0005  # of the time, once the first calls are past
_FIRST_CALLS = 4
_LONGEST_INTERVAL = 512  # calls
_ALWAYS_UNTIL = 64
_BLOCK_ELEMENTS = 64
_MOST_NAMED = 8


class Audit:
    """It looks in each of the first calls, then at growing intervals, and after each recovery."""

    def __init__(self, changes: Changes, report: Callable[[str], None]) -> None:
        self._changes = changes
        self._report = report
        self._named: set[str] = set()
        self._checksums: dict[Path, Any] = {}
        self._left: list[Left] = []  # at the last capture
        self._left_at_step: dict[Path, tuple[str, object]] = {}  # with the loop that the step was in
        self._calls = 0  # in this process
        self._generation = 0
        self._affordable_at = 0.0
        changes.on_left = self._note_left

    @staticmethod
    def is_due(call: int) -> bool:
        return call.bit_count() <= 1 or call % _LONGEST_INTERVAL == 0

    def run_if_due(self, call: int, generation: int) -> None:
        """At a call's entry, before its state is captured."""
        self._calls += 1
        is_affordable = call <= _ALWAYS_UNTIL or time.monotonic() >= self._affordable_at
        if self._calls <= _FIRST_CALLS or generation != self._generation or (self.is_due(call) and is_affordable):
            self._generation = generation
            self.run()

    def run(self) -> None:
        began_at = time.monotonic()
        changes = self._changes
        changes.look_around()
        reads = DeviceReads()
        groups = self._unattached()
        checksums = {path: sample_later(_tensors_of(group), reads, _BLOCK_ELEMENTS) for path, group in groups.items()}
        changes.baseline.look_closely(reads)
        when = "changes each step" if self._calls <= _FIRST_CALLS else "changes during training"
        is_in_state = changes.coverage.finder()
        for path, checksum in checksums.items():
            if self._has_changed(path, (checksum(), _settings_of(groups[path]))):
                held = [data for data in map(kinds.as_tensor, _tensors_of(groups[path])) if data is not None]
                if not (held and all(map(is_in_state, held))):
                    self._name(path, f"{when} and is not attached; pass it to samestep.attach()")
        self._check_modules()
        if not changes.baseline.is_complete:
            self._name(("()", "the script"), "has too many objects to follow them all; keep its data in tensors")
        self._affordable_at = began_at + (time.monotonic() - began_at) / SHARE

    def _has_changed(self, path: Path, checksum: Any) -> bool:
        before = self._checksums.get(path, checksum)
        self._checksums[path] = checksum
        return bool(before != checksum)

    def _name(self, path: Path, text: str) -> None:
        name = name_of(path)
        if name not in self._named and len(self._named) < _MOST_NAMED:
            self._named.add(name)
            self._report(f"`{name}` {text}")

    # Modules, optimizers and parameters from the set-up.

    def _unattached(self) -> dict[Path, list[SetupObject]]:
        """By the outermost module that they are part of."""
        baseline = self._changes.baseline
        coverage = self._changes.coverage
        groups = defaultdict(list)
        for known in baseline.trained:
            value = known.value
            if value in coverage or (kinds.kind_of(value) is Kind.OPTIMIZER and value.state in coverage):
                continue
            path = known.path
            while isinstance(owner := baseline.find(path[:-1]) if len(path) > 2 else None, nn.Module):
                if owner in coverage:
                    break
                path = path[:-1]
            groups[path].append(known)
        return groups

    def _check_modules(self) -> None:
        """A hook or a layer is code, which a replacement has only if it runs the lines that made it."""
        baseline = self._changes.baseline
        for known in baseline.trained:
            module = known.value
            if kinds.kind_of(module) is not Kind.MODULE:
                continue
            for name, child in module.named_children():
                if known.children.get(name) is not child:
                    self._name((*known.path, name), "was set during training; build the whole model during set-up")
            for hook in kinds.hooks_of(module):
                if hook not in baseline and kinds.is_script_module(getattr(hook, "__module__", None)):
                    self._name(
                        known.path, "got a hook during training; add it during set-up, and switch it with a flag"
                    )

    # Values that a capture had to leave out.

    def _note_left(self, left: list[Left]) -> None:
        self._left = left
        for each in left:
            if each.is_contents or each.why == FROM_A_THREAD:
                self._name_left(each)

    def _name_left(self, left: Left) -> None:
        why, cure = left.why
        self._name(left.path, f"changes during training and {why}; {cure}")

    def note_step(self) -> None:
        """After the capture at a step's entry.

        A replacement repeats the head of each loop, and so makes again what was made there. But it would make a copy
        of a model from the wrong weights.
        """
        loop = self._changes.scopes.innermost_loop
        for left in self._left:
            before, loop_before = self._left_at_step.get(left.path, (left.description, loop))
            if before != left.description and (loop_before is loop or left.why == NOT_ATTACHED):
                self._name_left(left)
            self._left_at_step[left.path] = left.description, loop


def _tensors_of(group: list[SetupObject]) -> list[Any]:
    found: list[Any] = []
    for value in (known.value for known in group):
        if isinstance(value, nn.Module):
            found += value.buffers(recurse=False)
        elif isinstance(value, torch.optim.Optimizer):
            states = [state for state in list(value.state.values()) if isinstance(state, dict)]
            found += [item for state in states for item in state.values() if isinstance(item, torch.Tensor)]
        else:
            found.append(value)
    return found


def _settings_of(group: list[SetupObject]) -> list[str]:
    optimizers = [known for known in group if isinstance(known.value, torch.optim.Optimizer)]
    return [
        repr(each.get("lr"))
        for known in optimizers
        if not known.is_within_attached
        for each in known.value.param_groups
    ]
