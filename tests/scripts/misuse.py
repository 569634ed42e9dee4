"""Scripts that are wrong in one way each."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

import samestep

mistake = sys.argv[1]
dist.init_process_group("xccl" if mistake == "backend" else "gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = samestep.attach(model=model, optimizer=optimizer, extra=3 if mistake == "attach" else None)
if mistake == "set-up":
    raise KeyError("in set-up")


@job.step
def train_step():
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@job.protect
def evaluate():
    pass


if mistake == "enumerate":
    for _ in enumerate(job.iterate(range(3))):
        train_step()
if mistake == "outside":
    optimizer.step()
if mistake == "join":
    with Join([model]):
        train_step()
if mistake == "changed loop":
    for _ in job.iterate(list(range(9 if samestep.is_replacement() else 8))):
        train_step()
        if job.steps_done == 4 and rank == 1:
            sys.exit(3)
for _ in job.iterate(range(5 if mistake.startswith("uneven") and rank == 1 else 7)):
    train_step()
    if mistake == "disagree" and job.steps_done == 4 and rank == 0:
        evaluate()
if mistake == "uneven with barrier":
    dist.barrier()
