"""The example's GPT on random bytes, written as each arm of a benchmark needs it."""

import argparse
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # the optimizer would, and it counts as Python starting
import torch.distributed as dist

import samestep
from benchmarks import probe

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_gpt

parser = argparse.ArgumentParser()
parser.add_argument("--layout", default="ddp")
parser.add_argument("--steps", type=int)
parser.add_argument("--batch", type=int, default=14)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--frozen-mb", type=int, default=0, help="adds that many megabytes of weights that don't train")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--save-at", type=int, nargs="*", default=[])
options = parser.parse_args()

probe.timing(dist, "init_process_group", "regroup")
device = train_gpt.start_ranks(os.environ.get("DEVICE", "auto"))
torch.manual_seed(0)
bare = train_gpt.GPT(options.width, options.layers, 64).to(device)
if options.frozen_mb:
    bare.frozen = torch.nn.Parameter(torch.ones(options.frozen_mb * 250_000, device=device), requires_grad=False)
for block in bare.blocks if options.compile else []:
    block.compile()
model = bare if probe.ARM == "torchft" else train_gpt.parallelize(bare, options.layout, device)
stepper = optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
text = torch.randint(256, (64, options.batch, 65), generator=torch.Generator().manual_seed(probe.RANK))


def state():
    return {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved):
    bare.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def train_step(batch):
    stepper.zero_grad()
    loss = train_gpt.next_byte_loss(model, batch.to(device))
    loss.backward()
    stepper.step()
    return loss.item()


def train_with_checkpoints():
    first = 0
    checkpoint = probe.OUT / "checkpoint.pt"
    probe.timing(torch, "load", "copy")
    if checkpoint.exists():
        load(saved := torch.load(checkpoint))
        first = saved["step"]
        torch.set_rng_state(saved["random"])  # the same on every rank here
    for step in range(first, options.steps):
        train_step(text[step % len(text)])
        if step + 1 in options.save_at and probe.RANK == 0:
            torch.save({**state(), "step": step + 1, "random": torch.get_rng_state()}, probe.OUT / "draft.pt")
            (probe.OUT / "draft.pt").replace(checkpoint)
        probe.step_done(step + 1)


def train_with_torchft():
    global model, stepper
    import torchft

    probe.time_torchft()
    group = (torchft.ProcessGroupGloo if device.type == "cpu" else torchft.ProcessGroupNCCL)(timedelta(seconds=2))
    manager = torchft.Manager(group, load, state, int(os.environ["REPLICAS"]), replica_id=f"replica{probe.RANK}")
    model = torchft.DistributedDataParallel(manager, bare)
    stepper = torchft.Optimizer(manager, optimizer)
    while (step := manager.current_step()) < options.steps:
        train_step(text[step % len(text)])
        if manager.current_step() > step:
            probe.step_done(manager.current_step())


def train_with_samestep():
    if probe.ARM == "counted":
        from benchmarks import own_time

        own_time.install()
    job = samestep.attach(model=model, optimizer=optimizer)
    marked = job.step(train_step)
    for step in job.iterate(range(options.steps)):
        marked(text[step % len(text)])
        probe.step_done(step + 1)
        if probe.ARM == "counted" and step + 1 == probe.TURN_STEPS:
            own_time.restart()
    if probe.ARM == "counted":
        own_time.save(probe.OUT / f"own-{probe.RANK}", options.steps - probe.TURN_STEPS)


loops = {"torchft": train_with_torchft} | dict.fromkeys(["samestep", "counted", "uncaptured"], train_with_samestep)
loops.get(probe.ARM, train_with_checkpoints)()
probe.save_digest([bare], [optimizer])
dist.destroy_process_group()
