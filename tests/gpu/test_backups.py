"""Backups from a GPU: to an agent's pinned memory, and through NCCL to another node. One GPU is enough."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu import machine
from tests.harness import PATIENCE_S, SCRIPTS, fault
from tests.hosts import Cluster, Loopback


@pytest.mark.parametrize("can_pin", [True, pytest.param(False, marks=pytest.mark.simulator)])
def test_the_gpu_copies_to_and_from_an_arena(can_pin):
    env = os.environ | machine.environment(gpus=1) | {"SIMGPU_LAG_MS": "600000", "SIMGPU_CAN_PIN": str(int(can_pin))}
    shown = subprocess.check_output([sys.executable, SCRIPTS / "pin_arena.py"], env=env, timeout=PATIENCE_S)
    expected = {"the file has it": True, "it came back": True, "pinned pages": 3 if can_pin else 0, "bytes left": 0}
    assert json.loads(shown) == [expected, expected]


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_two_nodes_lose_a_worker_and_a_node_with_the_same_bits(backend, oracle, tmp_path):
    """With one queue for all kernels, two communicators can't run side by side."""
    command = ["train_layout.py", "fsdp", 3]
    env = machine.environment(gpus=1)
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if backend == "gloo" else "8"}
    plan = [fault("update", 0, 5), fault("after vote", 1, 8, "kill node")]
    with Cluster(tmp_path, Loopback("abc"), *command, nodes=2, plan=plan, env=env | queues) as job:
        job.start(*"abc")
        job.outlive_a_node().wait()
    incidents = job.assert_same_as(oracle(*command, ranks=2, env=env)).assert_lossless()
    assert [incident["ranks"] for incident in incidents] == [[0], [1]]
    if not machine.is_real():  # the script's, one to each holder, and one for the recovery's copy
        assert machine.simulator_notes(job)[1]["communicators"] == (4 if backend == "nccl" else 1)
