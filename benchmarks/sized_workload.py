"""A job with a given amount of state on each rank, whose layers sleep in place of a GPU's work."""

import argparse
import json
import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import samestep

LAYERS = 32
BYTES_FOR_A_PARAMETER = 12  # its weight and Adam's two moments

parser = argparse.ArgumentParser()
parser.add_argument("layout", choices=["ddp", "fsdp", "own"], help="own: each rank has other weights, as experts do")
parser.add_argument("megabytes", type=float, help="of weights and optimizer state, on each rank")
parser.add_argument("steps", type=int)
parser.add_argument("--sleep", type=float, default=0, help="seconds in each step")
parser.add_argument("--clip", action="store_true", help="changes every gradient after the backward pass")
parser.add_argument("--kill-at", type=int, help="rank 1 is killed in this step")
parser.add_argument("--time-sends", action="store_true", help="rank 0 ends by sending its state to rank 1")
options = parser.parse_args()
out = Path(os.environ["OUT"])


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden):
        time.sleep(options.sleep / 3 / LAYERS)
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * options.sleep / 3 / LAYERS)
        return gradient


class Layer(torch.nn.Linear):
    def forward(self, hidden):
        return Work.apply(super().forward(hidden).tanh())


dist.init_process_group("gloo")
rank = dist.get_rank()
shards = dist.get_world_size() if options.layout == "fsdp" else 1
width = round(math.sqrt(options.megabytes * 1e6 * shards / BYTES_FOR_A_PARAMETER / LAYERS) / shards) * shards
torch.manual_seed(rank if options.layout == "own" else 0)
model = torch.nn.Sequential()
for _ in range(LAYERS):
    layer = Layer(width, width, bias=False)
    model.append(fully_shard(layer) if options.layout == "fsdp" else layer)
if options.layout == "fsdp":
    fully_shard(model)
if options.layout == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(step):
    loss = model(torch.full((2, width), 1.0 + step + rank)).square().mean()
    if rank == 1 and job.steps_done == options.kill_at and not (out / "killed").exists():
        (out / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    if options.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-12)
    dist.all_reduce(loss.detach())
    optimizer.step()
    optimizer.zero_grad()


def time_sends():
    tensors = [tensor for param in model.parameters() for tensor in (param, *optimizer.state[param].values())]
    tensors = [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach() for tensor in tensors]
    tensors = [tensor for tensor in tensors if tensor.dim()]
    dist.barrier()
    began_at = time.monotonic()
    for work in [dist.isend(tensor, 1) if rank == 0 else dist.irecv(tensor, 0) for tensor in tensors]:
        work.wait()
    return sum(tensor.nbytes for tensor in tensors) / (time.monotonic() - began_at)


ends = []
for step in job.iterate(range(options.steps)):
    train_step(step)
    ends.append(time.monotonic())
rates = [time_sends() for _ in range(3 if options.time_sends else 0)]
(out / f"result-{rank}.json").write_text(json.dumps({"ends": ends, "rates": rates}))
