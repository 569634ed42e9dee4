# Stored checkpoints name lines of this file, so no line may move.
"""A loop of one's own, under DDP or FSDP2, with a loader that draws from its own generator and from the global one."""

import sys

import faults
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset

import samestep


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(8) * index / 100 + torch.randn(8) * 0.1


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 8))
if sys.argv[1] == "fsdp":
    for module in (model[0], model):
        fully_shard(module)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
torch.manual_seed(1 + dist.get_rank())
loader = DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(dist.get_rank()))
totals = {"loss": torch.zeros(())}
job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)


@job.step
def train_step(batch):
    loss = (model(batch) - batch).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return loss.detach()


for _ in job.iterate(range(3)):
    for batch in job.iterate(loader):
        totals["loss"] += train_step(batch)
        outcome.log(job.steps_done, totals)
outcome.save(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)
