"""Checksums that are taken on the GPU, and reads from it that share one wait."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu import machine
from tests.harness import PATIENCE_S, SCRIPTS

pytestmark = pytest.mark.simulator


@pytest.fixture(scope="module")
def seen():
    env = os.environ | machine.environment(gpus=1) | {"SIMGPU_LAG_MS": "600000", "OMP_NUM_THREADS": "1"}
    shown = subprocess.check_output([sys.executable, SCRIPTS / "device_digests.py"], env=env, timeout=PATIENCE_S)
    return json.loads(shown)


def test_a_flipped_bit_changes_one_slice_and_training_changes_all(seen):
    assert seen["changes"] == {
        **{name: [False, 0] for name in ("nothing", "strides")},
        **{name: [True, 1] for name in ("first bit", "odd size", "scalar", "on the host", "last bit")},
        **{name: [True, 16] for name in ("order of chunks", "training")},
    }


def test_an_exchange_of_rows_with_equal_sums_is_seen(seen):
    assert seen["masks differ"]


@pytest.mark.parametrize(("kind", "slices"), [("cost", 1), ("cost in slices", 16)])
def test_only_the_sums_reach_the_host_with_one_wait(kind, slices, seen):
    cost = dict(seen[kind])
    assert cost.pop("bytes to host") < slices * (17 << 10)  # of 16 MiB
    assert cost == {"host waits": 1}


def test_the_large_tensors_checksum_follows_their_names_and_contents(seen):
    large = seen["large"]
    assert (large["not asked for"], large["waits"]) == (0, 1)
    assert large["small change"] == large["first"]
    assert len({0, large["first"], large["other name"], large["large change"]}) == 4


def test_a_batch_that_outgrows_its_buffer_gives_each_value_as_it_was_when_added(seen):
    assert seen["batch"]
