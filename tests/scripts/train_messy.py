"""Steps that do everything that real steps do. The first argument names the kind."""

import sys
from contextlib import nullcontext

import faults
import outcome
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel

import samestep

kind = sys.argv[1]
steps = int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 16))


def at(moment):
    faults.strike(moment, job.steps_done)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.last = nn.Linear(16, 16)
        self.sometimes = nn.Linear(16, 16)
        self.last.weight = self.first.weight
        self.norm = nn.BatchNorm1d(16)
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.register_buffer("queue", torch.zeros(1024, 16))  # too large to travel with the small state

    def forward(self, x):
        self.seen += 1
        self.queue[int(self.seen) % 1024] = x.detach().float().mean(0)
        x = self.norm(self.first(x + self.queue.sum(0) / 100))
        return self.last(self.sometimes(x) if (job.steps_done + rank) % 3 == 0 else x)


class Average:
    """The user's own object, which only rank 0 has."""

    def __init__(self):
        self.values = torch.zeros(20_000)

    def state_dict(self):
        return {"values": self.values.clone()}

    def load_state_dict(self, state):
        self.values = state["values"].clone()


def mixed():
    net = Net()
    models = [
        DDP(net, find_unused_parameters=True, broadcast_buffers=False),
        DDP(mlp(), static_graph=True),
        DDP(nn.Sequential(mlp(), nn.BatchNorm1d(16)), gradient_as_bucket_view=True),
        DDP(mlp()),
    ]
    models[3].register_comm_hook(None, fp16_compress_hook)
    params = [param for model in models for param in model.parameters()]
    optimizers = [torch.optim.AdamW(params[:6], 1e-2, fused=True), torch.optim.SGD(params[6:], 1e-2, momentum=0.9)]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizers[0], 1e-2, total_steps=steps)]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
    ema = AveragedModel(models[3].module) if rank == 0 else None
    average = Average() if rank == 0 else None
    noise = torch.Generator().manual_seed(rank)
    temperature = torch.ones(1)
    best = {"loss": float("inf"), "at": []}

    def step(batches):
        total = 0.0
        for index, batch in enumerate(batches.pop("windows")):
            with models[0].no_sync() if index == 0 else nullcontext(), torch.autocast("cpu", torch.bfloat16):
                batch += torch.randn(16, generator=noise) * temperature
                loss = sum(model(batch).float().square().mean() for model in models)
                at("forward")
                scaler.scale(loss * (float("inf") if job.steps_done == 9 else 1)).backward()
            total += loss.item()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        at("backward")
        norm = nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizers[0])
        at("update")
        scaler.step(optimizers[1])
        scaler.update()
        schedulers[0].step()
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=False)
        if rank == 0:
            ema.update_parameters(models[3].module)
            average.values += total
        temperature.mul_(0.9)
        at("tail")
        if total < best["loss"]:
            best["loss"] = total
            best["at"].append(job.steps_done)
        mean = loss.detach().clone()
        dist.all_reduce(mean)
        return {"total": total, "norm": norm, "tied": net.last.weight is net.first.weight}

    state = {"models": models, "optimizers": optimizers, "schedulers": schedulers, "scaler": scaler, "best": best}
    return step, state | {"ema": ema, "average": average, "noise": noise, "temperature": temperature}


def gan():
    generator = DDP(mlp())
    critic = DDP(mlp())
    for_generator, for_critic = (torch.optim.Adam(model.parameters(), 1e-2) for model in (generator, critic))

    def step(batches):
        real = batches["windows"][0]
        for_critic.zero_grad()
        fake = generator(torch.randn(8, 16))
        loss = critic(torch.cat([fake.detach(), -real])).mean()
        at("forward")
        loss.backward()
        for_critic.step()
        for param in critic.parameters():
            param.data.clamp_(-0.2, 0.2)
        at("update")
        for_generator.zero_grad()
        (-critic(fake).mean()).backward()
        at("backward")
        for_generator.step()
        at("tail")
        return loss.detach()

    return step, {"generator": generator, "critic": critic, "optimizers": [for_generator, for_critic]}


def decay():
    """Changes weights after the update, which replicas hand over already changed."""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)

    def step(batches):
        loss = model(batches["windows"][0]).square().mean()
        at("forward")
        loss.backward()
        at("backward")
        optimizer.step()
        at("update")
        optimizer.zero_grad()
        for param in model.parameters() if kind == "decay" else []:
            param.data.mul_(0.99)
        at("tail")
        return loss.detach()

    return step, {"model": model, "optimizer": optimizer}


def drifting():
    """Wrapped in DDP, but the ranks' weights part ways: they only look like replicas."""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)

    def step(batches):
        with model.no_sync() if job.steps_done >= 5 else nullcontext():
            loss = model(batches["windows"][0]).square().mean()
            if job.steps_done > 7:
                at("forward")
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        at("tail")
        return loss.detach()

    return step, {"model": model, "optimizer": optimizer}


body, state = {"mixed": mixed, "gan": gan, "decay": decay, "plain": decay, "drifting": drifting}[kind]()
torch.manual_seed(rank + 1)
job = samestep.attach(**state)
train_step = job.step(body)
for step in job.iterate(range(steps)):
    faults.strike("loop head", step)
    result = train_step({"windows": [torch.randn(8, 16) for _ in range(3)]})
    faults.strike("between", step)
    outcome.log(step, result)
outcome.save(**{name: value for name, value in state.items() if name != "noise"})
