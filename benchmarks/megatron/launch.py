"""The environment in which Megatron-Core runs on a machine with no GPU."""

from pathlib import Path

from benchmarks.titan.launch import python_path

# Megatron compiles its small fused functions, which takes minutes on CPUs and fails on the simulated GPU.
UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}


def on_cpus(*folders):
    return {"PYTHONPATH": python_path(Path(__file__).parent / "cpu", *folders), **UNCOMPILED}
