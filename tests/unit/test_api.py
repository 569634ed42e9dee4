"""The Python API under plain python, and the pieces of state that need no job."""

import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import samestep
from samestep._integrations import attributes
from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.state import rng
from samestep._worker.state.arguments import Arguments, refuse_iterators


def test_everything_passes_straight_through():
    job = samestep.attach(model=nn.Linear(2, 2), nothing=None)
    seen = [job.step(lambda x: (x, job.steps_done))(item) for item in job.iterate("ab")]
    assert (seen, job.steps_done, job.protect(lambda: 7)()) == ([("a", 0), ("b", 1)], 2, 7)
    assert not samestep.is_replacement()


class Unpicklable:
    def state_dict(self):
        return {"lock": threading.Lock()}

    def load_state_dict(self, state):
        pass


def engine_from(module):
    return type("Engine", (nn.Module,), {"__module__": module})()


def fsdp1():
    wrapper = FullyShardedDataParallel.__new__(FullyShardedDataParallel)  # its constructor needs a GPU
    nn.Module.__init__(wrapper)
    return nn.Sequential(wrapper)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (3, "put it in a dict"),
        (object(), "state_dict"),
        ([nn.Linear(1, 1), "text"], "str"),
        (Unpicklable(), "can't be pickled"),
        ({"key": lambda: 0}, "can't be pickled"),
        (fsdp1(), "FSDP1"),
        (engine_from("deepspeed.runtime.engine"), "DeepSpeed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_attached_is_named(value, cause):
    with pytest.raises(TypeError, match=f"culprit=.*{cause}"):
        samestep.attach(culprit=value)


def test_options_is_reserved():
    with pytest.raises(TypeError, match="reserved"):
        samestep.attach(options={})


def test_arguments_are_put_back_and_iterators_refused():
    batch = {"x": torch.ones(2, 3), "rows": [1, 2]}
    kept = Arguments((batch,), {}, set())
    x = batch.pop("x").mul_(3).t_()
    batch["rows"].clear()
    kept.restore()
    assert batch["x"] is x and torch.equal(x, torch.ones(2, 3)) and batch["rows"] == [1, 2]
    with pytest.raises(TypeError, match="iterator"):
        refuse_iterators("step", (iter([1]),), {})


@settings(deadline=None, max_examples=50)
@given(
    shape=st.lists(st.integers(0, 9), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.bool, torch.int64]),
    transposed=st.booleans(),
)
def test_any_tensor_goes_through_bounded_chunks(shape, dtype, transposed):
    source = (torch.rand(shape) * 5 - 1).to(dtype)
    target = (
        torch.zeros(shape[::-1], dtype=dtype).permute(tuple(range(len(shape)))[::-1])
        if transposed
        else torch.zeros_like(source)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "CHUNK_BYTES", 24)
        data = bytearray(b"".join(tensors.read_chunks(source)))
        for view in tensors.write_chunks(target):
            assert len(view) <= 24
            view[:] = data[: len(view)]
            del data[: len(view)]
    assert torch.equal(source, target)


@pytest.mark.parametrize("draw", [random.random, partial(random.gauss, 0, 1), np.random.rand, np.random.randn])
def test_every_draw_shows_in_the_generators_state(draw):
    """The second of a pair of normal numbers comes from a cache, and leaves the generator proper as it was."""
    for _ in range(4):
        state = rng.capture()
        drawn = draw()
        assert rng.capture() != state
        rng.restore(state)
        assert rng.capture() == state and draw() == drawn


def test_attributes_go_back_to_what_they_were_and_leave_the_rest():
    owner = SimpleNamespace(count=1, losses=[0.5], data=list(range(5000)), lock=threading.Lock(), bar=None)
    losses = owner.losses
    part = attributes.Attributes(owner)
    saved = deserialize(serialize(part.state_dict()))
    assert saved[0].keys() == {"count", "losses", "bar"}
    owner.count = 2
    owner.later = "made by the step"
    owner.bar = threading.Event()
    losses.append(0.4)
    part.load_state_dict(saved)
    assert (owner.count, losses, hasattr(owner, "later")) == (1, [0.5], False)
    assert owner.losses is losses and len(owner.data) == 5000 and owner.bar is not None


def test_an_attribute_that_outgrows_its_limit_is_named(monkeypatch):
    lost = []
    owner = SimpleNamespace(outputs=[])
    monkeypatch.setattr(attributes.host, "warn", lost.append)
    part = attributes.Attributes(owner)
    owner.outputs.append(torch.zeros(1 << 20))
    assert part.state_dict() == ({}, []) and len(lost) == 1
    assert lost[0].startswith("SimpleNamespace.outputs has grown too large to carry")
