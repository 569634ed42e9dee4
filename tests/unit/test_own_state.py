"""State that attached objects keep in places of their own, and what hangs on a trainer."""

import copy
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.state import holdings
from samestep._worker.state.belongings import Belongings, Owner, Reports
from samestep._worker.state.own_state import Surroundings
from samestep._worker.state.parts import start_own_states
from samestep._worker.state.registry import Registry
from samestep._worker.state.stale_gradients import naming_reuse


def started(said=None, collectives=lambda: 0, **attached):
    registry = Registry(attached)
    report = pytest.fail if said is None else said.append
    start_own_states(registry.parts.values(), Surroundings(collectives, report, report))
    return registry


def update(model, optimizer):
    model(torch.ones(1, model.in_features, dtype=model.weight.dtype)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


class Copying(torch.optim.SGD):
    """Its state_dict() is a deep copy, with something added at each level."""

    added = (0, 0, 0)

    def state_dict(self):
        state = copy.deepcopy(super().state_dict())
        state["top"] = self.added[0]
        state["param_groups"][0]["in group"] = self.added[1]
        state["state"].setdefault(0, {})["in state"] = self.added[2]
        return state

    def load_state_dict(self, state):
        self.added = state.pop("top"), state["param_groups"][0].pop("in group"), state["state"][0].pop("in state")
        super().load_state_dict(state)


def test_only_what_an_optimizer_adds_is_stored_and_loading_it_leaves_the_rest():
    model = nn.Linear(256, 256).bfloat16()
    optimizer = Copying(model.parameters(), momentum=0.9)
    update(model, optimizer)
    momentum = optimizer.state[model.weight]["momentum_buffer"] = torch.ones(256, 256)  # torch's loading would cast it
    groups = optimizer.param_groups
    registry = started(model=model, optimizer=optimizer)
    optimizer.added = 1, 2, 3
    small = registry.capture()
    optimizer.added = 4, 5, 6
    registry.restore(small.blob)
    assert optimizer.added == (1, 2, 3) and not small.large
    assert optimizer.param_groups is groups and optimizer.state[model.weight]["momentum_buffer"] is momentum


def test_a_modules_hooks_add_state_and_a_rounded_copy_of_its_weights_is_not_loaded():
    model = nn.Linear(2, 2)
    kept = [1]

    def save(module, state, prefix, _):
        state["count"] = kept[0]
        state["weight"] = state["weight"].bfloat16()
        state["renamed bias"] = state.pop("bias").bfloat16()

    def load(module, state, *_):
        kept[0] = state.pop("count")
        state.pop("renamed bias")

    model.register_state_dict_post_hook(save)
    model.register_load_state_dict_pre_hook(load)
    weights = copy.deepcopy(list(model.parameters()))
    registry = started(model=model)
    blobs = [registry.capture().blob]
    kept[0] = 5  # by a step that is dropped before the next capture
    registry.restore(blobs[0])
    assert kept == [1]
    for kept[0] in (2, 3):
        blobs.append(registry.capture().blob)
    for count in (2, 1):
        registry.restore(blobs[count - 1])
        assert kept == [count] and all(map(torch.equal, weights, model.parameters()))


def test_constant_additions_cost_neither_a_copy_nor_a_call_at_each_capture():
    calls = []
    scales = torch.ones(1 << 16)

    def save(module, state, prefix, _):
        calls.append(prefix)
        state[f"{prefix}scales"] = scales

    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(200)))
    for layer in model:
        layer.register_state_dict_post_hook(save)
    registry = started(model=model)
    for _ in range(32):
        assert not registry.capture().large
    calls.clear()
    assert not [entry for _ in range(20) for entry in registry.capture().large] and len(calls) < 200 * 10
    scales.mul_(2)
    assert any(registry.capture().large for _ in range(10_000))


@pytest.mark.parametrize(("added", "cause"), [(threading.Lock(), "can't be stored"), (1, "communicates")])
def test_a_state_dict_that_cannot_be_used_is_named_once(added, cause):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    calls = []
    optimizer.register_state_dict_post_hook(lambda _, state: calls.append(1) or state | {"added": added})
    said = []
    registry = started(said, lambda: len(calls), model=model, optimizer=optimizer)
    registry.restore(registry.capture().blob)
    registry.capture()
    assert len(calls) == len(said) == 1 and f"the state_dict() of optimizer {cause}" in said[0]


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState, np.random.Philox])
@pytest.mark.parametrize("wrap", [lambda generator: generator, lambda generator: {"in a dict": generator}])
def test_a_generator_is_restored_in_place(make, wrap):
    generator = make(0)
    draw = getattr(generator, "random", None) or generator.random_raw
    registry = Registry({"generator": wrap(generator)})
    blob = registry.capture().blob
    drawn = draw()
    registry.restore(blob)
    assert draw() == drawn


@pytest.mark.parametrize("set_to_none", [True, False, "never zeroed"])
def test_gradients_that_outlive_an_update_are_named_only_if_they_are_used_again(set_to_none):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizers = Registry({"optimizer": optimizer}).optimizers
    said = []
    for _ in range(2):
        with naming_reuse(optimizers, said.append):
            loss = model(torch.ones(2)).sum()
            if set_to_none != "never zeroed":
                optimizer.zero_grad(set_to_none)
            loss.backward()
            optimizer.step()
    assert len(said) == (set_to_none == "never zeroed")


class Rank:
    """One process's trainer, as its set-up leaves it."""

    def __init__(self, **belongings):
        self.model = nn.Linear(4, 4)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        self.scheduler = StepLR(self.optimizer, 1)
        self.trainer = SimpleNamespace(scheduler=self.scheduler, **belongings)
        self.said = []
        self.belongings = Belongings(
            {"trainer": Owner(self.trainer, with_large=True)},
            {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler},
            Reports(lambda path: "site-packages" in path, self.said.append, self.said.append),
        )

    def save(self):
        return serialize(self.belongings.state_dict())

    def load(self, blob):
        self.belongings.load_state_dict(deserialize(blob))


def test_what_was_made_in_mid_run_is_made_again_with_its_references():
    lost, new = Rank(), Rank()
    before = lost.save()
    trainer = lost.trainer
    decay = 0.5
    trainer.scheduler = LambdaLR(lost.optimizer, lambda step: decay**step)
    trainer.probe = nn.Sequential(nn.Linear(4, 4), lost.model)
    trainer.tools = {"same": trainer.scheduler, "optimizer": torch.optim.Adam(trainer.probe[0].parameters())}
    lost.save()
    update(trainer.probe[0], trainer.tools["optimizer"])
    new.load(lost.save())
    made = new.trainer
    assert made.scheduler is made.tools["same"] and made.scheduler.optimizer is new.optimizer
    assert made.scheduler.lr_lambdas[0](2) == 0.25 and made.probe[1] is new.model
    for each in (trainer, made):
        update(each.probe[0], each.tools["optimizer"])
    assert torch.equal(made.probe[0].weight, trainer.probe[0].weight)
    lost.load(before)
    assert trainer.scheduler is lost.scheduler and trainer.probe is None
    assert not lost.said and not new.said


def test_a_large_teacher_is_carried_only_once_it_has_changed(monkeypatch):
    monkeypatch.setattr(holdings, "ALWAYS_CARRIED_BYTES", 1000)
    lost, new = Rank(teacher=nn.Linear(100, 100)), Rank(teacher=nn.Linear(100, 100))
    frozen = lost.save()
    assert len(frozen) < 2000
    lost.trainer.teacher.weight.data.mul_(0.5)  # which leaves its version alone
    new.load(lost.save())
    assert torch.equal(new.trainer.teacher.weight, lost.trainer.teacher.weight) and not new.said
    lost.load(frozen)
    assert lost.said == ["`trainer.teacher` was changed for the first time by a step that was then done again"]


class Writer:
    def __init__(self):
        self.lock = threading.Lock()


def test_a_late_model_that_cannot_be_made_again_is_named_and_a_processs_own_helper_is_not():
    rank = Rank()
    rank.trainer.writer = Writer()
    rank.trainer.teacher = nn.Linear(2, 2)
    rank.trainer.teacher.lock = threading.Lock()
    writer = rank.trainer.writer
    rank.load(rank.save())
    assert len(rank.said) == 1 and rank.said[0].startswith("`trainer.teacher` can't be carried")
    assert rank.trainer.writer is writer


def test_outputs_that_pile_up_are_named():
    rank = Rank(outputs=[])
    output = torch.empty(10 << 20)
    for _ in range(3):
        rank.trainer.outputs.append(output)
        places, *_ = rank.belongings.state_dict()
    assert "outputs" not in places["trainer"]
    assert len(rank.said) == 1 and rank.said[0].startswith("`trainer.outputs` has grown too large")
