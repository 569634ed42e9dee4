"""A classifier in the style of the "no trainer" scripts for Accelerate: each micro-batch is one marked call.

    samestep run --nproc-per-node 4 --spares 1 examples/train_no_trainer.py

It learns which page of Python's manual a piece of text is from, and needs `pip install accelerate`. The lines that
samestep adds or changes are marked with `# samestep`. `job.steps_done` counts micro-batches here. Each of those also
saves the gradients so far, so with a large model train_accelerate.py's one call for each update is faster.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, random_split

import samestep  # samestep

LENGTH = 64
PAGES = 4


def load_samples(count):
    pages = sorted(topics.values(), key=len)[-PAGES:]
    rows = [torch.tensor(list(page.encode())).unfold(0, LENGTH, LENGTH // 4)[: count // PAGES] for page in pages]
    return [{"input_ids": row, "labels": label} for label, page in enumerate(rows) for row in page]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--num-train-epochs", type=int, default=3)
    parser.add_argument("--gradient-accumulation-steps", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4000)
    args = parser.parse_args()

    accumulation_steps = args.gradient_accumulation_steps
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=accumulation_steps)
    set_seed(42)
    train_dataset, eval_dataset = random_split(load_samples(args.samples), [0.9, 0.1])
    train_loader = DataLoader(train_dataset, batch_size=8, shuffle=True)
    eval_loader = DataLoader(eval_dataset, batch_size=16)
    model = nn.Sequential(nn.EmbeddingBag(256, 64), nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, PAGES))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    total_steps = args.num_train_epochs * math.ceil(len(train_loader) / accumulation_steps)
    lr_scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_steps)
    model, optimizer, train_loader, eval_loader, lr_scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, lr_scheduler
    )
    job = samestep.attach(accelerator=accelerator, model=model, optimizer=optimizer, scheduler=lr_scheduler)  # samestep

    @job.step  # samestep
    def train_on(batch):
        with accelerator.accumulate(model):
            loss = nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])
            accelerator.backward(loss)
            optimizer.step()
            lr_scheduler.step()
            optimizer.zero_grad()
        return loss.detach()

    @job.protect  # samestep
    def evaluate():
        correct = []
        for batch in eval_loader:
            with torch.no_grad():
                predictions = model(batch["input_ids"]).argmax(dim=-1)
            predictions, labels = accelerator.gather_for_metrics((predictions, batch["labels"]))
            correct.append(predictions == labels)
        return torch.cat(correct).float().mean().item()

    completed_steps = 0
    for epoch in job.iterate(range(args.num_train_epochs)):  # samestep
        model.train()
        total_loss = 0.0
        for batch in job.iterate(train_loader):  # samestep
            total_loss += train_on(batch)
            if accelerator.sync_gradients:
                completed_steps += 1
        model.eval()
        accuracy = evaluate()
        mean_loss = float(total_loss) / len(train_loader)
        accelerator.print(f"epoch {epoch}  step {completed_steps}  loss {mean_loss:.4f}  accuracy {accuracy:.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
