"""Hugging Face's and Lightning's trainers and TorchTitan, each with a GPU for every rank."""

import pytest

from tests.e2e.test_trainers import check_hugging_face, check_lightning
from tests.gpu import machine

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("kind", ["ddp", "accelerate fsdp"])
def test_hugging_face_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_hugging_face(kind, oracle, tmp_path, env=machine.environment(gpus=5))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_lightning_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_lightning(kind, oracle, tmp_path, env=machine.environment(gpus=5))
