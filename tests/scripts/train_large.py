"""A step that costs little, on weights of a given size: `train_large.py ddp|own|trained MEBIBYTES STEPS`."""

import sys

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

layout = sys.argv[1]
rows = int(sys.argv[2]) * 256
steps = int(sys.argv[3])
dist.init_process_group("gloo")
torch.manual_seed(0 if layout == "ddp" else dist.get_rank())
model = torch.nn.Sequential(torch.nn.Embedding(rows // 2, 1024), torch.nn.Linear(1024, 4))
model.register_parameter("frozen", torch.nn.Parameter(torch.randn(rows // 2, 1024), requires_grad=False))
model[0].weight.requires_grad = layout == "trained"
model = torch.nn.parallel.DistributedDataParallel(model) if layout == "ddp" else model
optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(step):
    loss = model(torch.tensor([step, dist.get_rank()])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for step in job.iterate(range(steps)):
    faults.strike("loop head", job.steps_done)
    outcome.log(step, train_step(step))
outcome.save(model=model, optimizer=optimizer)
