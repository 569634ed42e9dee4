"""What the scripts that train under DeepSpeed have in common."""

import os
import sys

import deepspeed
import outcome

ON_GPU = os.environ.get("DEVICE") == "cuda"

if not ON_GPU:
    # DeepSpeed wants native fp16 instructions for their speed. torch has kernels without them.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
if "_simgpu" in sys.modules:
    sys.modules["deepspeed.utils.nvtx"].enable_nvtx = False  # a CPU build of torch has none
if "samestep._worker.runtime" not in sys.modules:  # under plain torchrun
    # Or it compiles for minutes, for an all-reduce that training never uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def config(stage, precision):
    return {
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8, "loss_scale_window": 3, "hysteresis": 1},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 6000,  # the default takes 2 GB
            "allgather_bucket_size": 6000,
            "stage3_prefetch_bucket_size": 3000,
            "stage3_param_persistence_threshold": 200,
            "stage3_max_reuse_distance": 2000,
            "sub_group_size": 12000,
        },
    }


def state_of(engine):
    """As DeepSpeed itself would save it."""
    zero = engine.optimizer
    is_partitioned = engine.zero_optimization_stage() == 3
    masters = zero.fp32_partitioned_groups_flat if is_partitioned else zero.single_partition_of_fp32_groups
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), enabled=is_partitioned):
        weights = outcome.describe(engine.module)
    return {
        "weights": weights,
        "masters": masters,
        "moments": [dict(sorted(zero.optimizer.state[master].items())) for master in masters],
        "counters": [engine.global_steps, engine.micro_steps, engine.global_samples, engine.skipped_steps],
        "scale": zero.loss_scale,
        "shared memory": sys.modules["deepspeed.comm.comm"].cdb.shm_comm_op,
    }
