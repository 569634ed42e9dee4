"""The GPUs that the tests use: the machine's own if it has any, and else simulated ones."""

import json
import shutil
from functools import cache

from samestep._protocol.nccl_variables import ARITHMETIC
from tests import simgpu
from tests.hosts import need

LAYOUTS = ["ddp:scaler:bf16:device_id", "ddp:scaler:fused", "hsdp", "fsdp:bf16:fused", "tp", "pp", "pp+fsdp", "ep"]


@cache
def is_real():
    import torch

    return torch.version.cuda is not None or torch.version.hip is not None


def environment(gpus):
    """On a real machine, ranks share GPUs if it has fewer than that."""
    import torch

    variables = {"DEVICE": "cuda"}
    if is_real():
        need(torch.cuda.is_available(), "needs a GPU, or a CPU build of torch for the simulated one")
        return variables | ARITHMETIC
    need(shutil.which("g++") and shutil.which("make"), "the simulated GPU needs g++ and make")
    return variables | simgpu.environment(gpus)


def simulator_notes(job):
    """By rank: on which GPUs its last worker had a context, and the simulator's counters."""
    return [json.loads((job.out / f"simulator-{rank}.json").read_text()) for rank in range(job.ranks)]


def assert_each_rank_kept_to_its_gpu(job):
    if not is_real():
        assert [notes["contexts"] for notes in simulator_notes(job)] == [[rank] for rank in range(job.ranks)]
