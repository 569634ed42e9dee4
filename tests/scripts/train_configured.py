"""A loop with Accelerate that sets nothing itself, so its sharding and precision are those of the config file."""

import os

import faults
import outcome
import torch
from accelerate import Accelerator

import samestep

accelerator = Accelerator()
outcome.announce()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer = accelerator.prepare(model, optimizer)
job = samestep.attach(accelerator=accelerator, model=model, optimizer=optimizer)


@job.step
def train_step(step):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + accelerator.process_index))
    loss = model(inputs.to(accelerator.device)).float().square().mean()
    accelerator.backward(loss)
    faults.strike("backward", step)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for step in job.iterate(range(8)):
    outcome.log(step, train_step(step))
outcome.save(
    model=model,
    optimizer=optimizer.optimizer,
    setting=[accelerator.distributed_type.value, accelerator.mixed_precision, accelerator.num_processes],
    variables={name: value for name, value in os.environ.items() if name.startswith(("ACCELERATE_", "FSDP_", "OMP_"))},
)
