"""Attaches Megatron's objects with each feature that samestep refuses, and keeps the errors by what they must name."""

import json
from unittest.mock import patch

import faults
import megatron_layouts
import torch.distributed as dist
from megatron.core import rerun_state_machine, tensor_parallel
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer

import samestep

dist.init_process_group("gloo")
setup = megatron_layouts.build(["zero"])
(model,) = setup.chunks
optimizer = setup.optimizer
errors = {}


class TorchFullySharded(_BaseDataParallel):
    pass


def attach(name, **state):
    try:
        samestep.attach(**(state or {"model": model, "optimizer": optimizer}))
    except TypeError as error:
        errors[name] = str(error)
    else:
        raise SystemExit(f"{name} was not refused")


def attach_with(config, **fields):
    """Most of these need Transformer Engine, so they are set only once the model is built."""
    for field, value in fields.items():
        with patch.object(config, field, value):  # which raises if Megatron has no such field
            attach(field)


attach_with(model.config, fp8="hybrid", fp4="e2m1", cuda_graph_impl="local", tp_comm_overlap=True, qk_clip=True)
attach_with(model.config, symmetric_ar_type="one_shot", moe_enable_deepep=True, moe_token_dispatcher_type="flex")
attach_with(model.config, cpu_offloading=True, fine_grained_activation_offloading=True, moe_enable_routing_replay=True)
attach_with(model.ddp_config, use_megatron_fsdp=True, nccl_ub=True, fp8_param_gather=True, overlap_param_gather=True)
attach_with(model.ddp_config, reuse_grad_buf_for_mxfp8_param_ag=True)
attach_with(optimizer.config, optimizer_cpu_offload=True, use_precision_aware_optimizer=True, optimizer="muon")
attach_with(optimizer.config, overlap_param_gather_with_optimizer_step=True)
with patch.object(
    rerun_state_machine.get_rerun_state_machine(), "mode", rerun_state_machine.RerunMode.VALIDATE_RESULTS
):
    attach("--rerun-mode disabled")
layer_wise = object.__new__(LayerWiseDistributedOptimizer)
vars(layer_wise).update(vars(optimizer))
attach("LayerWiseDistributedOptimizer", model=model, optimizer=layer_wise)
attach("TorchFullySharded", model=TorchFullySharded(model.config, model.module), optimizer=optimizer)
attach("attach every model chunk", optimizer=optimizer)
attach("attach that wrapper", model=model.module, optimizer=optimizer)
attach("add optimizer=", model=model)
attach("this object of Megatron's", model=model, optimizer=optimizer, rng=tensor_parallel.get_cuda_rng_tracker())
samestep.attach(anything={"chunks": [model], "optimizers": (optimizer, setup.scheduler)})
(faults.OUT / "errors.json").write_text(json.dumps(errors))
dist.destroy_process_group()
