"""A marked script that starts its own ranks, and attaches before they have a group."""

import os
import sys

import torch
import torch.distributed as dist

import samestep


def train(rank, ranks):
    job = samestep.attach(model=torch.nn.Linear(1, 1))
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{ranks}", rank=rank, world_size=ranks)
    for _ in job.iterate(range(3)):
        job.step(dist.barrier)()
    dist.destroy_process_group()


if __name__ == "__main__":
    for ranks in (1, 2):
        print(f"ranks: {ranks}", file=sys.stderr, flush=True)
        torch.multiprocessing.start_processes(train, (ranks,), ranks, start_method="fork")
