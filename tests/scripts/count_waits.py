"""DDP with every kind of small state on the simulated GPU. It notes the simulator's counters at each step."""

import json
import sys

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
from torch import nn

import samestep

STEPS = 36
device = layouts.start_ranks()
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 8), nn.BatchNorm1d(8))
layers.register_buffer("table", torch.rand(int(sys.argv[1])), persistent=False)
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cuda", growth_interval=3)
totals = {"loss": torch.zeros((), device=device)}
job = samestep.attach(model=model, optimizer=optimizer, scaler=scaler, totals=totals)
side_stream = torch.cuda.Stream(device)
side_group = dist.new_group()
open_group = dist.new_group()
torch.manual_seed(1 + dist.get_rank())
finished_at_update = {}


def start_collectives(loss):
    """Nothing that the update needs waits for these: one is on another stream, and the other is left open."""
    on_side = loss.detach().clone()
    left_open = loss.detach().clone()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        dist.all_reduce(on_side, group=side_group)
    return on_side, left_open, dist.all_reduce(left_open, group=open_group, async_op=True)


@job.step
def train_step(batch):
    output = model(batch) * layers.table[:8]
    error = (output - batch).square().mean()
    penalty = output.abs().mean()
    loss = error + penalty
    scaler.scale(loss).backward()
    on_side, left_open, work = start_collectives(loss)
    scaler.step(optimizer)
    finished_at_update[job.steps_done] = [side_stream.query(), work.is_completed()]
    scaler.update()
    optimizer.zero_grad()
    work.wait()
    torch.cuda.current_stream().wait_stream(side_stream)
    totals["loss"] += loss.detach()
    return loss.detach(), on_side + left_open


counters = {}
for step in job.iterate(range(STEPS)):
    counters[step] = sys.modules["_simgpu"].counters()
    faults.strike("loop head", step)
    loss, total = train_step(torch.randn(4, 8, device=device))
    outcome.log(step, loss, total)
outcome.save(model=model, optimizer=optimizer, scaler=scaler, totals=totals)
notes = {"counters": counters, "finished at the update": finished_at_update}
(faults.OUT / f"waits-{faults.RANK}.json").write_text(json.dumps(notes))
dist.destroy_process_group()
