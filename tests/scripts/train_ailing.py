"""DDP on workers that the test can slow down, and whose bits it can flip."""

import json
import os
import sys
import time

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

steps = int(sys.argv[1])
work_s = float(os.environ.get("WORK_S", 0))
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(1 + dist.get_rank())
job = samestep.attach(model=model, optimizer=optimizer)


def flip(tensor):
    tensor.data.view(torch.int32).view(-1)[-7] ^= 1 << 21


faults.ACTIONS["flip a weight"] = lambda: flip(layers[0].weight)
faults.ACTIONS["flip a moment"] = lambda: flip(optimizer.state[layers[2].weight]["exp_avg"])


def slowness():
    """Slow hardware stays behind when a rank moves, and a rank's own extra work goes with it."""
    path = faults.OUT / "slow.json"
    factors = json.loads(path.read_text()) if path.exists() else {}
    return factors.get(f"pid {os.getpid()}", 1) * factors.get(f"rank {faults.RANK}", 1)


@job.step
def train_step(batch):
    time.sleep(work_s * slowness())  # a GPU at work
    loss = model(batch).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for step in job.iterate(range(steps)):
    faults.strike("loop head", step)
    outcome.log(step, train_step(torch.randn(8, 64)))
    if (faults.OUT / "last-step").exists() and step >= int((faults.OUT / "last-step").read_text()):
        break
outcome.save(model=model, optimizer=optimizer)
