"""Each group's first collective is a barrier, which has no tensor to say what GPU it is for."""

import os
import sys

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

is_bound = sys.argv[1] == "bound"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) + is_bound)
dist.init_process_group("nccl", device_id=device if is_bound else None)
dist.barrier()
upper = dist.new_group([1, 2])
count = torch.zeros((), device=device)
job = samestep.attach(count=count)
add_one = job.step(lambda: count.add_(1))
for step in job.iterate(range(6)):
    faults.strike("loop head", step)
    add_one()
    if dist.get_rank() > 0:
        dist.barrier(upper)
outcome.save(count=count)
