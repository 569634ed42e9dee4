"""Trains for 24 steps, and hangs in the ways that the plan asks for."""

import ctypes
import re
import threading
import time

import faults
import outcome
import torch
import torch.distributed as dist

import samestep


def wait_for_good():
    threading.Event().wait()


def backtrack_with_the_gil():
    re.fullmatch(r"(a+)+b", "a" * 100)


def sleep_with_the_gil():
    ctypes.PyDLL(None).pause()
    (faults.OUT / "interrupted").touch()


def wait_for_data():
    while not (faults.OUT / "data").exists():
        time.sleep(0.05)


def wait_for_a_message():
    dist.recv(torch.zeros(1), (faults.RANK + 1) % dist.get_world_size())


for action in (wait_for_good, backtrack_with_the_gil, sleep_with_the_gil, wait_for_data, wait_for_a_message):
    faults.ACTIONS[action.__name__] = action

dist.init_process_group("gloo")
pair = dist.new_group([0, 1])
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.AdamW(model.parameters())
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(value):
    loss = model(torch.full([4], float(value + faults.RANK))).square().sum()
    if faults.RANK < 2:
        dist.broadcast(torch.zeros(1), 0, group=pair)
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for value in job.iterate(range(24)):
    faults.strike("loop head", job.steps_done)
    outcome.log(value, train_step(value))
outcome.save(model=model, optimizer=optimizer)
