"""Stored records keep their tags and field names, whatever the code calls them."""

import json

import msgspec
import pytest

from samestep._protocol import cluster, events
from samestep._rundir import run_directory, worker_output
from samestep._snapshots import replay_log
from samestep._snapshots.checkpoints import folder
from tests.harness import ROOT

RELEASED = json.loads((ROOT / "tests" / "samples" / "schemas-1.json").read_text())
STORED = {
    "event log": events.AnyEvent,
    "worker output": worker_output.OutputLine,
    "contact": run_directory.Contact,
    "lease": cluster.Lease,
    "manifest": folder.CheckpointManifest,
    "rank image": folder.RankImage,
    "replay log": replay_log.Event | replay_log.RecordedStep,
}


def stored_paths(info, prefix=""):
    """The path of each field as it is encoded: by tag and name, or by position in a record stored as an array."""
    if isinstance(info, msgspec.inspect.StructType):
        for position, field in enumerate(info.fields):
            path = f"{prefix}/{info.tag or ''}.{position if info.array_like else field.encode_name}"
            yield path
            yield from stored_paths(field.type, path)
    for inner in (*getattr(info, "types", ()), *getattr(info, "item_types", ()), getattr(info, "item_type", None)):
        if inner is not None:
            yield from stored_paths(inner, prefix)


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_field_is_still_read_under_its_stored_name(name):
    assert set(RELEASED[name]) <= set(stored_paths(msgspec.inspect.type_info(STORED[name])))
