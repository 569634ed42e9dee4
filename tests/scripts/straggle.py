"""FSDP on GPUs whose kernels the test can slow down."""

import os

import faults
import layouts
import torch
from torch.distributed.device_mesh import init_device_mesh

import samestep

CYCLES_IN_A_LAYER = 30_000_000

device = layouts.start_ranks()
torch.manual_seed(0)
model = torch.nn.Sequential(*(layouts.block() for _ in range(4))).to(device)
layouts.shard_fully(model, init_device_mesh("cuda", (torch.distributed.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
job = samestep.attach(model=model, optimizer=optimizer)


def compute(*_):
    is_slow = (faults.OUT / f"slow-{os.getpid()}").exists()
    torch.cuda._sleep(CYCLES_IN_A_LAYER * (1 + is_slow))


for block in model:
    block[1].register_forward_hook(compute)


@job.step
def train_step():
    model(torch.ones(2, layouts.WIDTH, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in job.iterate(range(10**6)):
    train_step()
