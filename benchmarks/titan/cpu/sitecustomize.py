"""With this folder on PYTHONPATH, TorchTitan 0.2.2 and 0.3 run on CPUs and gloo, or on the simulated GPU.

Nothing here is needed on real GPUs.
"""

import gc
import importlib
import sys
import types
from importlib.machinery import PathFinder

REPAIRS = {}
IS_SIMULATED = PathFinder.find_spec("simgpu_torch") is not None


def repairs(name):
    return lambda repair: REPAIRS.setdefault(name, repair)


class Mender:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torch":
            gc.disable()  # TorchTitan will anyway, and its imports are a quarter quicker so
        spec = PathFinder.find_spec(name, path) if name in REPAIRS else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_repair(module):
                if not name.endswith(".kernels"):  # those need Triton
                    execute(module)
                REPAIRS[name](module)

            spec.loader.exec_module = execute_and_repair
        return spec


class CpuAsDevice:
    """TorchTitan asks its device for things that torch.cpu does not have."""

    def __getattr__(self, name):
        answers = {
            "current_device": 0,
            "get_device_name": "cpu",
            "memory_stats": {},
            "get_device_properties": types.SimpleNamespace(total_memory=1 << 34),
        }
        return lambda *_: answers.get(name)


@repairs("torchtitan.tools.utils")
def use_the_cpu(utils):
    import torch
    from torch.distributed.fsdp import FSDPModule

    if not hasattr(torch.distributed, "set_timeout"):
        torch.distributed.set_timeout = lambda *args: torch.distributed.distributed_c10d._set_pg_timeout(*args)
    if IS_SIMULATED:
        return
    utils.device_type = "cpu"
    utils.device_module = CpuAsDevice()
    utils.get_local_device = lambda: torch.device("cpu")
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_without_premul_sum(module, factor):  # gloo has no such reduction
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_without_premul_sum


@repairs("torchtitan.models.moe.kernels")
def group_tokens_without_triton(kernels):
    import torch

    def generate_permute_indices(counts, experts, ranks, length, alignment):
        """Tokens come ordered by rank and then expert. They are wanted by expert, in groups of aligned size."""
        device = counts.device
        counts = counts.cpu()
        expert_of = torch.arange(experts).repeat(ranks).repeat_interleave(counts)
        totals = counts.view(ranks, experts).sum(0)
        sizes = (totals.clamp(min=1) + alignment - 1) // alignment * alignment
        order = expert_of.argsort(stable=True)
        padding_before = (sizes - totals).cumsum(0) - (sizes - totals)
        indices = torch.full((length,), -1)
        indices[torch.arange(len(order)) + padding_before[expert_of[order]]] = order
        return indices.to(device), sizes.int().to(device), sizes.cumsum(0).int().to(device)

    kernels.generate_permute_indices = generate_permute_indices
    count = torch.histc  # which counts no integers on a CPU
    torch.histc = lambda values, **bins: count(values.float(), **bins).to(values.dtype)


@repairs("torchtitan.distributed.minimal_async_ep.kernels")
def leave_out_triton(kernels):
    def missing(name):
        if name.startswith("__"):
            raise AttributeError(name)

    kernels.__getattr__ = missing


@repairs("torchtitan.models.common.attention")
def attend_densely(attention):
    """FlexAttention has no backward pass on a CPU."""
    from torch.nn import functional
    from torch.nn.attention import flex_attention

    def attend(q, k, v, *, block_mask, scale, enable_gqa, **_):
        allowed = flex_attention.create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), device=q.device)
        result = functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale, enable_gqa=enable_gqa)
        return result, types.SimpleNamespace(lse=None)

    attention.FlexAttention._compiled_flex_attn = staticmethod(attend)
    attention._compiled_create_block_mask = flex_attention.create_block_mask


@repairs("torch.distributed.pipelining.schedules")
def take_split_batches(schedules):
    """TorchTitan 0.3 splits a batch itself, which torch takes only after 2.13."""
    import torch

    def accepting_splits(native):
        def step(schedule, *args, **kwargs):
            if "kwarg_mbs" in kwargs:
                inputs, extras, targets = (kwargs.pop(f"{kind}_mbs") for kind in ("arg", "kwarg", "target"))
                schedule._split_inputs = lambda *_: (inputs or [() for _ in extras], extras)
                kwargs["target"] = targets and torch.cat(targets)
            return native(schedule, *args, **kwargs)

        return step

    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        kind.step = accepting_splits(kind.step)


sys.meta_path.insert(0, Mender)
if IS_SIMULATED:  # Python runs only one sitecustomize
    importlib.import_module("simgpu_torch").install()
