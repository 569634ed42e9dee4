"""As from_sample.py, for the stored run under ZeRO 3: each rank has flat shards, under keys of its own."""

import runpy
import sys
from pathlib import Path

import outcome
import torch.distributed.checkpoint as dcp
from faults import RANK

SAMPLE = Path(sys.argv[1])
(CHECKPOINT,) = SAMPLE.glob("checkpoints/step-*")
STEP = int(CHECKPOINT.name.removeprefix("step-"))


def take_the_samples_numbers():
    zero = sys.modules["__main__"].engine.optimizer
    (master,) = zero.fp32_partitioned_groups_flat
    tensors = {"engine.zero_master0": master.detach(), "engine.zero_shard0": zero.fp16_partitioned_groups_flat[0]}
    for slot, tensor in zero.optimizer.state[master].items():
        tensors[f"engine.optimizer.state.zero_master0.{slot}"] = tensor
    for path, param in zero.module[0].named_parameters():
        tensors[f"engine.zero_shard.0.{path}"] = param.ds_tensor
    reader = dcp.FileSystemReader(CHECKPOINT)
    keys = reader.read_metadata().state_dict_metadata
    own = {f"rank{RANK}.{key}" if f"rank{RANK}.{key}" in keys else key: tensor for key, tensor in tensors.items()}
    dcp.load(own, storage_reader=reader, no_dist=True)
    zero.checkpoint_event_prologue()  # frees what was gathered from the old shards


def log(step, *values, native=outcome.log):
    native(step, *values)
    if step == STEP:
        take_the_samples_numbers()


outcome.log = log
runpy.run_path(str(SAMPLE.with_name("scripts") / "zero_loop.py"), run_name="__main__")
