# Stored checkpoints name lines of this file, so no line may move.
"""A loop of one's own under DeepSpeed's ZeRO 3, in bf16, with a frozen layer."""

import sys

import deepspeed
import faults
import outcome
import torch
from torch import nn

import samestep

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100, "stage3_param_persistence_threshold": 20},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + faults.RANK)
job = samestep.attach(engine=engine)


@job.step
def train_step():
    for _ in range(2):
        batch = torch.randn(4, 8).bfloat16()
        loss = (engine(batch) - batch).square().mean()
        faults.strike("forward", job.steps_done)
        engine.backward(loss)
        engine.step()
    return loss.detach()


for _ in job.iterate(range(12)):
    loss = train_step()
    outcome.log(job.steps_done, loss, engine.get_lr(), engine.global_samples)
zero = engine.optimizer
outcome.save(masters=zero.fp32_partitioned_groups_flat, state=list(zero.optimizer.state.values()))
