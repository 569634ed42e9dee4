"""Optimizers, modules and comm hooks that keep state in places of their own.

`own` has those that let a step commit before its update, `sharded` the same under FSDP, and `parting` those that don't.
"""

import os
import random
import sys
from collections import OrderedDict, defaultdict
from contextvars import ContextVar

import faults
import numpy as np
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

import samestep

kind = sys.argv[1]
device = os.environ.get("DEVICE", "cpu")


def hide(value):
    """A place that only its owner's state_dict() can reach."""
    return ContextVar("hidden", default=value)


def strike(moment):
    faults.strike(moment, job.steps_done)


class Adaptive(torch.optim.SGD):
    """Its step size comes from the gradients, as Prodigy's does, and it counts in `state` as MADGRAD does."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.seen = hide(1.0)
        self.draws = random.Random(0)

    def step(self):
        gradients = [param.grad for param in self.param_groups[0]["params"] if param.grad is not None]
        if gradients:
            seen = self.seen.get() + float(sum(local(each).abs().mean() for each in gradients))
            self.seen.set(seen)
            self.state["k"] = self.state.get("k", 0) + 1
            self.param_groups[0]["lr"] = self.draws.uniform(0.1, 0.2) / (seen + self.state["k"])
        super().step()
        strike("update")

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen.get(), "draws": self.draws.getstate()}

    def load_state_dict(self, state):
        self.seen.set(state.pop("seen"))
        self.draws.setstate(state.pop("draws"))
        super().load_state_dict(state)


class Lookahead(torch.optim.Optimizer):
    """As timm's, it skips Optimizer.__init__. Its slow weights are in a `state` of its own."""

    def __init__(self, inner):
        self._optimizer_step_pre_hooks = OrderedDict()
        self._optimizer_step_post_hooks = OrderedDict()
        self.inner = inner
        self.param_groups = inner.param_groups
        self.defaults = inner.defaults
        self.state = defaultdict(dict)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        strike("inner update")
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        for param in group["params"]:
            if param.grad is not None and group["count"] % 3 == 0:
                param.copy_(self.state[param].setdefault("slow", param.clone()).lerp_(param, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": dict(enumerate(self.state.values()))}


class Anchored(torch.optim.SGD):
    """Its large slow weights are in its state_dict() alone."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.slow = hide([param.detach().clone() for param in self.param_groups[0]["params"]])

    @torch.no_grad()
    def step(self):
        super().step()
        for slow, param in zip(self.slow.get(), self.param_groups[0]["params"], strict=True):
            param.copy_(slow.lerp_(param, 0.5))
        strike("update")

    def state_dict(self):
        return super().state_dict() | {"slow": [slow.clone() for slow in self.slow.get()]}

    def load_state_dict(self, state):
        self.slow.set(state.pop("slow"))
        super().load_state_dict(state)


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.scale = hide(1.0)

    def forward(self, x):
        self.scale.set(0.99 * self.scale.get())
        return super().forward(x) * self.scale.get()

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = self.scale.get()

    def _load_from_state_dict(self, state, prefix, *args):
        self.scale.set(state.pop(f"{prefix}scale"))
        super()._load_from_state_dict(state, prefix, *args)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def spread(module):
    if kind == "sharded":
        return fully_shard(module.to(device), mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
    return DistributedDataParallel(module.to(device))


if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
torch.manual_seed(0)
hook = None
if kind == "parting":
    first = spread(nn.Sequential(nn.Linear(32, 1 << 14, bias=False), nn.AdaptiveAvgPool1d(32)))
    second = spread(nn.Linear(32, 32))
    hook = PostLocalSGDState(None, dist.new_subgroups(group_size=1)[0], start_localSGD_iter=5)
    second.register_comm_hook(hook, post_localSGD_hook)
    averaging = PostLocalSGDOptimizer(torch.optim.SGD(second.parameters(), 0.1, 0.9), PeriodicModelAverager(3, 5))
    optimizers = [Anchored(first.parameters()), averaging]
else:
    first = spread(nn.Sequential(Annealed(), nn.Linear(32, 512), nn.Linear(512, 32)))
    second = spread(nn.Linear(32, 32))
    optimizers = [Adaptive(first.parameters()), Lookahead(torch.optim.AdamW(second.parameters(), 0.01))]
if kind == "own":  # its state is not attached
    first.register_comm_hook(PowerSGDState(None, 2, start_powerSGD_iter=4), powerSGD_hook)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.95)
torch.manual_seed(faults.RANK)
draws = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3), np.random.PCG64(4)]
job = samestep.attach(models=[first, second], optimizers=optimizers, scheduler=scheduler, hook=hook, draws=draws)


@job.step
def train_step():
    noise = draws[0].random() + draws[1].random() + draws[2].randn() + draws[3].random_raw() % 7
    x = torch.randn(4, 32).to(device) + 0.1 * noise
    strike("forward")
    # One after the other: PowerSGD's collectives are issued by callbacks, in no fixed order with another model's.
    for model in (first, second):
        (model(x) - x).square().mean().backward()
    strike("backward")
    for optimizer in optimizers:
        optimizer.step()
    scheduler.step()
    strike("tail")
    first.zero_grad()
    second.zero_grad()


for step in job.iterate(range(int(sys.argv[2]))):
    train_step()
    outcome.log(step, scheduler.get_last_lr())
    faults.strike("between", step)
outcome.save(models=[first.state_dict(), second.state_dict()], optimizers=[each.state_dict() for each in optimizers])
