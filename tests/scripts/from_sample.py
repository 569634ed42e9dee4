"""Runs a stored run's script under plain torchrun, and gives it the sample's numbers once it has done that many steps.

A sample's steps ran on another processor, whose rounding this one need not repeat. So every number that those steps
computed is overwritten, with no help from samestep. The order of the data, the generators and the schedules are not.
"""

import json
import runpy
import sys
import traceback
from pathlib import Path

import outcome
import torch
import torch.distributed.checkpoint as dcp
from faults import OUT, RANK

SAMPLE = Path(sys.argv[1])
KIND = SAMPLE.name.split("-", 2)[2]
(CHECKPOINT,) = SAMPLE.glob("checkpoints/step-*")
STEP = int(CHECKPOINT.name.removeprefix("step-"))
SMALL_STATE = SAMPLE.with_name("small-state") / f"{SAMPLE.name}.json"


def find_state():
    """The model, the optimizers by their keys in the checkpoint, and the tensors that torch's reader can't get."""
    script = vars(sys.modules["__main__"])
    if KIND == "torchtitan":
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        trainer = next(owner for owner in owners if hasattr(owner, "model_parts"))
        return trainer.model_parts[0], {"optimizer.0": trainer.optimizers.optimizers[0]}, {}
    model = script["model"]
    if KIND == "lightning":
        return model, {"optimizer.0": script["trainer"].optimizers[0]}, {}
    if KIND == "hugging-face":
        trainer = script["trainer"]
        small = {"average": script["average"].weight, "unlogged loss": trainer._tr_loss}
        return model, {"optimizer": trainer.optimizer.optimizer}, small
    model = getattr(model, "module", model)
    # The checkpoint has keys only for the first rank's buffers.
    return model, {"optimizer": script["optimizer"]}, script["totals"] | dict(model.named_buffers())


def load_checkpoint(model, optimizers):
    tensors = {f"model.{name}": tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for key, optimizer in optimizers.items():
        for name, param in model.named_parameters():
            tensors |= {f"{key}.state.{name}.{slot}": tensor for slot, tensor in optimizer.state[param].items()}
    reader = dcp.FileSystemReader(CHECKPOINT)
    assert tensors.keys() == {key for key in reader.read_metadata().state_dict_metadata if "samestep" not in key}
    dcp.load(tensors, storage_reader=reader, no_dist=True)


def load_megatrons_shards():
    """Each rank has its own part of the main weights and of their state, and some parameters have none here."""
    script = vars(sys.modules["__main__"])
    tensors = {}
    for name, param in script["model"].named_parameters():
        tensors[f"model.{name}"] = param.detach()
        if param.main_param is not None:
            tensors[f"optimizer.main.model.{name}"] = param.main_param
            state = script["optimizer"].optimizer.state[param.main_param]
            tensors |= {f"optimizer.0.state.main.model.{name}.{slot}": tensor for slot, tensor in state.items()}
    reader = dcp.FileSystemReader(CHECKPOINT)
    stored = reader.read_metadata().state_dict_metadata
    own = {f"rank{RANK}.{key}" if f"rank{RANK}.{key}" in stored else key: tensor for key, tensor in tensors.items()}
    dcp.load(own, storage_reader=reader, no_dist=True)


def take_the_samples_numbers():
    if KIND == "megatron":
        load_megatrons_shards()
        return
    model, optimizers, small = find_state()
    history = sys.modules["__main__"].trainer.state.log_history if KIND == "hugging-face" else []
    own = {"tensors": {name: tensor.tolist() for name, tensor in small.items()}, "log history": history}
    (OUT / f"small-state-{RANK}.json").write_text(json.dumps(own))
    load_checkpoint(model, optimizers)
    if small:
        stored = json.loads(SMALL_STATE.read_text())[RANK]
        history[:] = stored["log history"]
        for name, tensor in small.items():
            tensor.copy_(torch.tensor(stored["tensors"][name]))


def log(step, *values, native=outcome.log):
    native(step, *values)
    if step == STEP:
        take_the_samples_numbers()


outcome.log = log
del sys.argv[:2]
if KIND == "torchtitan":
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
