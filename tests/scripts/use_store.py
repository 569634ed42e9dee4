"""DDP on one rank for each node, whose ranks talk through the job's store by three kinds of client."""

import os

import faults
import layouts
import outcome
import torch
import torch.distributed as dist

import samestep

layouts.start_ranks()
rank = dist.get_rank()
peer = 1 - rank
default = dist.distributed_c10d._get_default_store()
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
own = dist.TCPStore(*address, is_master=False)
prefixed = dist.PrefixStore("mine", own)
default.set(f"name of {rank}", f"rank {rank}")
greeting = default.get(f"name of {peer}")
if rank == 0:
    own.set("latest", "none")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(step):
    faults.strike("forward", step)
    prefixed.set(f"scale {step} of {rank}", str(step + rank))
    scale = int(prefixed.get(f"scale {step} of {peer}"))
    model(torch.full((2, 4), scale / 10)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for step in job.iterate(range(12)):
    train_step(step)
    faults.strike("between", step)
    default.set(f"step {step} of {rank}", str(step))
    default.wait([f"step {step} of {peer}"])
    own.add("count", 1 + rank)
    if step == 2 + rank:
        own.set("latest", f"from {rank}")
    if step == 1 and rank == 1:
        own.set("brief", "x")
    if step == 2 and rank == 0:
        own.delete_key("brief")
    dist.monitored_barrier()
    outcome.log(step, dist.TCPStore(*address).add("count", 0))

old_keys = [default.get(f"step 0 of {each}") for each in range(2)]
outcome.save(model=model, keys=[greeting, old_keys, own.get("latest"), own.check(["brief"])])
dist.barrier()
