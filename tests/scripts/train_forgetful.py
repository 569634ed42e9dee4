"""DDP with state that no one can carry, and replacements that can't live. The environment says which."""

import os
import sys
import time

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

steps = int(sys.argv[1])
EPOCH_STEPS = 4
LOST_FROM = int(os.environ.get("LOST_FROM", steps))  # the steps in which the update depends on the process's age
LOST_UNTIL = int(os.environ.get("LOST_UNTIL", steps))
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 16))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
torch.manual_seed(1 + dist.get_rank())
job = samestep.attach(model=model, optimizer=optimizer)


def count_in_the_kernel():
    """The offset of a file that belongs to this process."""
    return os.lseek(counter, 1, os.SEEK_CUR)


counter = os.open(sys.executable, os.O_RDONLY)


def evaluate_for_long():
    until = time.monotonic() + float(os.environ["BUSY_S"])
    with torch.no_grad():
        while time.monotonic() < until:
            layers(torch.ones(64, 16))


def save_slowly():
    until = time.monotonic() + float(os.environ["BUSY_S"])
    with open(os.devnull, "wb", buffering=0) as file:
        while time.monotonic() < until:
            file.write(bytes(4096))
            time.sleep(0.1)


def loop_for_ever():
    while True:
        pass


def flip():
    layers[0].weight.data.view(torch.int32).view(-1)[-7] ^= 1 << 21


faults.ACTIONS |= {"evaluate": evaluate_for_long, "save": save_slowly, "spin": loop_for_ever, "flip": flip}


@job.step
def train_step(batch):
    loss = model(batch).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    age = count_in_the_kernel()
    if LOST_FROM <= job.steps_done < LOST_UNTIL:
        torch.nn.utils.clip_grad_value_(model.parameters(), 1e-4 * age)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@job.protect
def evaluate():
    total = layers(torch.ones(1, 16)).sum().detach()
    dist.all_reduce(total)
    return total


for epoch in job.iterate(range(steps // EPOCH_STEPS)):
    for step in job.iterate(range(epoch * EPOCH_STEPS, (epoch + 1) * EPOCH_STEPS)):
        faults.strike("loop head", step)
        if "CRASHES" in os.environ and samestep.is_replacement() and os.lseek(counter, 0, os.SEEK_CUR) >= 4:
            faults.ACTIONS["crash"]()
        outcome.log(step, train_step(torch.randn(8, 16)))
    evaluate()
outcome.save(model=model, optimizer=optimizer)
print("the script's own last line")
