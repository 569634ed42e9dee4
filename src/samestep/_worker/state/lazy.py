"""Looks for signs that a step has built something which only running that step would build in a replacement."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from samestep._compat import c10d, graphs
from samestep._snapshots import tensors
from samestep._worker.state.parts import ModulePart
from samestep._worker.state.registry import Registry
from samestep._worker.state.unattached import kinds
from samestep._worker.state.unattached.baseline import Path

# Their modules, hooks and tensors build what they need in the first step.
_KNOWN_PACKAGES = frozenset({
    "abc", "builtins", "collections", "functools", "typing", "samestep", "torch", "torchvision", "torchtitan",
    "transformers", "accelerate", "huggingface_hub", "lightning", "lightning_fabric", "pytorch_lightning",
})  # fmt: skip
_FRAMEWORKS = ("deepspeed", "megatron")  # run from a checkout, they would pass for the script's own code
_KNOWN_OPTIMIZERS = ("torch.optim.", "accelerate.optimizer", "lightning.pytorch.core.", "pytorch_lightning.core.")


class ProcessOutline(NamedTuple):
    """What the process is made of, apart from values. A step that leaves it the same has built nothing that we see."""

    members: list[dict[str, type]]  # of each module
    variables: dict[Path, type]  # of the script's, those that have changed since its set-up
    hooks: list[int]
    groups: int
    compilations: int


def is_built_in_one_step(registry: Registry) -> bool:
    """Whether all that trains is of a kind which is known to need no second step, DDP's buckets apart."""
    optimizers = [layer for part in registry.optimizers for layer in part.layers.values()]
    return (
        bool(optimizers)
        and not registry.wrappers.frameworks
        and all(type(optimizer).__module__.startswith(_KNOWN_OPTIMIZERS) for optimizer in optimizers)
        and all(map(_is_known, set(_homes(registry))))
        and registry.wrappers.has_only_plain_ddps()
        and not graphs.may_build_in_second_run()
    )


def outline(registry: Registry) -> ProcessOutline:
    modules = _modules(registry)
    members = [{name: type(value) for name, value in _members(module)} for module in modules]
    hooks = [len(kinds.hooks_of(module)) for module in modules]
    hooks += [graphs.count_hooks(unit.param) for unit in registry.units.values()]
    variables = registry.unattached.changed_types() if registry.unattached else {}
    return ProcessOutline(members, variables, hooks, c10d.group_count(), graphs.count_compilations())


def _members(module: nn.Module) -> Iterator[tuple[str, object]]:
    yield from kinds.members(module).items()
    yield from module.named_buffers(recurse=False)
    yield from module.named_parameters(recurse=False)


def _modules(registry: Registry) -> list[nn.Module]:
    """Also those that the script can reach and has not attached, such as a frozen teacher."""
    attached = [part.module for part in registry.parts.values() if isinstance(part, ModulePart)]
    found = [module for root in attached for module in root.modules()]
    reachable = [known.value for known in registry.unattached.baseline.trained] if registry.unattached else []
    found += [value for value in reachable if kinds.kind_of(value) is kinds.Kind.MODULE]
    return list({id(module): module for module in found}.values())


def _homes(registry: Registry) -> Iterator[str]:
    """The Python modules that define the model's classes and hooks."""
    for module in _modules(registry):
        yield from (base.__module__ for base in type(module).__mro__)
        yield from (getattr(hook, "__module__", None) or "" for hook in kinds.hooks_of(module))
    for unit in registry.units.values():
        yield type(unit.param).__module__
        yield type(tensors.local(unit.param)).__module__


def _is_known(home: str) -> bool:
    package = home.partition(".")[0]
    return package in _KNOWN_PACKAGES or (package not in _FRAMEWORKS and kinds.is_script_module(home))
