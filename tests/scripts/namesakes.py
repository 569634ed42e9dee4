"""Two models whose steps have one name, and waits with a timeout."""

import time
from datetime import timedelta

import faults
import torch
import torch.distributed as dist
from outcome import log, save
from torch import nn

import samestep

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth))) for depth in (3, 5)]
models = [nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.001) for module in layers]
optimizers = [torch.optim.Adam(model.parameters()) for model in models]
job = samestep.attach(models=models, optimizers=optimizers)
torch.manual_seed(faults.RANK)


def make_step(model, optimizer):
    @job.step
    def step():
        faults.strike("forward", job.steps_done)
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def wait_for_late_peer(name, issue):
    """Rank 1 issues its half only once rank 0's wait has timed out."""
    timed_out = faults.OUT / f"timed-out-{name}"
    while faults.RANK and not timed_out.exists():
        time.sleep(0.01)
    work = issue()
    if faults.RANK == 0:
        try:
            work.wait(timedelta(milliseconds=50))
        except RuntimeError:
            timed_out.touch()
    work.wait(timedelta(minutes=5))


steps = [make_step(*pair) for pair in zip(models, optimizers, strict=True)]
for turn in job.iterate(range(8)):
    for step in steps:
        step()
    log(turn, models)

total = torch.ones(1)
wait_for_late_peer("all_reduce", lambda: dist.all_reduce(total, async_op=True))
if faults.driver() and faults.RANK < 2:  # under torchrun, gloo closes the connection of a receive that times out
    wait_for_late_peer("recv", lambda: dist.isend(total * 2, 0) if faults.RANK else dist.irecv(total, 1))
    assert faults.RANK or total == 2 * dist.get_world_size()
save(models=models, optimizers=optimizers)
dist.destroy_process_group()
