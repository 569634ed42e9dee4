"""How a framework that shards the optimizer's state in its own way tells samestep what that state is.

Its *adapter* is a module with a function `make_parts`. That gets every attached object by its key, and returns the
parts for those that it knows: `{the object's key: {a part's key: the part}}`. It may raise AttachError. Beside the
usual parts it has `FrameworkPart` and `optimizers.ShardedOptimizerPart` to subclass.
"""

import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import torch

from samestep._compat.parallelism import Wrappers

# By the framework's package. They are loaded from here because `attach` needs them under plain torchrun too.
_ADAPTERS = {
    "deepspeed": "samestep._integrations.deepspeed_adapter",
    "megatron.core": "samestep._integrations.megatron",
}

Adapted = dict[str, dict[str, Any]]


def adapt(attached: dict[str, Any]) -> Adapted:
    adapters = [import_module(adapter) for package, adapter in _ADAPTERS.items() if sys.modules.get(package)]
    objects = dict(_flatten("", attached)) if adapters else {}
    return {key: parts for adapter in adapters for key, parts in adapter.make_parts(objects).items()}


def _flatten(key: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(obj, list | tuple | dict):
        yield key, obj
        return
    for name, item in obj.items() if isinstance(obj, dict) else enumerate(obj):
        yield from _flatten(f"{key}.{name}" if key else str(name), item)


class FrameworkPart:
    """The framework's small state, and its answers to what DDP and FSDP are asked for other models."""

    def capture(self) -> Any:
        """At a call's entry, commit and return. Large tensors in it are backed up, and restored in place."""
        return None

    def restore(self, state: Any) -> None:
        pass

    def covered(self) -> Iterable[object]:
        """The objects whose state it carries."""
        return ()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Units that are no module's parameter, such as master weights, by their names in a checkpoint."""
        return {}

    def is_placeholder(self, param: torch.Tensor) -> bool:
        """Whether a module's parameter has its data only while it is in use. It is then no unit."""
        return False

    def is_gathered(self, param: torch.Tensor) -> bool:
        """Whether each update rewrites it from the master weights, so that it may be copied in any state meanwhile."""
        return False

    def is_gathered_late(self, param: torch.Tensor) -> bool:
        """Whether only the next forward pass gathers it. It then changes before the commit, and replicas may differ."""
        return False

    def replicas(self, param: torch.Tensor) -> tuple[int, ...]:
        """The ranks that hold the same tensor and optimizer state, in order, with this one. Empty if none is known."""
        return ()

    def settle(self) -> None:
        """Gives up what a replacement would not have, such as gathered weights. It must not communicate.

        At each call's entry, before a commit at a call's end, and before the state is rolled back or taken over.
        """

    def clean_after_exception(self) -> bool:
        """Whether a call that raised half way can be done again in this process."""
        return True

    def force_update(self, forced: bool) -> None:
        """While forced, a step must reach its update whatever the gradients are."""


class FrameworkWrappers(Wrappers):
    """torch's wrappers and the frameworks, as one."""

    def __init__(
        self, modules: Iterable[torch.nn.Module], params: Iterable[torch.Tensor], frameworks: list[FrameworkPart]
    ) -> None:
        super().__init__(modules, params)
        self.frameworks = frameworks

    def replicas(self, param: Any) -> tuple[int, ...]:
        found = (framework.replicas(param) for framework in self.frameworks)
        return next((ranks for ranks in found if len(ranks) > 1), ()) or super().replicas(param)

    def settle_frameworks(self) -> None:
        for framework in self.frameworks:
            framework.settle()

    def reshard(self) -> None:
        super().reshard()
        self.settle_frameworks()

    def clean_after_exception(self) -> bool:
        are_clean = [framework.clean_after_exception() for framework in self.frameworks]
        return super().clean_after_exception() and all(are_clean)
