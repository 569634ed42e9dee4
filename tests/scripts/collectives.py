"""Every collective, eager and functional: inside a step, and between steps."""

import faults
import layouts
import outcome
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import samestep

device = layouts.start_ranks()
rank = dist.get_rank()
size = dist.get_world_size()
world = dist.group.WORLD
pair = dist.new_group([0, size - 1])
following = (rank + 1) % size
preceding = (rank - 1) % size
torch.manual_seed(rank)


def blanks(count=size):
    return [torch.zeros(size, device=device) for _ in range(count)]


def eager(x):
    dist.all_reduce(summed := x.clone())
    dist.broadcast(sent := x.clone(), 1)
    dist.reduce(reduced := x.clone(), 0)
    dist.all_gather(gathered := blanks(), x)
    dist.all_gather_into_tensor(flat := torch.cat(blanks()), x)
    dist.reduce_scatter_tensor(scattered := blanks(1)[0], flat)
    dist.reduce_scatter(from_list := blanks(1)[0], gathered)
    dist.all_to_all_single(exchanged := blanks(1)[0], x)
    swapped = blanks()
    if x.is_cuda or torch.__version__ >= "2.13":  # gloo lacked it
        dist.all_to_all(swapped, gathered)
    dist.gather(x, collected := blanks() if rank == 0 else None, 0)
    whole = torch.cat(blanks()) if rank == 0 else None
    if hasattr(dist, "gather_single") and x.is_cuda:  # from torch 2.14, and not on gloo
        dist.gather_single(x, whole, 0)
    dist.scatter(share := blanks(1)[0], gathered if rank == 1 else None, 1)
    dist.all_reduce_coalesced(together := [x.clone(), x * 2])
    with dist._coalescing_manager() as _:
        dist.all_reduce(coalesced := x.clone())
    work = dist.all_reduce(later := x.clone(), dist.ReduceOp.MAX, async_op=True)
    dist.barrier()
    work.wait()
    future = dist.all_reduce(x.clone(), async_op=True).get_future().wait()
    if rank in (0, size - 1):
        dist.all_reduce(summed, group=pair)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    return [summed, sent, reduced if rank == 0 else None, gathered, flat, scattered, from_list, exchanged, swapped,
            collected, whole, share, together, coalesced, later, future, objects]  # fmt: skip


def point_to_point(x):
    batched, grouped, plain = blanks(3)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, x, following), dist.P2POp(dist.irecv, batched, preceding)]
    ):
        work.wait()
    if samestep_groups or device.type == "cuda":  # the path that batches take on NCCL; torch's gloo has none
        with dist._coalescing_manager(device=device):
            dist.isend(x, following)
            dist.irecv(grouped, preceding)
    else:
        grouped.copy_(batched)
    source = None
    if rank == 0:
        dist.send(x, 1)
    elif rank == 1:
        source = dist.recv(plain, 0 if device.type == "cuda" else None)
    if device.type == "cpu":
        dist.monitored_barrier()
    return [batched, grouped, plain, source]


def functional(x):
    results = [
        funcol.all_reduce(x, "sum", world),
        funcol.broadcast(x, 0, world),
        funcol.all_gather_tensor(x, 0, world),
        funcol.reduce_scatter_tensor(x, "sum", 0, world),
        funcol.all_to_all_single(x, None, None, world),
        *funcol.all_reduce_coalesced([x, x * 2], "sum", world),
        *funcol.all_gather_into_tensor_coalesced([x, x * 2], world),
        *funcol.reduce_scatter_tensor_coalesced([x, x * 2], "sum", [0, 0], world),
    ]
    return [result + 0 for result in results]


def everything(moment, step):
    x = torch.randn(size).to(device)
    results = [eager(x)]
    faults.strike(moment, step)
    return [*results, point_to_point(x), functional(x)]


samestep_groups = type(world) is not dist.ProcessGroup
assert samestep_groups == (faults.driver() is not None) and dist.get_backend() in ("gloo", "nccl")
job = samestep.attach()
train_step = job.step(lambda: everything("forward", job.steps_done))
for step in job.iterate(range(6)):
    outcome.log(f"before {step}", everything("loop head", step))
    inside = train_step()
    outcome.log(step, inside, everything("between", step))
outcome.save()
dist.destroy_process_group()
