"""DDP with collectives in other threads: metrics from a queue, a sum that the step waits for, and `async_save`."""

import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import samestep

STEPS = 24
BACKLOG = range(20, 22)  # the metrics of these steps are held back until the next has ended
SAVES = (8, 10, 12, 14, 16, STEPS - 1)

device = layouts.start_ranks()
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for_metrics = dist.new_group()
for_steps = dist.new_group()
for_saves = dist.new_group(backend="gloo")
job = samestep.attach(model=model, optimizer=optimizer)
items = queue.Queue()
executor = ThreadPoolExecutor(1)
saves = {}


def total(value, group):
    tensor = torch.full((), float(value + 100 * rank), device=device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def await_step(step):
    """A failure ends it too, so that the thread gets to its collective."""
    while job.steps_done <= step and not (faults.driver() and faults.driver().pool.is_aborted):
        time.sleep(0.01)


def add_up_metrics():
    while (step := items.get()) is not None:
        if step in BACKLOG:
            await_step(BACKLOG.stop)
        sums = [total(step, for_metrics), total(-step, for_metrics)]
        with open(faults.OUT / f"metrics-{rank}.jsonl", "a") as file:
            print(json.dumps([step, sums]), file=file)
        items.task_done()


class SlowDisk(dcp.FileSystemWriter):
    def __init__(self, step):
        super().__init__(faults.OUT / f"save-{step}")
        self.step = step

    def write_data(self, plan, planner):
        if self.step == STEPS - 1:
            time.sleep(0.5)  # the script does not wait for this one
        else:
            await_step(self.step + 1)
        return super().write_data(plan, planner)


def start_save(step):
    for pending in saves.values():
        pending.result()
    kind = AsyncCheckpointerType.PROCESS if step >= 14 and faults.driver() else AsyncCheckpointerType.THREAD
    state = {"weight": model.module.weight.detach().cpu(), f"of rank {rank}": torch.tensor(step)}
    options = {"process_group": for_saves, "async_checkpointer_type": kind}
    saves[step] = dcp.async_save(state, storage_writer=SlowDisk(step), **options)


@job.protect
def start_protected_save(step):
    faults.strike("protected", step)
    start_save(step)
    faults.strike("protected save", step)


@job.step
def train_step(step):
    faults.strike("forward", step)
    scale = executor.submit(total, step, for_steps).result()
    loss = model(torch.full((2, 4), scale / 1000, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


thread = threading.Thread(target=add_up_metrics)
thread.start()
for step in job.iterate(range(STEPS)):
    loss = train_step(step)
    faults.strike("before metrics", step)
    items.put(step)
    if step not in BACKLOG:
        items.join()
    faults.strike("after metrics", step)
    if step in SAVES:
        (start_protected_save if step == 12 else start_save)(step)
        faults.strike("saving", step)
    outcome.log(step, loss)
items.put(None)
thread.join()
if not faults.driver():
    saves[STEPS - 1].result()
outcome.save(model=model, optimizer=optimizer)
