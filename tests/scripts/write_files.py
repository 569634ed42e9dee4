"""Writes files in its set-up, at its loops' heads and between its loops, with no care for replacements."""

import json
import os
import random
import tempfile
from os import replace
from pathlib import Path
from shutil import rmtree

import samestep

random.seed(1)
RANK = int(os.environ["RANK"])


def make_folder():
    random.random()
    return tempfile.mkdtemp(prefix=f"rank{RANK}-", dir=".")


folder = Path(samestep.once("folder", make_folder), "files")  # before torch is imported

import faults  # noqa: E402
import outcome  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from safetensors.torch import save_file  # noqa: E402


def agree_on_name():
    names = [os.urandom(4).hex()]
    dist.broadcast_object_list(names)
    return names[0]


dist.init_process_group("gloo")
outcome.announce()
name = samestep.once("name", agree_on_name)
faults.strike("set-up")
rmtree(folder, ignore_errors=True)
folder.mkdir()
log = open(folder / "log.txt", "w")  # noqa: SIM115
print("step loss", file=log, flush=True)
(folder / "best.json").write_text("null")
torch.manual_seed(random.randrange(1000))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step():
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    faults.strike("forward", job.steps_done)
    loss.backward()
    optimizer.step()
    return loss.item()


def train(stage):
    for epoch in job.iterate(range(2)):
        print("epoch", epoch, file=log, flush=True)
        torch.save(model.state_dict(), folder / "draft")
        replace(folder / "draft", folder / f"head-{stage}-{epoch}.pt")
        for _ in job.iterate(range(4)):
            loss = train_step()
            print(job.steps_done, loss, file=log, flush=True)
            (folder / "best.json").write_text(json.dumps(loss))
            faults.strike("loop head", job.steps_done)


train(1)
torch.save(model.state_dict(), folder / "stage-1.pt")
save_file(model.state_dict(), folder / "stage-1.safetensors")
with open(folder / "notes.txt", "a") as notes:
    print("stage 1 ended with", model.module.bias.tolist(), file=notes)
first_stage = torch.load(folder / "stage-1.pt")
train(2)
outcome.log("end", first_stage)
outcome.save(model=model, optimizer=optimizer)
(faults.OUT / f"name-{RANK}").write_text(name)
