"""A small job that notes when each of its steps returns. Steps are short, so that they blur a pause little."""

import os
import sys
import time

import torch
import torch.distributed as dist

import samestep

folder = sys.argv[1]
steps = int(sys.argv[2])
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
job = samestep.attach(model=model, optimizer=optimizer)
time.sleep(float(sys.argv[3]))  # stands for building a real model, which a replacement does too


@job.step
def train_step():
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


with open(f"{folder}/{dist.get_rank()}.stamps", "a", buffering=1) as stamps:
    for _ in job.iterate(range(steps)):
        train_step()
        print(time.time(), job.steps_done, os.getpid(), file=stamps)
