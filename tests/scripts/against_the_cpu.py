"""Trains one model on the CPU alone, under DDP and under FSDP2, and notes how far their weights end apart."""

import json

import layouts
import torch
import torch.distributed as dist
from faults import OUT, RANK
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3)))


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    for batch in batches:
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters()]
    return nn.utils.parameters_to_vector(whole).cpu()


device = layouts.start_ranks()
replicated = nn.parallel.DistributedDataParallel(make_model().to(device))
sharded = make_model().to(device)
layouts.shard_fully(sharded, init_device_mesh("cuda", (dist.get_world_size(),)))
batches = torch.randn(8, dist.get_world_size(), 8, 16)
expected = train(make_model(), batches)
models = {"ddp": replicated, "fsdp": sharded}
own = batches[:, RANK].to(device)
differences = {name: (train(model, own) - expected).abs().max().item() for name, model in models.items()}
(OUT / f"differences-{RANK}.json").write_text(json.dumps(differences))
dist.destroy_process_group()
