"""DDP or FSDP2 with every kind of small state on the simulated GPU. It notes the simulator's counters at each step."""

import json
import sys

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import samestep
from samestep._snapshots import packing
from samestep._worker.gradient_backups import GradientBackups
from samestep._worker.restoring import Restorer

STEPS = 36
FIRST_STEADY_STEP = 20
WIDTH = 512
layout = sys.argv[1]
table_bytes = int(sys.argv[2])
packing._DEVICE_CHUNK_BYTES = int(sys.argv[3])  # so that a small model has many chunks
device = layouts.start_ranks()
torch.manual_seed(0)
hidden = [nn.Linear(WIDTH, WIDTH) for _ in range(8)]
layers = nn.Sequential(nn.Linear(8, WIDTH), *hidden, nn.Dropout(0.1), nn.Linear(WIDTH, 8), nn.BatchNorm1d(8))
layers.register_buffer("table", torch.rand(table_bytes // 4), persistent=False)  # constant, like a rotary cache
layers.to(device)
if layout == "ddp":
    model = nn.parallel.DistributedDataParallel(layers)
else:
    for layer in hidden:
        fully_shard(layer)
    model = fully_shard(layers)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cuda", growth_interval=3)
totals = {"loss": torch.zeros((), device=device)}
job = samestep.attach(model=model, optimizer=optimizer, scaler=scaler, totals=totals)
side_stream = torch.cuda.Stream(device)
side_group = dist.new_group()
open_group = dist.new_group()
cpu_group = dist.new_group(backend="gloo")
torch.manual_seed(1 + dist.get_rank())
read_counters = sys.modules["_simgpu"].counters
install = Restorer.install
write_gradients = GradientBackups.write


def install_and_count(*args):
    outcome.measured("counters")["before the copy"] = read_counters()
    install(*args)
    outcome.measured("counters")["after the copy"] = read_counters()


def write_gradients_and_count(backups, *args):
    """The scaler changes the gradients after the backward pass. How many were copied by then is up to a thread."""
    early = [chunk for label in backups._sent.values() for chunk in label.chunks]
    final = write_gradients(backups, *args)
    outcome.measured("outdated_bytes")[job.steps_done] = sum(
        chunk.nbytes for chunk in early if chunk not in final.chunks
    )
    return final


Restorer.install = install_and_count
GradientBackups.write = write_gradients_and_count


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
    faults.strike("backward", job.steps_done)
    on_side, left_open, work = start_collectives(loss)
    scaler.step(optimizer)
    outcome.measured("finished_at_update")[job.steps_done] = [side_stream.query(), work.is_completed()]
    scaler.update()
    optimizer.zero_grad()
    work.wait()
    torch.cuda.current_stream().wait_stream(side_stream)
    totals["loss"] += loss.detach()
    return loss.detach(), on_side + left_open


for step in job.iterate(range(STEPS)):
    outcome.measured("counters")[step] = read_counters()
    outcome.measured("peak_bytes")[step - 1] = torch.accelerator.max_memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    if step >= FIRST_STEADY_STEP:  # so that no rank sends this step's backup before its holder has read the counters
        dist.all_reduce(torch.zeros(()), group=cpu_group)
    faults.strike("loop head", step)
    loss, total = train_step(torch.randn(4, 8, device=device))
    outcome.log(step, loss, total)
outcome.save(model=model, optimizer=optimizer, scaler=scaler, totals=totals)
weight_bytes = sum(layouts.local(param).nbytes for param in model.parameters())
notes = {
    "counters": outcome.measured("counters"),
    "peak bytes": outcome.measured("peak_bytes"),
    "outdated bytes": outcome.measured("outdated_bytes"),
    "weight bytes": weight_bytes,
    "finished at the update": outcome.measured("finished_at_update"),
}
(faults.OUT / f"waits-{faults.RANK}.json").write_text(json.dumps(notes))
dist.destroy_process_group()
