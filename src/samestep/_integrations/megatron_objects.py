"""Tells Megatron-Core's objects apart, and lists the names of its that we rely on. It imports none of them."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from samestep._integrations.seams import Seams

_CHECKPOINTING = "megatron.core.dist_checkpointing"
_BUCKETS = "megatron.core.distributed.param_and_grad_buffer"

SEAMS = Seams(
    "megatron-core",
    tested=("0.16.1",),
    names={
        "megatron.core.distributed:DistributedDataParallel": (
            "buffers expert_parallel_buffers bucket_groups expert_parallel_bucket_groups dp_cp_group expt_dp_group "
            "ddp_config remove_forward_pre_hook_handles enable_forward_pre_hook disable_forward_pre_hook "
            "zero_grad_buffer"
        ),
        f"{_BUCKETS}:_ParamAndGradBuffer": "params grad_data",
        f"{_BUCKETS}:_ParamAndGradBucketGroup": (
            "start_param_sync param_gather_dispatched param_gather_handle grad_reduce_handle is_last_microbatch "
            "is_first_batch per_param_grad_ready_counts"
        ),
        "megatron.core.optimizer:ChainedOptimizer": "chained_optimizers prepare_grads",
        "megatron.core.optimizer:Float16OptimizerWithFloat16Params": "float16_groups fp32_from_float16_groups",
        "megatron.core.optimizer:DistributedOptimizer": (
            "model_chunks model_fp32_groups shard_fp32_groups model_float16_groups shard_fp32_from_float16_groups "
            "_copy_main_params_to_model_params"
        ),
        "megatron.core.tensor_parallel.random": "_CUDA_RNG_STATE_TRACKER",
        "megatron.core.transformer.moe.moe_utils": "_MOE_LAYER_WISE_LOGGING_TRACKER",
        "megatron.core.rerun_state_machine": "_GLOBAL_RERUN_STATE_MACHINE",
        "megatron.core.rerun_state_machine:RerunStateMachine": "state current_iteration get_mode validate_result",
        "megatron.core.timers:Timer": "_started",
        "megatron.core.timers:Timers": "_timers",
        f"{_CHECKPOINTING}.strategies.async_utils:AsyncCallsQueue": "schedule_async_request call_idx",
        f"{_CHECKPOINTING}.strategies.filesystem_async": "_results_queue",
        f"{_CHECKPOINTING}.strategies.fully_parallel:FullyParallelLoadStrategyWrapper": "base_strategy load",
        f"{_CHECKPOINTING}.strategies.fully_parallel:FullyParallelSaveStrategyWrapper": (
            "do_cache_distribution apply_saving_parallelization"
        ),
        f"{_CHECKPOINTING}.strategies.torch:TorchDistSaveShardedStrategy": "use_cached_ckpt_structure async_save",
    },
    mentions={
        "megatron.core.optimizer:ChainedOptimizer.step": "prepare_grads step_with_ready_grads",
        "megatron.core.optimizer:ChainedOptimizer.step_with_ready_grads": "chained_optimizers step_with_ready_grads",
        "megatron.core.optimizer:DistributedOptimizer.step_with_ready_grads": "model_chunks start_param_sync",
        f"{_CHECKPOINTING}.serialization:load": "validate_access_integrity strict",
        f"{_CHECKPOINTING}.serialization:save": "async_sharded_save",
    },
)


def release() -> str:
    return str(sys.modules["megatron.core"].__version__)


def _class_names(obj: object) -> set[str]:
    return {kind.__name__ for kind in type(obj).__mro__ if kind.__module__.startswith("megatron.")}


def is_megatrons(obj: object) -> bool:
    return bool(_class_names(obj))


def is_optimizer(obj: object) -> bool:
    return "MegatronOptimizer" in _class_names(obj)


def is_distributed(optimizer: object) -> bool:
    return "DistributedOptimizer" in _class_names(optimizer)


def is_scheduler(obj: object) -> bool:
    return "OptimizerParamScheduler" in _class_names(obj)


def is_data_parallel_wrapper(obj: object) -> bool:
    return "_BaseDataParallel" in _class_names(obj)


def chunks_in(model: nn.Module) -> list[Any]:
    """Megatron's DDP wrappers."""
    return [module for module in model.modules() if "DistributedDataParallel" in _class_names(module)]


def configs_in(model: nn.Module) -> list[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if "ModelParallelConfig" in _class_names(config)}.values())


def buffers_of(chunk: Any) -> list[Any]:
    return [*chunk.buffers, *chunk.expert_parallel_buffers]


def bucket_groups_of(chunk: Any) -> list[Any]:
    return [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]


def links_of(optimizer: Any) -> list[Any]:
    """The optimizers of a chain, each of which holds one of torch's, or None if it has nothing to update."""
    if "ChainedOptimizer" not in _class_names(optimizer):
        return [optimizer]
    return [link for inner in optimizer.chained_optimizers for link in links_of(inner)]


def main_weights_of(link: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter of the model with the tensor that is updated in its place, which may be a copy or a shard."""
    if link.optimizer is None:
        return
    if is_distributed(link):
        params = link.model_fp32_groups + link.model_float16_groups
        mains = link.shard_fp32_groups + link.shard_fp32_from_float16_groups
    else:
        params = getattr(link, "float16_groups", [])
        mains = getattr(link, "fp32_from_float16_groups", [])
    for group, main_group in zip(params, mains, strict=True):
        yield from zip(group, main_group, strict=True)
