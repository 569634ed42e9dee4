"""`samestep.once`, with one snapshot store and a stand-in for each process of the rank."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import samestep
from samestep._protocol.errors import SamestepError
from samestep._snapshots.store import SnapshotStore
from samestep._worker import once, runtime
from samestep._worker.kept import KeptValues


@pytest.fixture
def start(tmp_path, monkeypatch):
    stores = [SnapshotStore.create(0)]

    def start(is_first=False, node="first"):
        (tmp_path / node).mkdir(exist_ok=True)
        worker = SimpleNamespace(
            assignment=SimpleNamespace(rank=0, muted_log=tmp_path / node / "replacements" / "log"),
            kept=KeptValues(stores[0].paths(), is_first),
            is_forked_child=False,
            is_catching_up=not is_first,
            started_driver=None,
        )
        monkeypatch.setattr(runtime, "current", worker)
        monkeypatch.setattr(once, "_results", {})

    start(is_first=True)
    return start


def never():
    raise AssertionError("make() was called again")


def test_under_torchrun_it_calls_make_each_time():
    assert [samestep.once("name", iter([value]).__next__) for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize("later", [{"node": "another"}, {"is_first": True}], ids=["new node", "from scratch"])
@pytest.mark.parametrize("result", [None, {"id": "abc"}])
def test_a_later_process_gets_the_result(result, later, start):
    assert samestep.once("name", lambda: result) is result
    start(**later)
    assert samestep.once("name", never) == result


def test_a_replacement_draws_the_numbers_that_follow_those_of_make(start):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def set_up(make):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        return samestep.once("name", make), draw()

    first = set_up(draw)
    start()
    assert set_up(never) == first


def test_a_name_belongs_to_one_function(start):
    assert len({samestep.once("name", lambda: random.random()) for _ in range(2)}) == 1
    with pytest.raises(SamestepError, match="two functions"):
        samestep.once("name", lambda: "folder")


def test_nothing_is_stored_if_make_raises(start):
    with pytest.raises(ZeroDivisionError):
        samestep.once("name", lambda: 1 / 0)
    start()
    assert samestep.once("name", lambda: 1) == 1


@pytest.mark.parametrize(("make", "words"), [(threading.Lock, "can't pickle"), (lambda: bytes(17 << 20), "is over")])
def test_a_result_that_cannot_be_stored_is_refused_at_once(make, words, start):
    with pytest.raises(SamestepError, match=words):
        samestep.once("name", make)


def test_a_value_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="a name and a function"):
        samestep.once("name", "folder")


def test_a_kept_value_that_each_replacement_renews_takes_no_more_room():
    store = SnapshotStore.create(0)
    kept = KeptValues(store.paths(), is_first=True)
    for key, value in [("marks", b"0"), ("marks", b"1000"), ("other", b"1000")]:
        kept.put(key, value)
    size = store.setup_log_file.size()
    for number in range(1001, 1100):
        KeptValues(store.paths(), is_first=False).put("marks", b"%d" % number)
    assert (kept.get("marks"), kept.get("other"), store.setup_log_file.size()) == (b"1099", b"1000", size)
