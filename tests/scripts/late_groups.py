"""DDP with process groups that are made in mid-run, in each way that scripts and libraries do it."""

import pickle

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import samestep
from samestep._worker.collectives import late_groups

device = layouts.start_ranks()
rank = dist.get_rank()
size = dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
notes = {}
job = samestep.attach(model=model, optimizer=optimizer, notes=notes)
dist.cache_of_a_library = {}  # which no snapshot has


def cached(key, **options):
    if key not in dist.cache_of_a_library:
        dist.cache_of_a_library[key] = dist.new_group(**options)
    return dist.cache_of_a_library[key]


def by_reference(key, make):
    """As snapshots carry a variable. Under torchrun there are no references."""
    if key not in notes:
        notes[key] = pickle.dumps(late_groups.reference_to(made := make()))
        setattr(dist, f"kept_{key}", made)
    reference = pickle.loads(notes[key])
    return late_groups.resolve(reference) if reference else getattr(dist, f"kept_{key}")


def total(value, group):
    tensor = torch.full((), float(value + rank), device=device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


@job.step
def train_step(step):
    scale = total(step, cached("first step"))
    if step >= 4:
        scale += total(step, cached("later step"))
    group = dist.new_group()
    scale += total(step, group)
    dist.destroy_process_group(group)
    loss = model(torch.full((2, 4), scale / 100, device=device)).square().mean()
    faults.strike("backward", step)
    loss.backward()
    optimizer.step()
    faults.strike("updated", step)
    optimizer.zero_grad()
    return loss.item()


@job.protect
def evaluate(step):
    faults.strike("protected", step)
    first = total(step, dist.new_group())
    return first + total(step, dist.new_group())


for step in job.iterate(range(20)):
    outcome.announce()
    values = [train_step(step)]
    if step % 3 == 2:
        twins = [cached(("twin", index)) for index in range(2)]
        values += [total(step * index, twin) for index, twin in enumerate(twins)]
        lone = cached("lone", ranks=[0])
        values.append(total(step, lone) if rank == 0 else 0)
        values.append(total(step, by_reference("group", dist.new_group)))
        mesh = by_reference("mesh", lambda: init_device_mesh(device.type, (1, size), mesh_dim_names=("a", "b"))["b"])
        values.append(total(step, mesh.get_group()))
        fresh = dist.new_group()
        faults.strike("made", step)
        values.append(total(step, fresh))
    if step == 3:
        values.append(total(step, cached("several callers")))
    if step > 5:
        values.append(total(step, cached("several callers")))
    if step % 5 == 4:
        values.append(evaluate(step))
    outcome.log(step, values)
outcome.save(model=model, optimizer=optimizer)
