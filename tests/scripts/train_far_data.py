"""Loops of 40 steps over data that is random or streamed. Each process notes what it had loaded by its first step."""

import os
import random
import time

import faults
import numpy as np
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import samestep

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
torch.manual_seed(faults.RANK + 1)
random.seed(faults.RANK)
np.random.seed(faults.RANK)
rows = torch.randn(40, 8)


def tally():
    return faults.OUT / f"loaded-{os.getppid() if get_worker_info() else os.getpid()}"


def load(index, noise=True):
    with open(tally(), "a") as file:
        file.write(".")
    return rows[index] + (torch.randn(8) + random.random() + np.random.rand() if noise else 0)


class Augmented(Dataset):
    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return load(index)


class Resumable(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < len(rows):
            self.position += 1
            yield load(self.position - 1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Stateless(IterableDataset):
    def __iter__(self):
        for index in range(len(rows)):
            if faults.is_offline():
                time.sleep(float(os.environ.get("REPLAYED_ROW_S", 0.1)))
            yield load(index, noise=False)


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


LOADERS = [
    DataLoader(Augmented(), shuffle=True, num_workers=2),
    one_ahead(DataLoader(Augmented(), shuffle=True)),
    DataLoader(Resumable()),
    DataLoader(Stateless()),
]
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(batch):
    loss = model(batch).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


for loader in LOADERS:
    for batch in job.iterate(loader):
        outcome.log(job.steps_done, train_step(batch))
        first = faults.OUT / f"first-{os.getpid()}"
        if not first.exists():
            first.write_text(tally().read_text())

outcome.save(model=model, optimizer=optimizer)
