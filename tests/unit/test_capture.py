"""A capture reuses what has not changed since the last. Each test makes a change that such a shortcut could miss."""

import gc
import random
import sys
import weakref
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from samestep._snapshots import serialization, tensors
from samestep._snapshots.files import MemoryFile, SealedFile
from samestep._snapshots.serialization import deserialize, serialize
from samestep._snapshots.store import SnapshotStore
from samestep._worker.state import dict_versions, rng
from samestep._worker.state.registry import INLINE_BYTES, Registry
from samestep._worker.state.unattached.kinds import ABSENT
from samestep._worker.state.unattached.quiet import QuietObjects
from samestep._worker.state.unattached.scopes import Scopes
from samestep._worker.state.unattached.watches import MemberWatch, TensorWatch


@pytest.fixture(params=["with dict versions", "without"])
def either_python(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(dict_versions, "IS_SUPPORTED", False)


def test_dicts_have_versions_where_python_promises_them():
    assert dict_versions.can_watch({}) == (sys.version_info < (3, 13))


# Modules.


def small_net():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    net[1].register_buffer("table", torch.arange(9.0).view(3, 3), persistent=False)
    net[1].register_buffer("later", None)
    net[1].register_buffer("large", torch.zeros(INLINE_BYTES))
    return net


def assign_data(net, make):
    net[1].table.data = make(net[1].table.data)


def move_storage(net):
    net[1].table.share_memory_()
    net[1].table.add_(1)


def replace_buffer_dict(net):
    net[1]._buffers = {**net[1]._buffers, "table": torch.ones(3, 3)}


MODULE_CHANGES = {
    "a fused kernel": lambda net: net(torch.randn(8, 4)),
    "a write through .data": lambda net: net[1].table.data.mul_(2),
    "a write through NumPy": lambda net: net[1].table.numpy().fill(5),
    "other memory": lambda net: assign_data(net, lambda data: data + 1),
    "moved memory": move_storage,
    "another shape of the same memory": lambda net: assign_data(net, lambda data: data.view(9)),
    "another dtype of the same memory": lambda net: assign_data(net, lambda data: data.view(torch.int32)),
    "a transposition in place": lambda net: net[1].table.t_(),
    "a smaller size": lambda net: net[1].table.resize_(2),
    "a cast": lambda net: net.double(),
    "another tensor": lambda net: setattr(net[1], "table", torch.ones(3, 3)),
    "another large tensor": lambda net: setattr(net[1], "large", torch.ones(INLINE_BYTES)),
    "a large tensor that shrinks": lambda net: net[1].large.resize_(3),
    "a first value": lambda net: setattr(net[1], "later", torch.ones(2)),
    "a new buffer": lambda net: net[1].register_buffer("new", torch.ones(2)),
    "a deleted buffer": lambda net: delattr(net[1], "table"),
    "another dict of buffers": replace_buffer_dict,
    "another dict of attributes": lambda net: setattr(net[2], "__dict__", vars(net[2]) | {"training": False}),
    "eval() of one module": lambda net: net[2].eval(),
    "a frozen parameter": lambda net: net[0].bias.requires_grad_(False),
    "a gradient": lambda net: setattr(net[0].bias, "grad", torch.ones(4)),
}


def seen_in(small):
    """All of a capture but the random states, in a form that can be compared."""
    _, _, blobs, flags, _, _ = deserialize(small.blob)
    training, buffers, _ = deserialize(blobs["model"], lambda reference: reference)
    found = {
        (path, name): (value.dtype, value.tolist()) if torch.is_tensor(value) else value
        for path, of_module in buffers.items()
        for name, value in of_module.items()
    }
    return training, found, flags, [(entry.name, id(entry.tensor)) for entry in small.large]


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_a_later_capture_sees_what_a_first_one_would(change, either_python):
    net = small_net()
    registry = Registry({"model": net})
    registry.capture()
    before = seen_in(registry.capture())
    MODULE_CHANGES[change](net)
    after = seen_in(registry.capture())
    assert after != before
    assert after == seen_in(Registry({"model": net}).capture())
    assert after[0] == bytes(module.training for module in net.modules())
    assert after[2] == bytes(param.requires_grad + 2 * (param.grad is not None) for param in net.parameters())
    for name, buffer in net[1].named_buffers():
        if buffer.nbytes <= INLINE_BYTES:
            assert after[1]["1", name] == (buffer.dtype, buffer.tolist())


def test_a_flag_that_is_not_among_the_modules_attributes_is_seen():
    class Forwarding(nn.Module):
        training = property(lambda _: mode.training, lambda _, value: setattr(mode, "training", value))

    mode = SimpleNamespace(training=True)
    registry = Registry({"model": nn.Sequential(Forwarding())})
    assert seen_in(registry.capture())[0] == b"\1\1"
    mode.training = False
    assert seen_in(registry.capture())[0] == b"\1\0"


def test_a_lazy_buffer_is_seen_once_it_is_real():
    net = small_net()
    registry = Registry({"model": net})
    registry.capture()
    net[1].later = nn.UninitializedBuffer()
    assert seen_in(registry.capture())[1]["1", "later"] is None
    net[1].later.materialize((1,))
    net[1].later.fill_(3)
    assert seen_in(registry.capture())[1]["1", "later"] == (torch.float32, [3.0])


def test_buffers_are_pickled_once_and_still_roll_back(either_python, monkeypatch):
    net = small_net()
    registry = Registry({"model": net})
    registry.capture()
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "_Serializer", None)
        net(torch.randn(8, 4))
        net[2].calls = 1
        blob = registry.capture().blob
    mean = net[1].running_mean.clone()
    net(torch.randn(8, 4))
    registry.restore(blob)
    assert torch.equal(net[1].running_mean, mean) and net[1].num_batches_tracked == 1


# The script's objects.


class Meter:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1


def test_every_assignment_is_seen_also_once_python_has_specialized_it(either_python):
    meter = Meter()
    names = {"total": 0}
    exec("def add():\n    global total\n    total += 1", names)
    quiet = QuietObjects()
    quiet.add("meter", [vars(meter)])
    quiet.add("globals", [names])
    for _ in range(300):
        meter.add()
        assert quiet.take_changed() == ["meter"]
        names["add"]()
        assert quiet.take_changed() == ["globals"]
        assert quiet.take_changed() == []


def test_a_change_is_not_lost_when_other_objects_come_and_go(either_python):
    values = {"plain": {"a": 1}, "ordered": OrderedDict(a=1, b=2), "list": [1], "gone": {}, "gone too": []}
    quiet = QuietObjects()
    for key, value in values.items():
        quiet.add(key, [value])
    assert quiet.take_changed() == []
    values["plain"].pop("a")
    values["ordered"].move_to_end("a")
    values["list"][0] = 2
    values["gone"]["a"] = 1
    quiet.remove("gone")
    quiet.remove("gone too")
    quiet.add("new", [{}])
    assert sorted(quiet.take_changed()) == ["list", "ordered", "plain"]


def test_an_objects_differences_follow_each_change(either_python):
    meter = Meter()
    watch = MemberWatch(meter, dict(vars(meter)), lambda _: True, [vars(meter)])
    steps = [
        (meter.add, {"count": 1}),
        (lambda: setattr(meter, "best", 0.5), {"count": 1, "best": 0.5}),
        (lambda: setattr(meter, "count", 0), {"best": 0.5}),
        (lambda: delattr(meter, "count"), {"best": 0.5, "count": ABSENT}),
        (lambda: setattr(meter, "__dict__", {"count": 7}), {"count": 7}),
        (meter.add, {"count": 8}),
    ]
    for change, expected in steps:
        change()
        assert watch.differences() == expected
        assert watch.differences() == expected


def test_a_value_is_freed_when_the_script_lets_go_of_it():
    meter = Meter()
    watch = MemberWatch(meter, dict(vars(meter)), lambda _: True, [vars(meter)])
    meter.output = torch.ones(3)
    reference = weakref.ref(meter.output)
    assert list(watch.differences()) == ["output"]
    del meter.output
    assert reference() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda value: value.data.add_(1),
        lambda value: setattr(value, "data", value + 1),
        lambda value: value.untyped_storage().resize_(0),
    ],
)
def test_a_glance_at_a_tensor_sees_changes_that_leave_its_version_alone(change):
    value = torch.zeros(8)
    watch = TensorWatch(value, value.data, is_glanced=True, is_copied=False)
    assert not watch.has_changed()
    change(value)
    assert watch.has_changed()


SCRIPT = """
def train(scopes, look):
    kept = used_after = 0
    held = look.Held()
    found = [look(scopes)]
    loop = scopes.open_loop((train.__code__, 0))
    found.append(look(scopes))
    with scopes.in_call([]):
        found.append(look(scopes))
    found.append(evaluate(scopes, look))
    scopes.close_loop(loop)
    found.append(look(scopes))
    return found, kept, look.refer(held)

def evaluate(scopes, look):
    return look(scopes)
"""


def test_the_running_functions_and_their_variables_follow_the_script(monkeypatch):
    def look(scopes):
        return {scope.name: "kept" in scope.needed for scope in scopes.running()}

    monkeypatch.setattr(
        "samestep._worker.state.unattached.kinds.is_script_frame", lambda frame: frame.f_code.co_filename == "<script>"
    )
    look.Held = Meter
    look.refer = weakref.ref
    names = {}
    exec(compile(SCRIPT, "<script>", "exec"), names)
    scopes = Scopes()
    gc.disable()
    try:
        found, _, held = names["train"](scopes, look)
        assert held() is None  # no frame is kept
    finally:
        gc.enable()
    inside = {"train()": True}
    assert found == [{"train()": False}, inside, inside, inside | {"evaluate()": False}, {"train()": False}]


# Random states and files.


@pytest.mark.parametrize(
    "draw", [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1).item()]
)
def test_each_draw_changes_the_random_state(draw):
    for _ in range(3):  # every second normal number was kept from the draw before
        state = rng.capture()
        drawn = draw()
        assert rng.capture() != state
        rng.restore(state)
        assert draw() == drawn


def test_another_global_bit_generator_is_followed():
    before = np.random.get_bit_generator()
    rng.capture()
    try:
        np.random.set_bit_generator(np.random.MT19937(1))
        state = rng.capture()
        np.random.rand()
        assert rng.capture() != state
    finally:
        np.random.set_bit_generator(before)


@pytest.mark.parametrize("value", [torch.empty(0), torch.arange(6).view(2, 3).t(), torch.arange(20_000)[5:]])
def test_the_bytes_of_a_tensor_are_in_row_major_order(value):
    assert tensors.to_bytes([value]) == value.numpy().tobytes()
    assert torch.equal(deserialize(serialize(value)), value)


def test_a_rewritten_file_is_whole_or_empty_after_each_write(monkeypatch):
    file = SnapshotStore.create(0).setup_log_file
    sealed = SealedFile(file, int)
    sealed.rewrite(1, 0, [b"start", b"old end"])
    seen = []

    def write(data, offset):
        MemoryFile.write(file, data, offset)
        seen.append(sealed.label() and (sealed.label(), sealed.body()))

    monkeypatch.setattr(file, "write", write)
    sealed.rewrite(2, 5, [b"new", b"er"])
    assert seen == [None, None, (2, b"startnewer")]
