"""At the steps in $TURNS, two ranks fail 1 ms apart. All test hosts share the monotonic clock, which is the truth."""

import json
import os
import time
from contextlib import suppress

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

TURNS = json.loads(os.environ.get("TURNS", "{}"))  # by step: the action, and the two ranks in their order

dist.init_process_group("gloo")
outcome.announce()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
job = samestep.attach(model=model, optimizer=optimizer)


def fail_in_turn(step, action, *ranks):
    start_ns = torch.tensor(time.monotonic_ns() + 300_000_000)
    dist.all_reduce(start_ns, dist.ReduceOp.MAX)
    mark = faults.OUT / f"turn-{step}-{faults.RANK}"
    if faults.RANK in ranks and not (mark.exists() or faults.is_offline()):
        place = ranks.index(faults.RANK)
        due_ns = int(start_ns) + place * 1_000_000
        mark.write_text(str(due_ns))
        with suppress(PermissionError):  # on time, however busy the machine is
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1 + place))
        time.sleep(max(0, due_ns - time.monotonic_ns()) / 1e9)
        faults.ACTIONS[action]()


@job.step
def train_step(value):
    if turn := TURNS.get(str(job.steps_done)):
        fail_in_turn(job.steps_done, *turn)
    model(torch.full((2,), float(value + faults.RANK))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


for value in job.iterate(range(24)):
    train_step(value)
    before_ns = time.time_ns()
    print("step", value, "after", before_ns)
    print("until", time.time_ns())
outcome.save(model=model, optimizer=optimizer)
