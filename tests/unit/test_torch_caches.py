"""What torch has worked out in one process of a rank serves the next."""

import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from torch.compiler._cache import CacheArtifactManager

from samestep._snapshots.store import SnapshotStore
from samestep._worker import torch_caches
from samestep._worker.torch_caches import TorchCaches
from tests.harness import SCRIPTS


def propagate(stored, rank):
    command = [sys.executable, SCRIPTS / "propagate_shardings.py", stored, str(rank)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_another_process_gets_the_shardings_that_torch_would_work_out(tmp_path):
    """The script compares each reused result with torch's own."""
    first = propagate(tmp_path / "results", rank=5)
    second = propagate(tmp_path / "results", rank=5)
    assert not first["reused"]
    assert {"aten.view.default", "aten.mm.default", "aten._foreach_addcdiv_.ScalarList"} <= set(second["reused"])
    # The script's own strategy, and a placement that has state.
    assert {"aten.tanh.default", "aten.embedding.default"} <= set(second["computed"])
    assert len(second["computed"]) < len(first["computed"]) / 4


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Notes an artifact as the compiler does."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch_caches, "after_import", lambda *_: None)  # this process's DTensor stays as it is
    CacheArtifactManager._ensure_cache_artifacts_registered()
    with CacheArtifactManager.with_fresh_cache():
        yield CacheArtifactManager.record_artifact


def start(store, is_replacement):
    caches = TorchCaches(store, nullcontext)
    caches.start(is_replacement)
    return caches


def files_in(folder):
    return sorted(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_replacement_gets_its_ranks_graphs_and_autotuned_choices(record, tmp_path):
    store = SnapshotStore.create(0)
    first = start(store, is_replacement=False)
    record("aot_autograd", "akey", b"graph")
    record("autotune", "ab/kernel.best_config", {"XBLOCK": 64})
    record("pgo", "job", b"dynamic shapes")
    first.end_recording()
    record("autotune", "ab/kernel.best_config", {"XBLOCK": 128})
    first.end_recording()
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab/kernel.best_config").write_text("another node's choice")
    replacement = start(store, is_replacement=True)
    replacement.write_compiled()
    assert files_in(tmp_path) == [b"graph", b'{"XBLOCK": 128}']
    replacement.end_recording()
    assert len(store.setup_log()) == 2, "nothing is stored twice"
    assert CacheArtifactManager.need_serialize(), "the script can still save its artifacts"


def test_graphs_beyond_the_limit_or_of_another_torch_are_left_out(record, monkeypatch, tmp_path):
    monkeypatch.setattr(torch_caches, "MOST_COMPILED_BYTES", 20)
    store = SnapshotStore.create(0)
    record("aot_autograd", "akey", b"fifteen bytes..")
    record("autotune", "ab/kernel.best_config", {"XBLOCK": 64})
    start(store, is_replacement=False).end_recording()
    with monkeypatch.context() as upgraded:
        upgraded.setattr(torch_caches, "_SIGNATURE", "caches of torch 3.0")
        start(store, is_replacement=True).write_compiled()
    assert files_in(tmp_path) == []
    start(store, is_replacement=True).write_compiled()
    assert files_in(tmp_path) == [b'{"XBLOCK": 64}']
