"""Each loop's data depends on the process, in a way that nothing can carry. The first kind that differs is reported."""

import os

import faults
import numpy as np
import outcome
import torch
import torch.distributed as dist

import samestep

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
job = samestep.attach(model=model, optimizer=optimizer)
KINDS = {
    "float": lambda: os.getpid() / 2,
    "string": lambda: str(os.getpid()),
    "array": lambda: np.full(3, os.getpid()),
    "last of many tensors": lambda: [torch.zeros(1)] + [torch.tensor([os.getpid() * (n == 19)]) for n in range(20)],
}


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index, os.getpid()])


@job.step
def step(_):
    model(torch.ones(8)).sum().backward()
    faults.strike("backward", job.steps_done)
    optimizer.step()
    optimizer.zero_grad()


for make in KINDS.values():
    for _ in job.iterate(range(4)):
        step({"data": make()})
for _ in range(2):
    for _row in job.iterate(torch.utils.data.DataLoader(Rows())):
        faults.strike("loop head", job.steps_done)
        step(None)
outcome.save(model=model)
