"""The simulated GPU itself: it computes as the CPU does, and punishes every missing wait."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu import machine
from tests.harness import PATIENCE_S, SCRIPTS, Job

pytestmark = pytest.mark.simulator


def test_each_hazard_gives_wrong_values_without_its_wait_and_right_ones_with_it():
    env = os.environ | machine.environment(gpus=1) | {"SIMGPU_LAG_MS": "600000"}
    shown = subprocess.check_output([sys.executable, SCRIPTS / "stream_hazards.py"], env=env, timeout=PATIENCE_S)
    results = json.loads(shown)
    assert results.pop("after a fork") == "refused"
    assert len(results) == 5
    assert results == {name: {"without the wait": False, "with it": True} for name in results}


def test_training_ends_near_the_weights_of_one_cpu(tmp_path):
    Job(tmp_path, "against_the_cpu.py", ranks=2, plain=True, env=machine.environment(gpus=2)).wait()
    differences = json.loads((tmp_path / "differences-1.json").read_text())
    assert differences.keys() == {"ddp", "fsdp"}
    assert max(differences.values()) < 1e-5
