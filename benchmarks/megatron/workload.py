"""The Megatron example's GPT on random bytes, plain or under samestep."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import samestep
from benchmarks import probe

sys.path.insert(0, str(Path(__file__).parent.parent.parent / "examples"))
import train_megatron

options = train_megatron.parse_options()
train_megatron.start_ranks(options)
model, optimizer = train_megatron.build(options)
text = torch.randint(256, (100_000,))


def train_step(batch):
    return train_megatron.update(model, optimizer, batch)


if probe.ARM == "counted":
    from benchmarks import own_time

    own_time.install()
job = samestep.attach(model=model, optimizer=optimizer) if probe.ARM in ("samestep", "counted") else None
step_function = job.step(train_step) if job else train_step
for step in job.iterate(range(options.steps)) if job else range(options.steps):
    step_function(train_megatron.draw_batch(text, step, options.batch))
    probe.step_done(step + 1)
    if probe.ARM == "counted" and step + 1 == probe.TURN_STEPS:
        own_time.restart()
if probe.ARM == "counted":
    own_time.save(probe.OUT / f"own-{probe.RANK}", options.steps - probe.TURN_STEPS)
probe.save_digest([model.module], [optimizer.optimizer])
dist.destroy_process_group()
