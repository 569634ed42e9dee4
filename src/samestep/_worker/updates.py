"""Watches one step's optimizer updates, to learn whether committing before the first of them is enough.

It is enough if the weights stand still until then, and the updates need nothing more from other ranks. If not, the
job changes over to committing at the step's end, with a copy to undo from.
"""

from typing import Any

import torch

from samestep._compat.internals import version
from samestep._compat.parallelism import is_local_sgd
from samestep._snapshots import digests
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.state.bulk import comparable
from samestep._worker.state.optimizers import OptimizerPart, StepHook
from samestep._worker.state.registry import Registry


class StepHooks:
    """Calls `before` and `after` around each `step()` of an attached optimizer, or of one that it wraps.

    They get the attached optimizer in either case.
    """

    def __init__(self, registry: Registry, before: StepHook, after: StepHook) -> None:
        def for_attached(hook: StepHook, optimizer: Any) -> Any:
            return torch.compiler.disable(lambda _, args, kwargs: hook(optimizer, args, kwargs))

        self._hooked = [
            hooked
            for part in registry.optimizers
            for hooked in part.hook(for_attached(before, part.optimizer), for_attached(after, part.optimizer))
        ]

    def run_last(self) -> None:
        """The script's hooks may communicate."""
        for hooked in self._hooked:
            hooked.run_last()

    def remove(self) -> None:
        for hooked in self._hooked:
            hooked.remove()


def _gradient_versions(optimizer: Any) -> list[Any]:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return [None if grad is None else (id(grad), version(grad)) for grad in grads]


class Updates:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, look_closely: bool) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._versions = registry.versions()
        # Writes through `.data` leave the version alone. Only the first steps can afford to look for those.
        self._digest = self._weights_digest() if look_closely else None
        self._gradients: dict[int, list[Any]] = {}  # of the other optimizers, as the first update began
        self._issued_count = 0
        self._depth = 0  # an optimizer's step() may call its base class's
        self.begun: list[Any] = []
        self.changed_early = False  # the weights changed before the first update
        self.needs_peers = False  # after the first update began, so a replacement could not finish the step alone

    @property
    def is_in_step(self) -> bool:
        return self._depth > 0

    def enter_step(self) -> bool:
        """Returns whether this is the outermost `step()`."""
        self._depth += 1
        return self._depth == 1

    def leave_step(self) -> bool:
        self._depth -= 1
        return self._depth == 0

    def restart(self) -> None:
        self._versions = self._registry.versions()

    def _weights_digest(self) -> int:
        return digests.digest(unit.param for unit in comparable(self._registry.units.values()))

    def weights_changed(self) -> bool:
        if self._registry.versions() != self._versions:
            return True
        return self._digest is not None and self._digest != self._weights_digest()

    def begin(self, optimizer: Any, has_closure: bool) -> None:
        if self.begun:
            has_communicated = self._dispatcher.issued_count != self._issued_count
            has_new_gradients = self._gradients.get(id(optimizer)) != _gradient_versions(optimizer)
            self.needs_peers |= has_communicated or has_new_gradients
        else:
            self._begin_first(optimizer)
        # Local SGD averages only in some steps, and the first of those would be too late to find that out.
        self.needs_peers |= has_closure or is_local_sgd(optimizer) or self._registry.wrappers.has_local_sgd
        outcome = self.part_of(optimizer).outcome
        if outcome:
            outcome.begin()
        self.begun.append(optimizer)
        self._issued_count = self._dispatcher.issued_count

    def _begin_first(self, optimizer: Any) -> None:
        registry = self._registry
        self.changed_early = self.weights_changed()
        others = [part.optimizer for part in registry.optimizers if part.optimizer is not optimizer]
        self._gradients = {id(other): _gradient_versions(other) for other in others}
        if self._digest is not None:  # a snapshot can't hold sparse gradients
            self.needs_peers |= any(entry.tensor.is_sparse for entry in registry.gradients(registry.units.values()))

    def end(self, optimizer: Any) -> None:
        # ZeRO's broadcasts only spread finished weights, and can be repeated.
        part = self.part_of(optimizer)
        self.needs_peers |= self._dispatcher.issued_count != self._issued_count and not part.gathers_weights
        self._issued_count = self._dispatcher.issued_count
        outcome = part.outcome
        if outcome:
            outcome.end()
            self.needs_peers |= outcome.is_too_large

    def part_of(self, optimizer: Any) -> OptimizerPart:
        return next(part for part in self._registry.optimizers if part.optimizer is optimizer)

    def note_need_of_peers(self) -> None:
        self.needs_peers = True

    def needs_undo(self) -> bool:
        if not self.begun:
            return not self._registry.optimizers or self.weights_changed()
        return self.changed_early or self.needs_peers
