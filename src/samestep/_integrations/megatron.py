"""What `attach` makes of Megatron-Core's model chunks, optimizers and schedulers.

Megatron's update begins in `step_with_ready_grads`, after the collectives that clip the gradients, and the step
commits there. The torch optimizer inside updates the *main* weights. Those are the model's own in fp32, and otherwise
copies in fp32, and under the distributed optimizer they are this rank's shards. The model's weights are then rewritten
from them, and gathered from the other ranks.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from samestep._integrations import host, megatron_limits
from samestep._integrations.megatron_objects import (
    chunks_in,
    is_distributed,
    is_megatrons,
    is_optimizer,
    is_scheduler,
    links_of,
)
from samestep._integrations.megatron_state import MegatronPart, SchedulerPart
from samestep._integrations.patching import replaced

_STATE = "(megatron)"  # beside the keywords of `attach`; checkpoints store it


def make_parts(objects: dict[str, Any]) -> host.Adapted:
    models = {key: obj for key, obj in objects.items() if _is_model(obj)}
    optimizers = {key: obj for key, obj in objects.items() if is_optimizer(obj)}
    if not (models or optimizers):
        return {}
    megatron_limits.check(models, optimizers, objects)
    adapted: host.Adapted = {key: {key: host.ModulePart(model, key)} for key, model in models.items()}
    adapted |= {key: dict(_optimizer_parts(key, optimizer)) for key, optimizer in optimizers.items()}
    adapted |= {key: {key: SchedulerPart(obj)} for key, obj in objects.items() if is_scheduler(obj)}
    chunks = [chunk for model in models.values() for chunk in chunks_in(model)]
    adapted[next(iter(models))][_STATE] = MegatronPart(models, chunks, optimizers)
    return adapted


def _is_model(obj: object) -> bool:
    return isinstance(obj, nn.Module) and any(map(is_megatrons, obj.modules()))


def _optimizer_parts(key: str, optimizer: Any) -> Iterable[tuple[str, "LinkPart"]]:
    links = links_of(optimizer)
    for index, link in enumerate(links):
        if link.optimizer is not None:
            yield f"{key}.{index}", LinkPart(link, f"{key}.{index}", links)


class LinkPart(host.OptimizerPart):
    """One optimizer of a chain. A model with experts has two: one for them, and one for the other weights."""

    def __init__(self, link: Any, key: str, chain: list[Any]) -> None:
        super().__init__(link.optimizer, key)
        self.gathers_weights = is_distributed(link)
        self._link = link
        self._chain = chain

    def hook(self, before: host.StepHook, after: host.StepHook) -> list[host.Hooked]:
        native = self._link.step_with_ready_grads

        def update() -> Any:
            before(self.optimizer, (self.optimizer,), {})
            result = native()
            after(self.optimizer, (self.optimizer,), {})
            return result

        patches = _Patches()
        patches.enter_context(replaced(self._link, step_with_ready_grads=update))
        if self.gathers_weights and self._link is self._chain[-1]:
            for earlier in self._chain[:-1]:
                patches.enter_context(replaced(earlier, step_with_ready_grads=_without_gather(earlier)))
        return [patches, *super().hook(before, after)]


class _Patches(ExitStack[Any]):
    def run_last(self) -> None:
        pass

    def remove(self) -> None:
        self.close()


def _without_gather(link: Any) -> Any:
    """Each link gathers all of the model's weights, so only the last one's gather counts.

    A rank that waited in an earlier one would have half an update, and no replacement could copy from it.
    """
    native = link.step_with_ready_grads

    def update() -> Any:
        with replaced(link, model_chunks=[]):
            return native()

    return update
