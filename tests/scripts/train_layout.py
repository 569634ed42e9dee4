"""Trains in the given layout, and offers every moment of a job to `faults`."""

import itertools
import sys

import faults
import layouts
import outcome
import torch
import torch.distributed as dist

import samestep

STEPS_IN_EPOCH = 4
layout, *options = sys.argv[1].split(":")
epochs = int(sys.argv[2])
faults.strike("before groups")
device = layouts.start_ranks(binds_device="device_id" in options)
faults.strike("set-up")
faults.strike("spare set-up")
setup = layouts.build(layout, device, options)
model = setup.module
optimizer = setup.optimizer
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
totals = {"loss": 0.0, "evaluations": []}
torch.manual_seed(100 + setup.data_shard)
scaler = torch.amp.GradScaler(device.type, growth_interval=3) if "scaler" in options else None
job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals, scaler=scaler)
faults.watch_inner_moments(job)
if not layout.startswith("compiled"):
    blocks = [module for module in model.modules() if isinstance(module, torch.nn.GELU)]
    blocks[1].register_forward_hook(
        lambda *_: faults.strike("forward", job.steps_done) if torch.is_grad_enabled() else None
    )
    blocks[1].register_full_backward_hook(lambda *_: faults.strike("backward", job.steps_done))
optimizer.register_step_post_hook(lambda *_: faults.strike("update", job.steps_done))
getattr(optimizer, "optim", optimizer).register_step_post_hook(lambda *_: faults.strike("update", job.steps_done))


@job.step
def train_step(batch):
    faults.strike("spare warm-up")
    batch.mul_(0.5)
    loss = setup.loss(batch)
    faults.strike("forward", job.steps_done)
    if scaler:
        overflows = job.steps_done % 8 == 0 and job.steps_done > 0  # the scaler then skips the update
        setup.backward(scaler.scale(loss * (float("inf") if overflows else 1.0)))
    else:
        setup.backward(loss)
    faults.strike("backward", job.steps_done)
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    faults.strike("tail", job.steps_done)
    return loss.detach()


@job.protect
def evaluate():
    model.eval()
    total = torch.zeros((), device=device)
    with torch.no_grad():
        for index in range(3):
            total += setup.loss(torch.full((layouts.BATCH, layouts.WIDTH), index - 1.0, device=device))
            if index == 1:
                faults.strike("protected", job.steps_done)
    dist.all_reduce(total)
    model.train()
    return total.item()


for epoch in job.iterate(range(epochs)):
    seed = [epoch * 1000 if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(seed)
    generator = torch.Generator().manual_seed(seed[0] + setup.data_shard)
    batches = (torch.randn(layouts.BATCH, layouts.WIDTH, generator=generator) for _ in itertools.count())
    for batch in job.iterate(itertools.islice(batches, STEPS_IN_EPOCH)):
        if not faults.is_offline():
            outcome.announce()
        faults.strike("loop head", job.steps_done)
        loss = train_step(batch.to(device))
        step = job.steps_done - 1
        faults.strike("before mean", step)
        mean = loss.clone()
        dist.all_reduce(mean)
        faults.strike("after mean", step)
        totals["loss"] += mean.item()
        outcome.log(step, loss, mean)
    totals["evaluations"].append(evaluate())
    outcome.log(f"epoch {epoch}", loss, totals)
    if (faults.OUT / "last-epoch").exists() and epoch >= int((faults.OUT / "last-epoch").read_text()):
        break  # how a soak ends its job

faults.strike("before saving")
scaled = {"scaler": scaler} if scaler else {}
outcome.save(model=model, optimizer=optimizer, scheduler=scheduler, totals=totals, steps=job.steps_done, **scaled)
dist.barrier()
faults.strike("end")
dist.destroy_process_group()
