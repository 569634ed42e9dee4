"""Hands samestep what it can't protect of DeepSpeed, and saves what it is told."""

import json

import deepspeed
import faults
import torch
import zero
from deepspeed.moe.layer import MoE
from torch import nn

import samestep

deepspeed.init_distributed("gloo")
said = {}


def make_engine(stage, model=None, **settings):
    model = model or nn.Linear(4, 4)
    config = zero.config(stage, "fp32") | {"train_micro_batch_size_per_gpu": 1, **settings}
    config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def refused(case, action, *args, **kwargs):
    try:
        action(*args, **kwargs)
    except Exception as error:
        said[case] = str(error)


pipeline = deepspeed.PipelineModule([nn.Linear(4, 4)], num_stages=1, loss_fn=nn.MSELoss())
refused("pipeline", samestep.attach, engine=make_engine(1, pipeline))
refused("experts", samestep.attach, engine=make_engine(2, MoE(4, nn.Linear(4, 4), num_experts=2)))
refused("stage 0", samestep.attach, engine=make_engine(0))
refused("config", samestep.attach, engine=make_engine(2, flops_profiler={"enabled": True}))
engine = make_engine(2)
refused("model alone", samestep.attach, model=engine.module)
refused("optimizer alone", samestep.attach, optimizer=engine.optimizer)
reference = make_engine(3)
refused("second engine", samestep.attach, engine=engine)
job = samestep.attach(engines=[engine, reference])
refused("offload", reference.offload_states)
deepspeed.comm.inference_all_reduce(torch.ones(2))
engine.backward(engine(torch.ones(1, 4)).sum())
refused("outside a step", engine.step)
(faults.OUT / "said.json").write_text(json.dumps(said))
