"""Loops over data that has hidden state: three epochs of four steps for each kind."""

import random

import datasets
import faults
import numpy as np
import outcome
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import samestep

dist.init_process_group("gloo")
rank = dist.get_rank()
fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
fabric.launch()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
everyone = torch.randn(16 * dist.get_world_size(), 8)
torch.manual_seed(rank + 1)
rows = torch.randn(16, 8)


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(rank)

    def __call__(self, row):
        return row + self.generator.normal(0, 0.3)


class Augmented(Dataset):
    def __init__(self):
        self.transforms = [Noise()]
        self.epoch = 0

    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        if not torch.utils.data.get_worker_info():
            faults.strike("loading", job.steps_done)
        return self.transforms[0](rows[index]) / (1 + self.epoch)


class Collator:
    def __init__(self):
        self.generator = random.Random(rank)

    def __call__(self, samples):
        return torch.stack(samples) * self.generator.random()


def stack_rows(samples):
    return torch.tensor([sample["row"] for sample in samples])


stream = datasets.Dataset.from_dict({"row": rows.tolist()}).to_iterable_dataset(2).shuffle(seed=1, buffer_size=6)
augmented = Augmented()
LOADERS = {
    "own generators": DataLoader(augmented, 4, shuffle=True, collate_fn=Collator()),
    "persistent": DataLoader(Augmented(), 4, collate_fn=Collator(), num_workers=2, persistent_workers=True),
    "fabric": fabric.setup_dataloaders(DataLoader(everyone, 4, shuffle=True)),
    "stream": StatefulDataLoader(stream, 4, collate_fn=stack_rows),
}
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(batch):
    loss = model(batch).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train_epoch(name, loader):
    for batch in job.iterate(loader):
        loss = train_step(batch)
        outcome.log(job.steps_done, loss, name)
    augmented.epoch += 1


for name, loader in LOADERS.items():
    for epoch in job.iterate(range(3)):
        faults.strike("epoch head", job.steps_done)
        stream.set_epoch(epoch)
        train_epoch(name, loader)

outcome.save(model=model, optimizer=optimizer)
