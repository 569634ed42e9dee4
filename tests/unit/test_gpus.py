"""Which GPUs are the job's, and the spares that wait on them, with no process."""

from types import SimpleNamespace

import pytest
import torch

from samestep import _accelerator as accelerator
from samestep._agent import gpu_spares
from samestep._agent.devices import Devices, GpuView
from samestep._agent.gpu_spares import GpuSpares
from samestep._agent.process import Process
from samestep._protocol.errors import SamestepError

ONE = GpuView("c", 0, "c,b,a")
OTHER = GpuView("c", 1, "a,c,b")


def on(*devices):
    return [SimpleNamespace(device=torch.device(device)) for device in devices]


def test_the_attached_state_says_which_gpu_is_the_ranks(monkeypatch):
    monkeypatch.setattr(accelerator, "_claimed", None)
    assert (accelerator.claim_for(on("cpu")), accelerator.is_in_use()) == ([], False)
    accelerator.claim(torch.device("cuda", 0))
    assert len(accelerator.claim_for(on("cpu", "cuda:3", "cuda:2"))) == 2
    assert accelerator.device() == torch.device("cuda", 3)
    with pytest.raises(SamestepError, match="the 'xpu' accelerator"):
        accelerator.claim_for(on("xpu:0"))


def test_a_spare_node_prepares_each_gpu_for_its_own_rank_and_never_a_bad_one():
    devices = Devices(["a", "b", "c"], workers=3)
    devices.avoid(["c"])
    assert devices.upcoming_views(spares=0) == {GpuView("a", 0, None), GpuView("b", 1, None)}
    devices.assign("first", 0, is_first=True)
    assert devices.upcoming_views(spares=0) == {GpuView("b", 1, None)}


def test_with_a_virtual_local_rank_one_spare_serves_all_ranks():
    devices = Devices(["a", "b", "c"], workers=2, shows_one_gpu=True)
    assert [devices.assign(str(rank), rank, is_first=True).visible for rank in range(2)] == ["a", "b"]
    assert devices.upcoming_views(spares=1) == {GpuView("c", 0, "c")}


@pytest.fixture
def node():
    node = SimpleNamespace(started={}, killed=[])

    def start(view):
        assert view not in node.started, "it was tried again"
        node.started[view] = Process("spare", gpu_view=view)
        return node.started[view]

    node.spares = GpuSpares(start, node.killed.append)
    return node


def test_one_spare_takes_the_gpu_and_the_others_leave_it(node):
    node.spares.update({ONE, OTHER}, may_start=False)
    assert not (node.started or node.spares.are_ready)
    node.spares.update({ONE, OTHER}, may_start=True)
    assert node.spares.take(ONE) is None, "it has not started CUDA yet"
    node.started[ONE].stream = node.started[OTHER].stream = object()
    assert node.spares.update({ONE, OTHER}, may_start=True) and node.spares.are_ready
    assert node.spares.take(ONE) is node.started[ONE]
    node.spares.update(set(), may_start=True)
    assert node.killed == [node.started[OTHER]]


def test_a_gpu_that_fails_or_hangs_does_not_keep_the_plain_spares_from_being_ready(node, monkeypatch):
    monkeypatch.setattr(gpu_spares, "_LONGEST_START_S", -1)
    node.spares.update({ONE, OTHER}, may_start=True)
    node.spares.on_exit(node.started[ONE])
    node.spares.update({ONE, OTHER}, may_start=True)
    assert node.spares.are_ready
    assert node.killed == [node.started[OTHER]]
