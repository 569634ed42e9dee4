"""A model with its optimizer, and the labels and the writer that its snapshot store needs, with no job."""

from types import SimpleNamespace

import torch
from torch import nn

from samestep._snapshots.store import SlotLabel, SnapshotLabel
from samestep._snapshots.tensors import digest
from samestep._worker.protection import is_trained, size_of
from samestep._worker.slot_writer import SlotWriter
from samestep._worker.state.registry import Registry

CPU = torch.device("cpu")


class Model:
    """It has had one step, so that it has its optimizer state."""

    def __init__(self, width, layers, frozen=0, seed=0):
        torch.manual_seed(seed)
        self.module = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        self.module[:frozen].requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.module.parameters())
        self.train()
        self.registry = Registry({"model": self.module, "optimizer": self.optimizer})
        self.units = list(self.registry.units.values())

    @property
    def entries(self):
        return self.registry.entries(self.units)

    @property
    def trained_bytes(self):
        return size_of(self.registry.entries(filter(is_trained, self.units)))

    def make_gradients(self):
        for param in self.module.parameters():
            param.grad = torch.randn_like(param) if param.requires_grad else None

    def train(self):
        self.make_gradients()
        self.optimizer.step()

    def digest(self):
        return digest(entry.tensor for entry in self.entries)


def blank(point, **fields):
    """For a slot of an entry or a commit."""
    return SlotLabel(point, point.call - 1, [], {}, [], **fields)


def snapshot(point, *needs):
    return SnapshotLabel((point,), "step", point.call - 1, point.call, 0, point.call % 2, needs, (), b"")


def slot_writer(store, holder=None, tick=lambda: None):
    """With no `holder` the job has one node. No label goes to another node."""
    replicator = SimpleNamespace(
        holder=holder and 1, connect_to_holder=lambda: holder, offer_slot=lambda _: None, flush=lambda: None
    )
    return SlotWriter(store, replicator, tick)
