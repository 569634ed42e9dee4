"""What samestep relies on in DeepSpeed, and which of its features it refuses."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from samestep._integrations.seams import Seams

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator:PartitionedParameterCoordinator"
COORDINATOR_PREFIX = "_PartitionedParameterCoordinator__"
_OF_A_TRACE = (
    "trace_mode", "submodule_order", "param_order", "param_queue", "step_id", "step_id_module_fetched_for",
    "most_recent_step_id_param_fetched_for", "params_to_release_cache", "params_to_release", "n_available_params",
    "active_backward_submodules", "ParamInTrace",
)  # fmt: skip

SEAMS = Seams(
    "deepspeed",
    tested=("0.20.4",),
    names={
        _ENGINE: "global_steps global_samples micro_steps skipped_steps losses _step_applied _global_grad_norm "
        "_is_gradient_accumulation_boundary _running_engine_step _broadcast_model offload_states timers",
        _STAGE_2: "single_partition_of_fp32_groups bit16_groups averaged_gradients all_grad_tensors ipg_buckets "
        "_build_compact_grad_partition_buffer _lazy_init_hp_params_optimizer_state _hp_optimizer_states_linked "
        "_release_ipg_buffers params_already_reduced extra_large_param_to_reduce loss_scaler",
        _STAGE_3: "fp32_partitioned_groups_flat fp16_partitioned_groups_flat fp16_groups averaged_gradients "
        "grad_partitions_flat_buffers _offload_boundary_param_ids _get_param_coordinator ipg_buckets loss_scaler "
        "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition",
        _COORDINATOR: " ".join(COORDINATOR_PREFIX + name for name in _OF_A_TRACE),
        "deepspeed.runtime.zero.parameter_offload": "FWD_MODULE_STACK",
        "deepspeed.runtime.zero.partition_parameters": "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR",
        "deepspeed.runtime.zero.partition_parameters:Init": "_zero_init_param",
        "deepspeed.comm.custom_collective": "initialize",
        "deepspeed.comm.mori": "init",
    },
    parameters={f"{_STAGE_2}._update_scale": "has_overflow", f"{_STAGE_3}._update_scale": "has_overflow"},
    mentions={
        f"{_STAGE_2}.step": "_update_scale scaled_global_grad_norm averaged_gradients all_gather_dp_groups",
        f"{_STAGE_3}._loss_scale_update_and_overflow_cleanup": "_update_scale",
        "deepspeed.comm.torch:TorchBackend.__init__": "build_shm_op",
    },
)


def _is_on(value: Any) -> bool:
    """A switch, or a section with a switch in it."""
    if isinstance(value, Mapping):
        return bool(value.get("enabled")) or any(_is_on(item) for item in value.values() if isinstance(item, Mapping))
    return bool(value)


def _is_above_one(value: Any) -> bool:
    return isinstance(value, int) and value > 1


# By the setting's path in the config: the feature's name, and the values that turn it on.
_REFUSED: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("zero_optimization.offload_optimizer.device", "NVMe offload", lambda device: device == "nvme"),
    ("zero_optimization.offload_param.device", "NVMe offload", lambda device: device == "nvme"),
    ("zero_optimization.offload_optimizer.device", "CPU offload", lambda device: device != "none"),
    ("zero_optimization.offload_param.device", "CPU offload", lambda device: device != "none"),
    ("zero_optimization.cpu_offload", "CPU offload", bool),
    ("zero_optimization.cpu_offload_param", "CPU offload", bool),
    ("zero_optimization.zero_hpz_partition_size", "ZeRO++", _is_above_one),
    ("zero_optimization.zero_quantized_weights", "ZeRO++", bool),
    ("zero_optimization.zero_quantized_nontrainable_weights", "ZeRO++", bool),
    ("zero_optimization.zero_quantized_gradients", "ZeRO++", bool),
    ("zero_optimization.stage3_use_all_reduce_for_fetch_params", "gathering by all-reduce", bool),
    ("zero_optimization.use_all_reduce_for_fetch_params", "gathering by all-reduce", bool),
    ("zero_optimization.zenflow", "ZenFlow", lambda _: True),
    ("zero_optimization.reflow", "Reflow", lambda _: True),
    ("optimizer.type", "Muon", lambda name: str(name).lower() == "muon"),
    ("bf16.bf16_master_weights_and_grads", "bf16 master weights", bool),
    ("managed_gradient_accumulation", "unmanaged accumulation", lambda is_managed: not is_managed),
    ("tensor_parallel.autotp_size", "tensor parallelism", _is_above_one),
    ("sequence_parallel_size", "sequence parallelism", _is_above_one),
    ("expert_parallel", "expert parallelism", _is_on),
    ("torch_autocast", "autocast setting", _is_on),
    ("compile.deepcompile", "DeepCompile", bool),
    ("quantization", "quantized training", _is_on),
    ("weight_quantization", "quantized weights", bool),
    ("data_efficiency", "data efficiency library", _is_on),
    ("hybrid_engine", "hybrid engine", _is_on),
    ("flops_profiler", "FLOPS profiler", _is_on),
    ("autotuning", "autotuning", _is_on),
    ("checkpoint.writer", "fast or decoupled checkpoint writer", lambda _: True),
    ("datastates", "DataStates checkpoints", lambda _: True),
)


def _setting(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def why_config_refused(config: Mapping[str, Any]) -> str:
    """A trainer is asked before it has an engine."""
    for path, feature, is_on in _REFUSED:
        value = _setting(config, path)
        if value is not None and is_on(value):
            return f"samestep can't protect DeepSpeed's {feature}; take `{path}` out of its config"
    stage = _setting(config, "zero_optimization.stage")
    if not stage:
        return "samestep can't protect DeepSpeed without ZeRO; set `zero_optimization.stage` to 1, 2 or 3"
    own_type = "bf16" if _is_on(config.get("bf16")) else "fp16" if _is_on(config.get("fp16")) else "fp32"
    if stage == 1 and _setting(config, "data_types.grad_accum_dtype") not in (None, own_type):
        return "samestep can't protect DeepSpeed's ZeRO 1 with a `grad_accum_dtype` of its own; use stage 2"
    return ""


def why_engine_refused(engine: Any) -> str:
    zero = engine.optimizer
    is_stock = f"{type(zero).__module__}:{type(zero).__name__}" in (_STAGE_2, _STAGE_3)
    if engine.pipeline_parallelism:
        return "samestep can't protect DeepSpeed's pipeline parallelism; use ZeRO alone"
    if engine.has_moe_layers:
        return "samestep can't protect DeepSpeed's MoE layers; use ZeRO alone"
    reason = why_config_refused(engine._config._param_dict)
    if reason:
        return reason
    if not is_stock:
        return f"samestep can't protect a DeepSpeed engine with {type(zero).__name__}; give it a torch optimizer"
    if "Muon" in type(zero.optimizer).__name__:
        return "samestep can't protect DeepSpeed's Muon; use another optimizer"
    is_split = torch.distributed.get_world_size(zero.dp_process_group) != torch.distributed.get_world_size()
    if is_split or engine.sequence_parallel_size > 1:
        return "samestep can't protect DeepSpeed with tensor or sequence parallelism (`mpu`); use ZeRO alone"
    return ""


def why_release_refused() -> str:
    return SEAMS.why_refused(sys.modules["deepspeed"].__version__)
