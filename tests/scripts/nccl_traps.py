"""DDP on three ranks, with each use of NCCL that a failure makes dangerous. It also runs on gloo."""

import json
import os
import threading
from pathlib import Path

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
from torch.distributed import batch_isend_irecv  # as libraries do, before there is any group

import samestep

STEPS = 12


def note_start():
    previous = faults.OUT / f"pid-{faults.RANK}"
    note = {
        "had_started_cuda": torch.cuda.is_initialized(),
        "overlaps": previous.exists() and Path(f"/proc/{previous.read_text()}").exists(),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    with open(faults.OUT / f"starts-{faults.RANK}.jsonl", "a") as file:
        print(json.dumps(note), file=file)


note_start()
device = layouts.start_ranks(binds_device=True, sets_device=False)  # so the current device is GPU 0 on every rank
rank = dist.get_rank()
size = dist.get_world_size()
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.2)).to(device)
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rare, upper, stages, background, unused = (dist.new_group(ranks) for ranks in (None, [1, 2], None, None, None))
job = samestep.attach(model=model, optimizer=optimizer)
faults.watch_inner_moments(job)


def exchange(tensor, target, source, group=None):
    received = torch.empty_like(tensor)
    ops = [dist.P2POp(dist.isend, tensor, target, group), dist.P2POp(dist.irecv, received, source, group)]
    for work in batch_isend_irecv(ops):
        work.wait()
    return received


def send_a_wrong_tensor():
    try:
        exchange(torch.ones(4, 4, device=device)[:, ::2], 1, 1)
    except ValueError:
        (faults.OUT / "refused").touch()


def sum_in_a_thread():
    def add_up():
        total = torch.ones((), device=device)
        dist.all_reduce(total, group=background)
        with open(faults.OUT / f"thread-{rank}.txt", "a") as file:
            print(total.item(), file=file)

    thread = threading.Thread(target=add_up)
    thread.start()
    thread.join()


faults.ACTIONS.update({"send a wrong tensor": send_a_wrong_tensor, "sum in a thread": sum_in_a_thread})


@job.step
def train_step(batch):
    step = job.steps_done
    faults.strike("ring", step)
    batch = exchange(batch, (rank + 1) % size, (rank - 1) % size)
    if step == 3:
        dist.all_reduce(batch, group=stages)
    elif step > 3 and rank < 2:  # as in a pipeline, where a stage talks to its neighbours alone
        batch = exchange(batch, 1 - rank, 1 - rank, stages)

    faults.strike("gathering labels", step)
    labels = torch.empty(2 * size, dtype=torch.long, device=device)
    dist.all_gather_into_tensor(labels, torch.arange(2, device=device) + rank)
    faults.strike("summing labels", step)
    dist.all_reduce(labels, dist.ReduceOp.MAX)
    loss = torch.nn.functional.cross_entropy(model(batch), labels)

    faults.strike("backward", step)
    loss.backward()
    norm = layers[0].weight.grad.norm().item()  # the host waits here, where our groups don't see it
    optimizer.step()
    optimizer.zero_grad()
    return norm


@job.protect
def evaluate():
    faults.strike("protected", job.steps_done)
    scores = [torch.ones((), device=device) for _ in range(2)]
    dist.all_reduce(scores[0])
    if rank == 0:
        write_score(scores[0])
    faults.strike("protected future", job.steps_done)
    dist.all_reduce(scores[1], async_op=True).get_future().wait()
    if rank == 0:
        write_score(scores[1])


def write_score(score):
    with open(faults.OUT / "scores.txt", "a") as file:
        print(score.item(), file=file)


for step in job.iterate(range(STEPS)):
    if not faults.is_offline():
        outcome.announce()
    faults.strike("loop head", step)
    norm = train_step(torch.full((2 * size, 8), (step + rank) / 10, device=device))
    total = torch.full((), norm + rank, device=device)
    faults.strike("between", step)
    dist.all_reduce(total)
    if rank > 0 and step % 2:
        dist.barrier(upper)
    if step % 4 == 3:
        evaluate()
    if step == 6:
        faults.strike("rare group", step)
        dist.barrier(rare)
    if step >= 8 and rank != 1:
        faults.strike("rare pair", step)
        dist.send(total * 2, 2) if rank == 0 else dist.recv(total, 0)
    outcome.log(step, norm, total)
outcome.save(model=model, optimizer=optimizer)
(faults.OUT / f"environment-{rank}.json").write_text(json.dumps(dict(os.environ)))
dist.destroy_process_group()
