"""Many short epochs in a `while` loop. At the steps in MEASURE_AT, each rank notes the size of all that could grow."""

import gc
import json
import os
import sys
import threading

import faults
import outcome
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import samestep

STEPS = int(sys.argv[1])
MEASURE_AT = [int(step) for step in os.environ.get("MEASURE_AT", "").split()]

dist.init_process_group("gloo")
outcome.announce()
torch.manual_seed(0)
data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=2, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
store = dist.distributed_c10d._get_default_store()
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(inputs, targets, weight):
    faults.strike("forward", job.steps_done)
    loss = weight * (model(inputs) - targets).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def measure(step):
    gc.collect()
    driver = faults.driver()
    sizes = {
        "objects": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "replay log events": len(driver.attached.replay_log.events),
        "snapshot bytes": sum(map(len, driver.attached.replay_log.frames())),
        "set-up log bytes": driver.snapshot_store.setup_log_file.size(),
        "store keys": store.num_keys(),
    }
    (faults.OUT / f"sizes-{faults.RANK}-{step}.json").write_text(json.dumps(sizes))


epoch = 0
weight = 1.0
losses = torch.zeros(())
while job.steps_done < STEPS:
    sampler.set_epoch(epoch)
    for inputs, targets in job.iterate(loader):
        losses += train_step(inputs, targets, weight)
        store.set(f"step of {faults.RANK}", str(job.steps_done))
        if job.steps_done in MEASURE_AT and not faults.is_offline():
            measure(job.steps_done)
    dist.all_reduce(losses)
    weight = 1 / (1 + losses.item() / 100)
    losses = torch.zeros(())
    epoch += 1
    faults.strike("between epochs", job.steps_done)
outcome.save(model=model, optimizer=optimizer, epoch=epoch, weight=weight)
