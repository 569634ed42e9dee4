"""DDP as anyone would write it, with no line of ours.

It goes round until the test lets it end, and each round trains from the same seed, so any round must give the oracle's
bits. Files in OUT tell it what to do.
"""

import multiprocessing
import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from faults import OUT, RANK
from outcome import describe, save
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 2

dist.init_process_group("gloo", timeout=timedelta(seconds=300))
SIZE = dist.get_world_size()
halves = [dist.new_group(list(range(first, SIZE, 2))) for first in (0, 1)]
dist.destroy_process_group(dist.new_group())
store = dist.distributed_c10d._get_default_store()
store.set(f"note-{RANK}", f"of rank {RANK}")
torch.manual_seed(0)
data = TensorDataset(torch.randn(32 * SIZE, 16), torch.randn(32 * SIZE, 4))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler, num_workers=1 if RANK % 2 else 2, persistent_workers=RANK == 1)
next(iter(loader))
lock = multiprocessing.get_context("spawn").Lock()  # it has a name in /dev/shm, as a spawned loader's do
held = {}


def follow_the_test():
    """Holds on to what no move can carry, for as long as the test's file is there."""
    for name, take in (("socket", connect), ("file", lambda: open(OUT / "local" / "data"))):  # noqa: SIM115
        if RANK == 0 and (OUT / f"want-{name}").exists() != (name in held):
            if name in held:
                held.pop(name).close()
                (OUT / f"has-{name}").unlink()
            else:
                held[name] = take()
                (OUT / f"has-{name}").touch()


def connect():
    host, port = (OUT / "want-socket").read_text().split()
    return socket.create_connection((host, int(port)))


def pass_around(tensor):
    received = torch.empty_like(tensor)
    works = [dist.irecv(received, (RANK - 1) % SIZE), dist.isend(tensor, (RANK + 1) % SIZE)]
    for work in works:
        work.wait()
    return received


def train():
    torch.manual_seed(1)
    layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 4))
    model.module.load_state_dict(layers.state_dict())
    optimizer.state.clear()
    total = torch.zeros(1)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            mean = loss.detach().reshape(1).clone()
            averaging = dist.all_reduce(mean, group=halves[RANK % 2], async_op=True)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            averaging.wait()
            total += pass_around(mean)
    return {"model": model.module, "optimizer": optimizer, "total": total, "random": torch.get_rng_state()}


module = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 4))
model = nn.parallel.DistributedDataParallel(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
train()  # DDP makes its buckets anew after the first step
results = set()
clock = time.monotonic()
with open(OUT / f"rounds-{RANK}.txt", "w") as rounds:
    for number in range(sys.maxsize):
        follow_the_test()
        with lock:
            state = train()
        results.add(str(describe(state)))
        assert clock <= (clock := time.monotonic())
        rounds.write(f"{number}\n")  # never flushed, so the buffer must move along
        sys.stdout.write(f"rank {RANK} round {number}\n")
        goes_on = torch.tensor([(OUT / "go-on").exists()])
        dist.broadcast(goes_on, 0)
        if not goes_on:
            break
        time.sleep(0.1)
notes = [store.get(f"note-{rank}") for rank in range(SIZE)]
dist.all_gather_object(gathered := [None] * SIZE, os.environ["RANK"], group=dist.new_group())
save(**state, results=len(results), notes=notes, gathered=gathered)
dist.destroy_process_group()
