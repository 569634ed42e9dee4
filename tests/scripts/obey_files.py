"""Trains for 12 steps, and waits or raises while certain files are in OUT."""

import os
import time
from pathlib import Path

import outcome
import torch
import torch.distributed as dist

import samestep

OUT = Path(os.environ["OUT"])


def wait_while(name):
    while (OUT / name).exists():
        time.sleep(0.1)


wait_while("slow set-up")
dist.init_process_group("gloo")
outcome.announce()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(value):
    if dist.get_rank() == 1 and (OUT / "bug").exists():
        raise ValueError("<b>a bug</b> on rank 1")
    model(torch.full([2], float(value))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


for value in job.iterate(range(12)):
    if value == 5:
        wait_while("stuck loader")
    train_step(value)
