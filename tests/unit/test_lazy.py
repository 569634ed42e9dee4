"""Which models may do without their second warm-up step."""

import pytest
import torch
from torch import nn

from samestep._compat import graphs
from samestep._worker.state import lazy
from samestep._worker.state.registry import Registry


@pytest.fixture(autouse=True)
def no_torchscript(monkeypatch):
    """Another test of this process may have run some."""
    monkeypatch.setattr(torch._C, "_last_executed_optimized_graph", lambda: None)


def attach(model, optimizer=torch.optim.AdamW):
    return Registry({"model": model, "optimizer": optimizer(model.parameters())})


def defined_in(module, base):
    return type(base.__name__, (base,), {"__module__": module})


@pytest.mark.parametrize(
    ("module", "is_known"),
    [("__main__", True), ("transformers.models", True), ("transformer_engine.pytorch", False)],
)
def test_a_layer_a_hook_or_a_tensor_of_another_library_keeps_both_steps(module, is_known):
    def hook(*_):
        pass

    hook.__module__ = module
    with_layer = nn.Sequential(defined_in(module, nn.Linear)(2, 2))
    with_hook = nn.Linear(2, 2)
    with_hook.register_forward_hook(hook)
    with_tensor = nn.Linear(2, 2)
    with_tensor.bias = defined_in(module, nn.Parameter)(torch.zeros(2))
    for model in (with_layer, with_hook, with_tensor):
        assert lazy.is_built_in_one_step(attach(model)) == is_known


def test_a_checkout_of_a_framework_is_not_taken_for_the_script(monkeypatch):
    def hook(*_):
        pass

    model = nn.Linear(2, 2)
    model.register_forward_hook(hook)
    registry = attach(model)
    monkeypatch.setattr(lazy.kinds, "is_script_module", lambda _: True)
    assert lazy.is_built_in_one_step(registry)
    hook.__module__ = "megatron.core"
    assert not lazy.is_built_in_one_step(registry)


def test_only_torchs_own_optimizers_are_known():
    model = nn.Linear(2, 2)
    assert not lazy.is_built_in_one_step(attach(model, defined_in("__main__", torch.optim.AdamW)))
    assert not lazy.is_built_in_one_step(Registry({"model": model}))


def test_a_live_cuda_graph_keeps_both_steps(monkeypatch):
    """This build of torch can't make a real one."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert not graphs.may_build_in_second_run()
    _graph = torch.cuda.CUDAGraph()
    assert graphs.may_build_in_second_run()


@pytest.mark.parametrize(
    "build",
    [
        lambda model: setattr(model, "cache", torch.ones(1)),
        lambda model: setattr(model, "other", 1),
        lambda model: model.register_buffer("table", torch.ones(1)),
        lambda model: model.add_module("head", nn.ReLU()),
        lambda model: model.register_forward_pre_hook(print),
        lambda model: model.weight.register_post_accumulate_grad_hook(print),
    ],
    ids=["value", "attribute", "buffer", "layer", "hook", "gradient hook"],
)
def test_what_a_step_builds_changes_the_outline_and_training_does_not(build):
    model = nn.Linear(2, 2)
    model.cache = None
    registry = attach(model)
    before = lazy.outline(registry)
    model(torch.ones(2)).sum().backward()
    registry.optimizers[0].optimizer.step()
    assert lazy.outline(registry) == before
    build(model)
    assert lazy.outline(registry) != before
