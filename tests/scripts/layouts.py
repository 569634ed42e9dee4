"""One small model in every parallel layout, on four ranks (DDP, FSDP and ZeRO take any number).

A layout's name may go on with options, as in `ddp:scaler:fused`.
"""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

WIDTH = int(os.environ.get("WIDTH", 48))
BATCH = 8


@dataclass
class Setup:
    module: nn.Module
    optimizer: torch.optim.Optimizer
    loss: object  # runs the forward pass
    data_shard: int
    backward: object = lambda loss: loss.backward()


def start_ranks(binds_device=False, sets_device=True):
    device = torch.device(os.environ.get("DEVICE", "cpu"))
    if device.type == "cpu":
        dist.init_process_group("gloo")
        return device
    share_gpus()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if sets_device:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device if binds_device else None)
    return device


def share_gpus():
    """Ranks may share a GPU if NCCL takes them for hosts of their own."""
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8")
    torch.use_deterministic_algorithms(True)


def block():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.1))


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def shard_fully(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*model[1:], model):  # the root keeps parameters of its own, which an evaluation leaves gathered
        fully_shard(module, mesh=mesh)


def split_tensors(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for module in model:
        parallelize_module(module, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def summing_over(group, model):
    def backward(loss):
        loss.backward()
        for param in model.parameters():
            dist.all_reduce(local(param.grad), group=group)

    return backward


def build(layout, device, options=()):
    rank = dist.get_rank()
    size = dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(block(), block(), block(), block()).to(device)
    run = model
    shard = rank
    backward = Setup.backward
    optimizer = None
    if layout in ("hsdp", "tp", "fsdp+tp", "pp", "pp+fsdp", "ep", "compiled tp"):
        mesh = init_device_mesh(device.type, (size // 2, 2), mesh_dim_names=("dp", "mp"))
    if layout in ("ddp", "zero", "compiled ddp"):
        run = model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05 if layout == "ddp" else 1)
    if layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    if layout == "hsdp":
        shard_fully(model, mesh)
    if layout == "hsdp, replicas side by side":
        shard_fully(model, DeviceMesh(device.type, [[0, 2], [1, 3]], mesh_dim_names=("dp", "mp")))
    if layout == "fsdp":
        shard_fully(model, init_device_mesh(device.type, (size,)))
    if layout in ("tp", "compiled tp", "fsdp+tp"):
        split_tensors(model, mesh["mp"])
        shard = rank // 2
        if layout == "fsdp+tp":
            shard_fully(model, mesh["dp"])
        else:
            backward = summing_over(mesh["dp"].get_group(), model)
    if layout.startswith("compiled"):
        run = model = torch.compile(model, backend="aot_eager")

    def loss(x):
        with torch.autocast(device.type, torch.bfloat16, enabled="bf16" in options):
            value = run(x).float().square().mean()
        if "indexing" in options:  # on a GPU, NaN makes this a device-side assert
            value = value * torch.ones(1, device=device)[(value.detach() * 0).long().view(1)].sum()
        return value

    if layout == "ep":
        model = model[2 * (rank % 2) : 2 * (rank % 2) + 2]
        loss = routing(model, mesh["mp"].get_group())
        backward = summing_over(mesh["dp"].get_group(), model)
    if layout in ("pp", "pp+fsdp"):
        model = model[2 * (rank % 2) : 2 * (rank % 2) + 2]
        shard = rank // 2
        if layout == "pp+fsdp":
            shard_fully(model, mesh["dp"])
        loss = pipelining(model, mesh, device)

        def backward(_):
            for param in model.parameters() if layout == "pp" else []:
                dist.all_reduce(param.grad, group=mesh["dp"].get_group())

    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3, fused="fused" in options or None)
    return Setup(model, optimizer, loss, shard, backward)


def routing(expert, group):
    def loss(x):  # the split sizes depend on the data, as in a mixture of experts
        route = (x[:, 0] > 0).long()
        send = torch.bincount(route, minlength=2)
        received = funcol.all_to_all_single(send, None, None, group).tolist()
        tokens = funcol.all_to_all_single_autograd(x[route.argsort()], received, send.tolist(), group)
        return funcol.all_to_all_single_autograd(expert(tokens), send.tolist(), received, group).square().mean()

    return loss


def pipelining(stage_module, mesh, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index = mesh["mp"].get_local_rank()
    stage = PipelineStage(stage_module, index, 2, device, group=mesh["mp"].get_group())
    schedule = Schedule1F1B(stage, 4, loss_fn=lambda y, target: (y - target).square().mean())

    def loss(x):
        if not torch.is_grad_enabled():
            return stage_module(x).square().mean()
        losses = []
        schedule.step(x) if index == 0 else schedule.step(target=x, losses=losses)
        return torch.stack(losses).mean() if losses else torch.zeros((), device=device)

    return loss
