"""Hugging Face's and Lightning's trainers and TorchTitan, each with a GPU for every rank."""

import pytest

from benchmarks.titan import launch
from tests.e2e import test_titan
from tests.e2e.test_trainers import check_hugging_face, check_lightning
from tests.gpu import machine

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("kind", ["ddp", "accelerate fsdp"])
def test_hugging_face_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_hugging_face(kind, oracle, tmp_path, env=machine.environment(gpus=5))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_lightning_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_lightning(kind, oracle, tmp_path, env=machine.environment(gpus=5))


@pytest.mark.parametrize("layout", ["llama4 hsdp+ep", "deepseek fsdp+pp"])
def test_torchtitan_ends_with_the_same_bits(layout, tmp_path):
    assets = launch.write_assets(tmp_path / "assets")
    env = machine.environment(gpus=5)
    plain = test_titan.start(tmp_path / "plain", assets, layout, plain=True, gpu_env=env).wait()
    job = test_titan.start(tmp_path, assets, layout, flags=["--spares", 1], plan=test_titan.FAULTS, gpu_env=env).wait()
    assert len(job.assert_same_as(plain).assert_lossless()) == len(test_titan.FAULTS)
    machine.assert_each_rank_kept_to_its_gpu(job)
