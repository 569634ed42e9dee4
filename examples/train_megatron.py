"""Megatron-Core's GPT learns the Python language reference, byte by byte, under the distributed optimizer.

    samestep run --nproc-per-node 4 --spares 1 examples/train_megatron.py --tensor-parallel 2

It needs a GPU for each rank, and `pip install megatron-core`. The same file runs under torchrun. The lines that
samestep adds are marked with `# samestep`.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import samestep

CONTEXT = 64
MICRO_BATCHES = 2
LEARNING_RATE = 3e-3


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--pipeline-parallel", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4, help="windows of text in each micro-batch")
    parser.add_argument("--save", type=Path, help="a folder for Megatron's own checkpoint of the final weights")
    return parser.parse_args(arguments)


def start_ranks(options: argparse.Namespace) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel(options.tensor_parallel, options.pipeline_parallel)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def build(options: argparse.Namespace) -> tuple[DistributedDataParallel, MegatronOptimizer]:
    config = TransformerConfig(
        num_layers=options.layers,
        hidden_size=options.width,
        num_attention_heads=4,
        use_cpu_initialization=True,
        tensor_model_parallel_size=options.tensor_parallel,
        pipeline_model_parallel_size=options.pipeline_parallel,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=256,
        max_sequence_length=CONTEXT,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_grad_reduce=True)
    model = DistributedDataParallel(config, ddp_config, gpt.cuda())
    config.no_sync_func = model.no_sync
    optimizer_config = OptimizerConfig(lr=LEARNING_RATE, min_lr=0.0, use_distributed_optimizer=True)
    return model, get_megatron_optimizer(optimizer_config, [model])


def forward(micro_batches: Iterator[torch.Tensor], model: torch.nn.Module) -> tuple[torch.Tensor, Callable]:
    text = next(micro_batches).cuda()
    positions = torch.arange(CONTEXT, device=text.device).expand(len(text), CONTEXT)
    mask = torch.ones(1, 1, CONTEXT, CONTEXT, dtype=torch.bool, device=text.device).triu(1)
    output = model(text[:, :-1], positions, mask, labels=text[:, 1:])
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


def update(model: DistributedDataParallel, optimizer: MegatronOptimizer, batch: torch.Tensor) -> torch.Tensor | None:
    """Returns the last micro-batch's loss, on the pipeline's last stage."""
    model.zero_grad_buffer()
    optimizer.zero_grad()
    results = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(batch),
        model=model,
        num_microbatches=len(batch),
        seq_length=CONTEXT,
        micro_batch_size=batch.shape[1],
    )
    optimizer.step()
    return results[-1]["loss"] if results else None


def draw_batch(text: torch.Tensor, step: int, size: int) -> torch.Tensor:
    """The same on all ranks that share a replica of the model."""
    seed = step * dist.get_world_size() + parallel_state.get_data_parallel_rank()
    starts = torch.randint(len(text) - CONTEXT, (MICRO_BATCHES, size, 1), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(CONTEXT + 1)]


def main() -> None:
    options = parse_options()
    start_ranks(options)
    model, optimizer = build(options)
    scheduler = OptimizerParamScheduler(
        optimizer,
        init_lr=LEARNING_RATE,
        max_lr=LEARNING_RATE,
        min_lr=0.0,
        lr_warmup_steps=0,
        lr_decay_steps=options.steps,
        lr_decay_style="cosine",
        start_wd=0.01,
        end_wd=0.01,
        wd_incr_steps=options.steps,
        wd_incr_style="constant",
    )
    text = torch.tensor(list("\n".join(topics.values()).encode()))

    job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler)  # samestep

    @job.step  # samestep
    def train_step(batch: torch.Tensor) -> torch.Tensor | None:
        loss = update(model, optimizer, batch)
        scheduler.step(1)
        return loss

    @job.protect  # samestep
    def save() -> None:
        options.save.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(model.sharded_state_dict(), str(options.save))

    for step in job.iterate(range(options.steps)):  # samestep
        loss = train_step(draw_batch(text, step, options.batch))
        if dist.get_rank() == dist.get_world_size() - 1 and (step % 20 == 19 or step in (0, options.steps - 1)):
            print(f"step {step + 1}: loss {loss.item():.4f}")
    if options.save:
        save()
    dist.destroy_process_group()


if __name__ == "__main__":  # Megatron's save starts a process that imports this file
    main()
