"""Keeps the best weights in a variable, and uses them and the last batch after its loop."""

import copy

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300))
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
torch.manual_seed(1 + dist.get_rank())
job = samestep.attach(model=model, optimizer=optimizer)
noise = torch.zeros(400, 300)
positive = 0


@job.step
def step(batch):
    global noise, positive
    outputs = model(batch + noise[:100])
    noise = torch.randn(400, 300)
    outputs.square().mean().backward()
    faults.strike("backward", job.steps_done)
    optimizer.step()
    faults.strike("tail", job.steps_done)
    optimizer.zero_grad()
    positive += int((outputs > 0).sum())  # which can't be computed again after the update


@job.protect
def evaluate(number, batch):
    loss = model.module(batch).detach().sum()
    faults.strike("evaluation", number)
    dist.all_reduce(loss)
    return loss


for index in job.iterate(range(12)):
    batch = torch.randn(100, 300)
    step(batch)
    if index in (2, 5):
        best = copy.deepcopy(model.state_dict())
faults.strike("loop end")
for number in range(2):
    outcome.log(number, evaluate(number, batch))
model.load_state_dict(best)
outcome.save(model=model, optimizer=optimizer, batch=batch)
