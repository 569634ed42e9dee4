"""A character model in the style of nanoGPT: one flat script, global variables, and a `while True` loop.

    samestep run --nproc-per-node 4 --spares 1 examples/train_while_loop.py

The lines that samestep adds are marked with `# samestep`. Apart from those, the update has only been indented. The
counters, the best loss, the learning rate and the prefetched batch need no line of their own.
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import samestep  # samestep

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--max-iters", type=int, default=200)
parser.add_argument("--eval-interval", type=int, default=50)
parser.add_argument("--out-dir", type=Path, default=Path("out"))
options = parser.parse_args()

batch_size = 8
block_size = 32
width = 48
accumulation_steps = 2
eval_iters = 4
warmup_iters = 10
max_lr = 3e-3

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group("gloo" if device == "cpu" else "nccl")
is_master = dist.get_rank() == 0
torch.manual_seed(1337 + dist.get_rank())

text = np.frombuffer("\n".join(topics.values()).encode(), dtype=np.uint8)
splits = {"train": text[: len(text) * 9 // 10], "val": text[len(text) * 9 // 10 :]}
sampler = np.random.default_rng(dist.get_rank())


def get_batch(split):
    data = splits[split]
    starts = sampler.integers(len(data) - block_size, size=batch_size)
    rows = torch.from_numpy(np.stack([data[start : start + block_size + 1] for start in starts]).astype(np.int64))
    return rows[:, :-1].to(device), rows[:, 1:].to(device)


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(block_size, width))
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, inputs, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(block_size, inputs.device)
        hidden = self.block(self.tokens(inputs) + self.positions, mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


raw_model = CharacterModel().to(device)
model = DistributedDataParallel(raw_model)
optimizer = torch.optim.AdamW(model.parameters(), lr=max_lr, betas=(0.9, 0.95))
job = samestep.attach(model=model, optimizer=optimizer)  # samestep


@torch.no_grad()
def estimate_loss():
    raw_model.eval()
    losses = {split: np.mean([raw_model(*get_batch(split)).item() for _ in range(eval_iters)]) for split in splits}
    raw_model.train()
    return losses


def get_lr(iteration):
    if iteration < warmup_iters:
        return max_lr * (iteration + 1) / warmup_iters
    return max_lr * (0.55 + 0.45 * math.cos(math.pi * iteration / options.max_iters))


@job.step  # samestep
def update():  # samestep
    global X, Y, loss  # samestep
    for micro_step in range(accumulation_steps):
        model.require_backward_grad_sync = micro_step == accumulation_steps - 1
        loss = model(X, Y) / accumulation_steps
        X, Y = get_batch("train")  # on a GPU, this overlaps with the forward pass
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


iter_num = 0
best_val_loss = math.inf
X, Y = get_batch("train")
while True:
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)

    if iter_num % options.eval_interval == 0 and is_master:
        losses = estimate_loss()
        print(f"step {iter_num}: train loss {losses['train']:.4f}, val loss {losses['val']:.4f}")
        if losses["val"] < best_val_loss:
            best_val_loss = float(losses["val"])
            checkpoint = {
                "model": raw_model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "iter_num": iter_num,
                "best_val_loss": best_val_loss,
            }
            options.out_dir.mkdir(exist_ok=True)
            torch.save(checkpoint, options.out_dir / "ckpt.pt")

    update()  # samestep

    if iter_num % 10 == 0 and is_master:
        print(f"iter {iter_num}: loss {loss.item() * accumulation_steps:.4f}")
    iter_num += 1
    if iter_num > options.max_iters:
        break

dist.destroy_process_group()
