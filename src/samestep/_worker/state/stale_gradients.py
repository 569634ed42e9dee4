"""Finds, in the first steps, a script that adds to gradients which an earlier update has already used.

Nearly all scripts zero those, some only at the start of the next step. So they are not carried.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from samestep._compat.internals import is_view, version
from samestep._worker.state.optimizers import OptimizerPart


class _Probe:
    """Watches one parameter that begins the step with a gradient."""

    def __init__(self, param: torch.Tensor) -> None:
        self._param = param
        self._gradient = param.grad
        self._version = version(param)
        self._were_left: list[bool] = []  # for each backward pass: whether there was something to add to

    def on_backward(self, _: torch.Tensor) -> None:
        gradient = self._param.grad
        self._were_left.append(gradient is self._gradient and gradient is not None and bool(gradient.any()))

    @property
    def was_used_again(self) -> bool:
        is_updated = version(self._param) != self._version
        return bool(self._were_left) and all(self._were_left) and is_updated and self._param.grad is self._gradient


@contextmanager
def naming_reuse(optimizers: Iterable[OptimizerPart], report: Callable[[str], None]) -> Iterator[None]:
    """Around a step that follows an update."""
    probes = {}
    with ExitStack() as stack:
        for part in optimizers:
            params = (param for group in part.optimizer.param_groups for param in group["params"])
            with_gradient = [param for param in params if param.grad is not None and not param.grad.is_sparse]
            # No backward pass reaches a shard that is a view of a parameter, and a hook on one can crash torch.
            if with_gradient and with_gradient[-1].requires_grad and not is_view(with_gradient[-1]):
                probes[part.key] = _Probe(with_gradient[-1])
                stack.enter_context(with_gradient[-1].register_hook(probes[part.key].on_backward))
        yield
    for key, probe in probes.items():
        if probe.was_used_again:
            report(
                f"the gradients of `{key}` are not zeroed between its updates, and a recovery would lose their sum; "
                "call zero_grad(), or keep the sum in an attached tensor"
            )
