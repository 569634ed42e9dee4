"""The DeepSpeed example's GPT on random bytes, plain or under samestep."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import samestep
from benchmarks import probe

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import train_deepspeed

options = train_deepspeed.parse_options()
engine = train_deepspeed.make_engine(options)
text = torch.randint(256, (64, options.batch, 65), generator=torch.Generator().manual_seed(probe.RANK))


def train_step(batch):
    return train_deepspeed.update(engine, batch.to(engine.device))


if probe.ARM == "counted":
    from benchmarks import own_time

    own_time.install()
job = samestep.attach(engine=engine) if probe.ARM in ("samestep", "counted") else None
step_function = job.step(train_step) if job else train_step
for step in job.iterate(range(options.steps)) if job else range(options.steps):
    step_function(text[step % len(text)])
    probe.step_done(step + 1)
    if probe.ARM == "counted" and step + 1 == probe.TURN_STEPS:
        own_time.restart()
if probe.ARM == "counted":
    own_time.save(probe.OUT / f"own-{probe.RANK}", options.steps - probe.TURN_STEPS)
zero = engine.optimizer
masters = zero.fp32_partitioned_groups_flat if options.stage == 3 else zero.single_partition_of_fp32_groups
probe.save_digest([torch.nn.ParameterList(masters)], [])
dist.destroy_process_group()
