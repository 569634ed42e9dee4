"""Megatron-Core's GPT in the layout that a list of words describes, such as `tp zero bf16`."""

import warnings
from dataclasses import dataclass
from functools import partial

import torch

warnings.filterwarnings("ignore", module="megatron")  # of all that is not installed

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402

vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16.1 leaves it undefined without Transformer Engine

VOCABULARY = 32
LENGTH = 8
MICRO_BATCHES = 2
BATCH = 2


@dataclass
class Setup:
    chunks: list
    optimizer: object
    scheduler: object


def transformer_config(words, dtype):
    experts = {
        "num_moe_experts": 4,
        "expert_model_parallel_size": 2,
        "moe_token_dispatcher_type": "alltoall",
        "moe_aux_loss_coeff": 0.01,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "add_bias_linear": False,
    }
    return TransformerConfig(
        num_layers=4 if "interleaved" in words else 2,
        hidden_size=32,
        ffn_hidden_size=32,
        num_attention_heads=2,
        use_cpu_initialization=True,
        tensor_model_parallel_size=1 + ("tp" in words),
        pipeline_model_parallel_size=1 + ("pp" in words),
        virtual_pipeline_model_parallel_size=2 if "interleaved" in words else None,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16="bf16" in words,
        fp16="fp16" in words,
        finalize_model_grads_func=finalize_model_grads,
        **(experts if "ep" in words else {}),
        **(
            {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
            if "recompute" in words
            else {}
        ),
    )


def build_chunk(config, words, stage):
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights="pp" in words,
        vp_stage=stage,
    ).cuda()
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=config.bf16,
        use_distributed_optimizer="zero" in words,
        num_distributed_optimizer_instances=1 + ("instances" in words),
        overlap_grad_reduce="overlap" in words,
        overlap_param_gather="gather" in words,
        check_for_nan_in_grad=not config.fp16,
        bucket_size=6000,
    )
    is_half = config.bf16 or config.fp16
    return DistributedDataParallel(config, ddp_config, Float16Module(config, gpt) if is_half else gpt)


def build(words):
    dtype = torch.bfloat16 if "bf16" in words else torch.float16 if "fp16" in words else torch.float32
    config = transformer_config(words, dtype)
    stages = config.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        stages,
        num_distributed_optimizer_instances=1 + ("instances" in words),
        expert_model_parallel_size=config.expert_model_parallel_size,
    )
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    chunks = [build_chunk(config, words, stage) for stage in (range(stages) if stages else [None])]
    for chunk in chunks:
        chunk.broadcast_params()
    optimizer_config = OptimizerConfig(
        lr=1e-2,
        min_lr=1e-3,
        bf16=config.bf16,
        fp16=config.fp16,
        params_dtype=dtype,
        initial_loss_scale=2**12,
        loss_scale_window=3,
        hysteresis=1,
        use_distributed_optimizer="zero" in words,
        overlap_param_gather="gather" in words,
    )
    optimizer = get_megatron_optimizer(optimizer_config, chunks)
    config.grad_scale_func = optimizer.scale_loss
    if "overlap" in words:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if stages else chunks[0].no_sync
    scheduler = OptimizerParamScheduler(optimizer, 1e-3, 1e-2, 1e-3, 2, 30, "cosine", 0.0, 0.1, 30, "linear")
    return Setup(chunks, optimizer, scheduler)


def batch_of(step):
    generator = torch.Generator().manual_seed(100 * step + parallel_state.get_data_parallel_rank())
    starts = torch.randint(VOCABULARY, (MICRO_BATCHES, BATCH, 1), generator=generator)
    return (starts + torch.arange(LENGTH + 1)) % VOCABULARY


def forward(factor, batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(LENGTH, device=tokens.device).expand(BATCH, LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    output = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
    return output, lambda losses: (losses.mean() * factor, {"loss": losses.mean().detach()})


def run_passes(chunks, batch, forward_only=False, factor=1.0):
    """Returns a loss for each micro-batch on the pipeline's last stage, and none on the others."""
    return get_forward_backward_func()(
        forward_step_func=partial(forward, factor),
        data_iterator=[iter(batch) for _ in chunks],
        model=chunks,
        num_microbatches=MICRO_BATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=forward_only,
    )
