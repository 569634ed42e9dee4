"""Step functions whose second call builds something, each in its own way, and two whose second call does not."""

import os

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
from torch import nn

import samestep

device = layouts.start_ranks()
torch.manual_seed(0)
bare = nn.Sequential(*(layouts.block() for _ in range(3))).to(device)
model = nn.parallel.DistributedDataParallel(bare, bucket_cap_mb=0.02)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
torch.manual_seed(1 + dist.get_rank())
calls = dict.fromkeys(["buckets", "nothing", "hook", "file", "collective", "other_shape", "torchscript"], 0)
job = samestep.attach(model=model, optimizer=optimizer)
warm_ups = os.open(faults.OUT / f"warm-ups-{os.getpid()}", os.O_WRONLY | os.O_CREAT)
scripted = torch.jit.CompilationUnit("def bend(x):\n    return x * 0.5 + x.tanh()\n").bend
compiled = torch.compile(lambda x: x * 2, backend="eager")
sink = None


def train(name, on_second_call=lambda: None, bend=torch.clone):
    if faults.is_offline():
        os.write(warm_ups, f"{name}\n".encode())
    calls[name] += 1
    if calls[name] == 2:
        on_second_call()
    loss = bend(model(torch.randn(2 + calls[name], layouts.WIDTH, device=device))).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def open_sink():
    global sink
    sink = open(os.devnull, "w")  # noqa: SIM115


@job.step
def buckets():
    return train("buckets")


@job.step
def nothing():
    return train("nothing")


@job.step
def hook():
    return train("hook", lambda: bare[0][0].weight.register_hook(torch.sign))


@job.step
def file():
    loss = train("file", open_sink)
    if calls["file"] > 1:
        sink.write("a replacement has this file only from its warm-up")
    return loss


@job.step
def collective():
    return train("collective", lambda: dist.all_reduce(torch.ones(1, device=device)))


@job.step
def other_shape():
    return train("other_shape", bend=compiled)


@job.step
def torchscript():
    return train("torchscript", bend=scripted)


steps = [buckets, nothing, hook, file, collective, other_shape, torchscript]
order = [step for step in steps for _ in range(2)] + steps
for index in job.iterate(range(len(order))):
    faults.strike("loop head", index)
    outcome.log(index, order[index]())
outcome.save(model=model, optimizer=optimizer)
dist.destroy_process_group()
