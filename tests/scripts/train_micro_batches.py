"""The marked function is one micro-batch: under Accelerate's accumulate(), or by hand under DDP or FSDP."""

import sys
from contextlib import nullcontext

import faults
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import samestep

kind, size, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.Linear(8, 2048), nn.Linear(2048, 8))
model.register_buffer("frequencies", torch.rand(8))
loader = torch.utils.data.DataLoader(torch.randn(count * 12, 8), batch_size=4, shuffle=kind == "accelerate")
accelerator = None
if kind == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=size)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
else:
    dist.init_process_group("gloo")
    if kind == "fsdp":
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[4], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
job = samestep.attach(accelerator=accelerator, model=model, optimizer=optimizer)


def strike(moment):
    faults.strike(moment, job.steps_done)


def accumulating(is_last):
    if accelerator:
        return accelerator.accumulate(model)
    if kind == "fsdp":
        model.set_requires_gradient_sync(is_last)
    return nullcontext() if is_last or kind == "fsdp" else model.no_sync()


@job.step
def micro_step(x):
    is_last = index % size == size - 1  # a global, which does not exist yet when a replacement warms up
    with accumulating(is_last):
        strike("forward")
        loss = (model(x + faults.RANK) - x).square().mean()
        accelerator.backward(loss) if accelerator else loss.backward()
        strike("backward")
        if is_last or accelerator:
            optimizer.step()
            optimizer.zero_grad()
        strike("tail")
    return loss.detach()


for epoch in job.iterate(range(2 if accelerator else 1)):
    for index, x in job.iterate(zip(range(count), loader, strict=False)):
        outcome.log(f"{epoch} {index}", micro_step(x))
        faults.strike("between", job.steps_done - 1)
outcome.save(model=model, optimizer=getattr(optimizer, "optimizer", optimizer))
