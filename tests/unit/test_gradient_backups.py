"""In which steps gradients are copied before the commit. In a job, that also depends on how quick a thread is."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from samestep._protocol.points import Phase, Point
from samestep._snapshots import packing
from samestep._snapshots.store import Chunk, SlotLabel
from samestep._snapshots.tensor_records import Entry
from samestep._worker.gradient_backups import GradientBackups
from samestep._worker.state.bulk import Unit

STEPS = 20
BLANK = SlotLabel(Point(0, Phase.COMMIT), 0, [], {}, [])


def write_backup(blank, sections, after):
    return structs.replace(blank, chunks=[Chunk(4, int(entry.tensor)) for entry in sections[0]])


@pytest.mark.parametrize(
    ("clipped_steps", "expected"),
    [((), [*range(1, STEPS)]), (range(STEPS), [1, 3, 7, 15]), (range(5), [1, 3, *range(7, STEPS)])],
)
def test_early_copies_are_rare_while_they_are_in_vain(clipped_steps, expected, monkeypatch):
    monkeypatch.setattr(packing, "_HOST_CHUNK_BYTES", 4)
    units = [Unit(name, torch.ones((), requires_grad=True), optimizers=["sgd"]) for name in "ab"]
    early = []
    backups = GradientBackups(
        SimpleNamespace(replicator=SimpleNamespace(holder=1)),
        SimpleNamespace(gradients=lambda run: [Entry(unit.name, "", unit.param.grad) for unit in run]),
        SimpleNamespace(split=SimpleNamespace(backed_up=units), noting_gaps=nullcontext),
        SimpleNamespace(write_backup=write_backup, keep_unsealed=list),
        SimpleNamespace(submit=lambda send: early.append(step) or send()),
    )
    for step in range(STEPS):
        backups.begin_step(BLANK)
        sum(unit.param for unit in units).backward()
        for unit in units if step in clipped_steps else ():
            unit.param.grad.neg_().sub_(1)
        backups.stop()
        label = backups.write(BLANK, None)
        backups.forget()
        assert [chunk.checksum for chunk in label.chunks] == [int(unit.param.grad) for unit in units]
    assert sorted(set(early)) == expected
