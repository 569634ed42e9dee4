"""The GPT of train_gpt.py under DeepSpeed's ZeRO.

    samestep run --nproc-per-node 4 --spares 1 examples/train_deepspeed.py --stage 3 --bf16

The same file runs under torchrun. The lines that samestep adds are marked with `# samestep`.
"""

import argparse
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from train_gpt import GPT, cut_into_windows, next_byte_loss, read_text

import samestep

CONTEXT = 64
MICRO_BATCHES = 2  # in a step


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8, help="windows of text for each rank and step")
    parser.add_argument("--save-dir", help="for DeepSpeed's own checkpoint, at the end")
    options = parser.parse_args()
    if options.batch < MICRO_BATCHES or options.batch % MICRO_BATCHES:
        parser.error(f"--batch must be a multiple of {MICRO_BATCHES}")
    return options


def make_engine(options: argparse.Namespace) -> deepspeed.DeepSpeedEngine:
    if deepspeed.get_accelerator().device_name() == "cpu":
        # Or plain torchrun spends minutes compiling an all-reduce that only inference uses.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed()
    torch.manual_seed(0)
    model = GPT(options.width, options.layers, CONTEXT)
    config = {
        "train_micro_batch_size_per_gpu": options.batch // MICRO_BATCHES,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": options.bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-3, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 1_000_000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    torch.manual_seed(1 + dist.get_rank())  # for dropout
    return engine


def update(engine: deepspeed.DeepSpeedEngine, batch: torch.Tensor) -> torch.Tensor:
    for micro_batch in batch.chunk(MICRO_BATCHES):
        loss = next_byte_loss(engine, micro_batch)
        engine.backward(loss)
        engine.step()
    return loss.detach()


def main() -> None:
    options = parse_options()
    engine = make_engine(options)
    windows = TensorDataset(cut_into_windows(read_text(None), CONTEXT + 1))
    sampler = DistributedSampler(windows)
    loader = DataLoader(windows, options.batch, sampler=sampler, drop_last=True)

    job = samestep.attach(engine=engine)  # samestep

    @job.step  # samestep
    def train_step(batch: torch.Tensor) -> torch.Tensor:
        return update(engine, batch)

    @job.protect  # samestep
    def save() -> None:
        engine.save_checkpoint(options.save_dir)

    for epoch in job.iterate(range(-(-options.steps // len(loader)))):  # samestep
        sampler.set_epoch(epoch)
        for (batch,) in job.iterate(loader):  # samestep
            loss = train_step(batch.to(engine.device))
            if dist.get_rank() == 0 and (job.steps_done % 20 == 0 or job.steps_done in (1, options.steps)):
                print(f"step {job.steps_done}: loss {loss.item():.4f}")
            if job.steps_done == options.steps:
                break
    if options.save_dir:
        save()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
