"""A small GPT that learns a text file, byte by byte.

    samestep run --nproc-per-node 4 --spares 1 examples/train_gpt.py

The same file runs under torchrun and under plain python. The lines that samestep adds are marked with `# samestep`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import samestep


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention = nn.LayerNorm(width)
        self.before_mlp = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.mix(attended))
        return x + self.dropout(self.mlp(self.before_mlp(x)))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int, context: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, max(1, width // 32), dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.tokens(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        return self.head(self.norm(self.blocks(x)))


def next_byte_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def read_text(path: Path | None) -> bytes:
    if path:
        return path.read_bytes()
    from pydoc_data.topics import topics  # the Python language reference

    return "\n".join(topics.values()).encode()


def cut_into_windows(text: bytes, length: int) -> torch.Tensor:
    return torch.tensor(list(text[: len(text) // length * length]), dtype=torch.long).view(-1, length)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="any file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--layout", choices=["ddp", "hsdp", "fsdp"], default="ddp")
    parser.add_argument(
        "--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto: GPUs if each rank has one"
    )
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8, help="windows of text for each rank and step")
    options = parser.parse_args()
    if options.text and not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    return options


def start_ranks(kind: str = "auto") -> torch.device:
    gpus = torch.cuda.device_count()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cpu")
    if kind == "cuda" and not gpus:
        raise SystemExit("--device cuda: torch finds no GPU")
    if kind == "cuda" or (kind == "auto" and gpus >= local_ranks):
        if gpus < local_ranks:  # ranks can share a GPU if NCCL takes them for hosts of their own
            os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    return device


def parallelize(model: GPT, layout: str, device: torch.device) -> nn.Module:
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    ranks = dist.get_world_size()
    if layout == "hsdp" and ranks % 2:
        raise SystemExit("--layout hsdp needs an even number of ranks")
    shape = {"replicas": 2, "shards": ranks // 2} if layout == "hsdp" else {"shards": ranks}
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    options = parse_options()
    device = start_ranks(options.device)
    if dist.get_rank() == 0:
        print(f"training on {device.type} with {dist.get_backend()}")
    torch.manual_seed(0)
    model = parallelize(GPT(options.width, options.layers, options.context).to(device), options.layout, device)
    torch.manual_seed(1 + dist.get_rank())  # for dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    windows = TensorDataset(cut_into_windows(read_text(options.text), options.context + 1))
    if not len(windows):
        raise SystemExit(f"the text must be longer than --context, {options.context} bytes")
    sampler = DistributedSampler(windows)
    loader = DataLoader(windows, options.batch, sampler=sampler)

    job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler)  # samestep

    @job.step  # samestep
    def train_step(batch: torch.Tensor) -> torch.Tensor:
        loss = next_byte_loss(model, batch)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    for epoch in job.iterate(range(-(-options.steps // len(loader)))):  # samestep
        sampler.set_epoch(epoch)
        for (batch,) in job.iterate(loader):  # samestep
            loss = train_step(batch.to(device))
            if dist.get_rank() == 0 and (job.steps_done % 20 == 0 or job.steps_done in (1, options.steps)):
                print(f"step {job.steps_done}: loss {loss.item():.4f}")
            if job.steps_done == options.steps:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
