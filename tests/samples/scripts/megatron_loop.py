# Stored checkpoints name lines of this file, so no line may move.
"""Megatron-Core's GPT in bf16 under its distributed optimizer, with dropout from its own generators."""

import faults
import outcome
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import samestep

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
precision = {"bf16": True, "params_dtype": torch.bfloat16}
config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, use_cpu_initialization=True, **precision)
gpt = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), 16, 4))
model = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), gpt)
optimizer = get_megatron_optimizer(
    OptimizerConfig(lr=0.01, min_lr=0, use_distributed_optimizer=True, **precision), [model]
)
scheduler = OptimizerParamScheduler(optimizer, 0.0, 0.01, 0.0, 2, 20, "linear", 0.0, 0.0, 20, "constant")
job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler)


@job.step
def train_step(tokens):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1)
    loss = model(tokens[:, :-1], torch.arange(4).expand(2, 4), mask, labels=tokens[:, 1:]).mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    model.finish_grad_sync()
    optimizer.step()
    scheduler.step(1)
    return loss.detach()


for step in job.iterate(range(12)):
    loss = train_step((torch.arange(10).view(2, 5) * (step + 1) + dist.get_rank()) % 16)
    outcome.log(job.steps_done, loss)
outcome.save(model=model, optimizer=optimizer.optimizer, main=optimizer.get_parameters(), scheduler=scheduler)
