"""The example's GPT under DDP until told to stop, timing the replicas' checksums."""

import itertools
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import samestep
from samestep._worker.replica_check import ReplicaCheck

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_gpt

WARM_UP_STEPS = 20  # until then most steps compare everything
batch = int(sys.argv[1])
rest_s = float(sys.argv[2])
out = Path(os.environ["OUT"])
cost = Counter()


def timed(name, native):
    def call(*arguments):
        began = time.perf_counter()
        result = native(*arguments)
        cost.update({name: time.perf_counter() - began, f"{name}s": 1})
        return result

    return call


for name, method in (("survey", "full_checksum"), ("sample", "sample_checksum")):
    setattr(ReplicaCheck, method, timed(name, getattr(ReplicaCheck, method)))
device = train_gpt.start_ranks()
model = train_gpt.parallelize(train_gpt.GPT(128, 4, 64).to(device), "ddp", device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def train_step(text):
    train_gpt.next_byte_loss(model, text).backward()
    optimizer.step()
    optimizer.zero_grad()


began = time.perf_counter()
for step in job.iterate(itertools.count()):
    if step == WARM_UP_STEPS:
        cost = Counter(surveys=0, survey=0)
        began = time.perf_counter()
    train_step(torch.randint(256, (batch, 65), device=device))
    time.sleep(rest_s)
    stop = torch.tensor(float((out / "stop").exists()), device=device)
    dist.all_reduce(stop)
    if stop:
        break
(out / f"cost-{dist.get_rank()}.json").write_text(json.dumps({**cost, "training_s": time.perf_counter() - began}))
