"""A step that draws its own micro-batches, from an iterator of each kind at once."""

import itertools
import random

import faults
import outcome
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Dataset

import samestep

dist.init_process_group("gloo")
rank = dist.get_rank()
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
everyone = torch.randn(24, 8)
torch.manual_seed(rank + 1)
rows = torch.randn(12, 8)


class Augmented(Dataset):
    def __init__(self):
        self.generator = random.Random(rank)

    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return rows[index] + self.generator.random()


def endless(loader):
    while True:
        yield from loader


augmented = Augmented()
per_epoch = Augmented()
shuffled = endless(DataLoader(augmented, 2, shuffle=True, num_workers=1, persistent_workers=True))
cycled = itertools.cycle(DataLoader(rows, 2, shuffle=True))
synchronized = endless(accelerator.prepare(DataLoader(everyone, 2, shuffle=True)))  # a broadcast begins each pass
plain_loader = DataLoader(Augmented(), 2, shuffle=True)
restarted = iter(plain_loader)
job = samestep.attach(model=model, optimizer=optimizer)
iterated = job.iterate(endless(DataLoader(rows, 2, shuffle=True)))


def draw():
    global restarted
    try:
        batch = next(restarted)
    except StopIteration:
        restarted = iter(plain_loader)
        batch = next(restarted)
    return torch.cat([batch, next(shuffled), next(cycled).clone(), next(synchronized), next(iterated)])


@job.step
def train_step(given):
    for _ in range(2):
        loss = model(torch.cat([given, draw()])).square().mean()
        faults.strike("forward", job.steps_done)
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    faults.strike("tail", job.steps_done)
    return loss.item()


for _ in job.iterate(range(6)):
    faults.strike("epoch head", job.steps_done)
    for batch in job.iterate(DataLoader(per_epoch, 3)):
        loss = train_step(batch)
        outcome.log(job.steps_done, loss)

outcome.save(model=model, optimizer=optimizer)
