"""Trains under DeepSpeed in a loop of its own, and offers every moment to `faults`.

The layout is like "2:bf16:micro": ZeRO's stage, the precision, and options.
"""

import os
import sys

import deepspeed
import faults
import outcome
import torch
import zero
from torch import nn

import samestep

stage, precision, *options = sys.argv[1].split(":")
EPOCHS = int(sys.argv[2])
MICRO_BATCHES = 1 if "micro" in options else 2  # in a marked call; an update takes two
CALLS_IN_EPOCH = 4
WIDTH = 96  # so that a gradient is too large to go with the small state


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first = nn.Sequential(nn.Linear(WIDTH, 201), nn.GELU(), nn.Dropout(0.1), nn.Linear(201, WIDTH))
        self.second = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.GELU(), nn.Linear(7, WIDTH))
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, batch):
        hidden = self.first(self.frozen(batch))
        faults.strike("forward" if self.training else "evaluation", job.steps_done)
        if self.training:
            self.passes += 1
            hidden.register_hook(lambda _: faults.strike("backward", job.steps_done))
        else:
            hidden = self.first(hidden)  # which voids ZeRO 3's trace of the modules
        borrowed = nn.functional.linear(self.second(hidden), self.frozen.weight)
        return (borrowed - batch).float().square().mean()


if zero.ON_GPU:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
deepspeed.init_distributed("nccl" if zero.ON_GPU else "gloo")
config = zero.config(int(stage), precision) | {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "wall_clock_breakdown": "timers" in options,
    "csv_monitor": {"enabled": "timers" in options, "output_path": "monitor"},
    "data_types": {"grad_accum_dtype": "fp32" if "fp32 sums" in options else None},
}
config["zero_optimization"]["overlap_comm"] = "overlap" in options or stage == "3"
torch.manual_seed(faults.RANK)  # DeepSpeed gives all ranks the first one's weights
with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == "3"):
    model = Model()
groups = [{"params": list(model.first.parameters())}, {"params": list(model.second.parameters()), "weight_decay": 0}]
generator = torch.Generator().manual_seed(0)
samples = list(
    torch.randn(4 * MICRO_BATCHES * CALLS_IN_EPOCH * int(os.environ["WORLD_SIZE"]), WIDTH, generator=generator)
)
if "own optimizer" in options:
    inner = torch.optim.AdamW(groups, lr=1e-2)
    given = {"optimizer": inner, "lr_scheduler": torch.optim.lr_scheduler.StepLR(inner, 3, 0.9)}
else:
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 20}}
    given = {"model_parameters": groups}
engine, optimizer, _, scheduler = deepspeed.initialize(model=model, config=config, **given)
loader = engine.deepspeed_io(samples, batch_size=4 * MICRO_BATCHES, pin_memory=False, num_local_io_workers=0)
_, resumed = engine.load_checkpoint("saved")
torch.manual_seed(100 + faults.RANK)
also = {"model": model, "optimizer": [optimizer, inner], "scheduler": scheduler} if "own optimizer" in options else {}
job = samestep.attach(trainee=engine, **also)
faults.watch_inner_moments(job)
optimizer.optimizer.register_step_post_hook(lambda *_: faults.strike("update", job.steps_done))  # of the first shard
write_file = engine.checkpoint_engine.save


def write_file_and_strike(*args, **kwargs):
    write_file(*args, **kwargs)
    faults.strike("saving", job.steps_done)


engine.checkpoint_engine.save = write_file_and_strike


def to_device(batch):
    return batch.to(engine.device, {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision])


@job.step
def train_step(batch):
    faults.strike("spare warm-up")
    for micro_batch in batch.chunk(MICRO_BATCHES):
        loss = engine(micro_batch)
        overflows = precision == "fp16" and engine.global_steps % 5 == 4 and faults.RANK == 1
        engine.backward(loss * float("inf") if overflows else loss)
        engine.step()
    faults.strike("tail", job.steps_done)
    return loss.detach()


@job.protect
def evaluate():
    engine.eval()
    with torch.no_grad():
        total = sum(engine(to_device(torch.full((4, WIDTH), value))) for value in (0.5, 1.0))
    torch.distributed.all_reduce(total)
    engine.train()
    return total.item()


def save(epoch):
    engine.save_checkpoint("saved", tag=f"epoch-{epoch}", client_state={"epoch": epoch})


protected_save = job.protect(save)
for epoch in job.iterate(range(resumed["epoch"] + 1 if resumed else 0, EPOCHS)):
    for batch in job.iterate(loader):
        if not faults.is_offline():
            outcome.announce()
        faults.strike("loop head", job.steps_done)
        loss = train_step(to_device(batch))
        step = engine.micro_steps // MICRO_BATCHES
        outcome.log(step, loss, engine.get_global_grad_norm(), engine.get_lr(), optimizer.loss_scale)
    if epoch % 2:
        outcome.log(f"epoch {epoch}", evaluate(), scheduler.get_last_lr())
    (save if epoch % 2 else protected_save)(epoch)

faults.strike("before saving")
outcome.save(**zero.state_of(engine))
torch.distributed.barrier()
faults.strike("end")
