"""The features of Megatron-Core that samestep can't protect, which `attach` refuses by name."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from samestep._integrations import host
from samestep._integrations.megatron_objects import (
    SEAMS,
    buffers_of,
    chunks_in,
    configs_in,
    is_data_parallel_wrapper,
    links_of,
    main_weights_of,
    release,
)
from samestep._protocol.errors import AttachError

_OWN_KERNELS = "whose kernels communicate outside torch's process groups"
_SCALES = "whose scales Transformer Engine keeps outside the model"
_GRAPHS = "since a CUDA graph would keep using a process group that a recovery replaces"
_OFFLOADS = "whose copies are still under way when a step is dropped"

# Each config's fields that must be off, and why.
_OF_MODEL = {
    "fp8": _SCALES,
    "fp4": _SCALES,
    "cuda_graph_impl": _GRAPHS,
    "tp_comm_overlap": _OWN_KERNELS,
    "symmetric_ar_type": _OWN_KERNELS,
    "moe_enable_deepep": _OWN_KERNELS,
    "cpu_offloading": _OFFLOADS,
    "fine_grained_activation_offloading": _OFFLOADS,
    "moe_enable_routing_replay": "which keeps routes from one step to another",
    "qk_clip": "which changes weights after the update, with values from before it",
}
_OF_DDP = {
    "use_megatron_fsdp": "which keeps weights in buffers that samestep does not know",
    "nccl_ub": "which registers memory with a communicator that a recovery replaces",
    "fp8_param_gather": _SCALES,
    "reuse_grad_buf_for_mxfp8_param_ag": _SCALES,
}
_OF_OPTIMIZER = {
    "optimizer_cpu_offload": "which updates copies of the weights on the CPU",
    "use_precision_aware_optimizer": "which keeps gradients and scales where samestep does not look",
    "overlap_param_gather_with_optimizer_step": "which communicates half way through the update",
}
_KNOWN_OPTIMIZERS = frozenset(
    {"ChainedOptimizer", "FP32Optimizer", "Float16OptimizerWithFloat16Params", "DistributedOptimizer"}
)


def check(models: dict[str, nn.Module], optimizers: dict[str, Any], objects: dict[str, Any]) -> None:
    """Raises AttachError. `objects` is all that is attached."""
    changed = SEAMS.why_refused(release()) if host.is_in_protected_worker() else ""
    if changed:
        raise AttachError(f"samestep.attach(): {changed}")
    for key, model in models.items():
        _refuse(key, _features_of_model(model))
    for key, optimizer in optimizers.items():
        _refuse(key, _features_of_optimizer(optimizer))
    _check_all_is_attached(models, optimizers, objects)


def _refuse(key: str, features: Iterator[str]) -> None:
    feature = next(features, None)
    if feature:
        raise _error(key, f"samestep can't protect Megatron's {feature}")


def _error(key: str, text: str) -> AttachError:
    return AttachError(f"samestep.attach({key.partition('.')[0]}=...): {text}")


def _turned_on(config: Any, fields: dict[str, str]) -> Iterator[str]:
    for field, why in fields.items():
        if getattr(config, field, None) not in (None, False, "none"):
            yield f"{field}, {why}; turn it off"


def _features_of_model(model: nn.Module) -> Iterator[str]:
    chunks = chunks_in(model)
    for module in model.modules():
        if is_data_parallel_wrapper(module) and module not in chunks:
            yield f"{type(module).__name__}; use its DistributedDataParallel with the distributed optimizer"
    for config in configs_in(model):
        yield from _turned_on(config, _OF_MODEL)
        if getattr(config, "moe_token_dispatcher_type", "") == "flex":
            yield f"moe_token_dispatcher_type 'flex', {_OWN_KERNELS}; use 'alltoall' or 'allgather'"
    for chunk in chunks:
        yield from _turned_on(chunk.ddp_config, _OF_DDP)
        dtypes = {param.dtype for buffer in buffers_of(chunk) for param in buffer.params}
        if chunk.ddp_config.overlap_param_gather and torch.float32 in dtypes:
            yield (
                "overlap_param_gather with parameters in fp32, since an interrupted gather would spoil their only "
                "copy; turn it off, or train in bf16"
            )
    machine = getattr(sys.modules.get("megatron.core.rerun_state_machine"), "_GLOBAL_RERUN_STATE_MACHINE", None)
    if machine and machine.get_mode() != "disabled":
        yield "rerun state machine, which repeats steps by itself; use --rerun-mode disabled"


def _features_of_optimizer(optimizer: Any) -> Iterator[str]:
    for each in (optimizer, *links_of(optimizer)):
        kind = next(kind for kind in type(each).__mro__ if kind.__module__.startswith("megatron."))
        if kind.__name__ not in _KNOWN_OPTIMIZERS:
            yield f"{kind.__name__}; use an optimizer from get_megatron_optimizer()"
    for link in links_of(optimizer):
        yield from _turned_on(link.config, _OF_OPTIMIZER)
        if link.config.optimizer not in ("adam", "sgd"):
            yield f"optimizer {link.config.optimizer!r}; use 'adam' or 'sgd'"


def _check_all_is_attached(models: dict[str, nn.Module], optimizers: dict[str, Any], objects: dict[str, Any]) -> None:
    """A part that is left out would be found by no audit, since it hides inside Megatron's own objects."""
    attached = {id(param) for obj in objects.values() if isinstance(obj, nn.Module) for param in obj.parameters()}
    for key, optimizer in optimizers.items():
        for link in links_of(optimizer):
            stands_for = {id(main): param for param, main in main_weights_of(link)}
            if not models or any(id(stands_for.get(id(main), main)) not in attached for main in link.get_parameters()):
                raise _error(key, "it updates a Megatron model that is not attached; attach every model chunk")
    has_optimizer = optimizers or any(isinstance(obj, torch.optim.Optimizer) for obj in objects.values())
    for key, model in models.items():
        wrapped = {id(param) for chunk in chunks_in(model) for param in chunk.parameters()}
        if any(hasattr(param, "main_grad") and id(param) not in wrapped for param in model.parameters()):
            raise _error(key, "it is inside Megatron's DistributedDataParallel; attach that wrapper instead")
        if wrapped and not has_optimizer:
            raise _error(key, "a Megatron model needs its optimizer attached too; add optimizer=optimizer")
