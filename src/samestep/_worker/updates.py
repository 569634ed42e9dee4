"""Watches one step's optimizer updates, to learn whether committing before the first of them is enough.

It is enough if the weights stand still until then, and the updates need nothing more from other ranks. If not, the
job changes over to committing at the step's end, with a copy to undo from.
"""

from typing import Any

from samestep._compat.parallelism import is_zero
from samestep._snapshots import tensors
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.state.registry import Registry


def _gradient_marks(optimizer: Any) -> list[Any]:
    grads = (param.grad for group in optimizer.param_groups for param in group["params"])
    return [None if grad is None else (id(grad), grad._version) for grad in grads]


class Updates:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, look_closely: bool) -> None:
        self._registry, self._dispatcher = registry, dispatcher
        self._versions = registry.versions()
        # Writes through `.data` leave the version alone. Only the first steps can afford to look for those.
        self._digest = self._weights_digest() if look_closely else None
        self._gradients: dict[int, list[Any]] = {}
        self._issued = 0
        self.depth = 0  # an optimizer's step() may call its base class's
        self.begun: list[Any] = []
        self.changed_early = False
        self.is_tangled = False

    def restart(self) -> None:
        self._versions = self._registry.versions()

    def _weights_digest(self) -> int:
        return tensors.digest(unit.param for unit in self._registry.units.values())

    def weights_changed(self) -> bool:
        if self._registry.versions() != self._versions:
            return True
        return self._digest is not None and self._digest != self._weights_digest()

    def begin(self, optimizer: Any, has_closure: bool) -> None:
        registry = self._registry
        if not self.begun:
            self.changed_early = self.weights_changed()
            others = [part.optimizer for part in registry.optimizers if part.optimizer is not optimizer]
            self._gradients = {id(other): _gradient_marks(other) for other in others}
            if self._digest is not None:
                self.is_tangled |= any(entry.tensor.is_sparse for entry in registry.gradients(registry.units.values()))
        elif self._dispatcher.issued != self._issued or self._gradients.get(id(optimizer)) != _gradient_marks(
            optimizer
        ):
            self.is_tangled = True
        self.is_tangled |= has_closure
        self.begun.append(optimizer)
        self._issued = self._dispatcher.issued

    def end(self, optimizer: Any) -> None:
        # ZeRO's broadcasts only spread finished weights, and can be repeated.
        self.is_tangled |= self._dispatcher.issued != self._issued and not is_zero(optimizer)
        self._issued = self._dispatcher.issued

    def needs_undo(self) -> bool:
        if not self.begun:
            return not self._registry.optimizers or self.weights_changed()
        return self.changed_early or self.is_tangled
