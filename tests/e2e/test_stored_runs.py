"""Checkpoints of each format, as its first release wrote them. Format 1 has one for each layout and integration."""

import functools
import json
import shutil

import pytest
from torch.distributed.checkpoint import FileSystemReader

from samestep._snapshots.checkpoints.folder import FORMAT_VERSION
from tests import stored_runs


@pytest.fixture(scope="module")
def plain_from(tmp_path_factory):
    """Plain torchrun, which takes over the sample's numbers at its step, since another processor computed them."""

    @functools.cache
    def run(kind, sample):
        return stored_runs.start(kind, tmp_path_factory.mktemp("plain"), from_sample=sample).wait()

    return run


@pytest.mark.parametrize("kind", stored_runs.KINDS)
def test_a_stored_run_resumes_to_the_same_bits(kind, plain_from, tmp_path):
    samples = sorted(stored_runs.SAMPLES.glob(f"run-*-{kind}"))
    assert samples
    for sample in samples:
        shutil.copytree(sample, tmp_path / sample.name / "run")
        assert_resumed(stored_runs.start(kind, tmp_path / sample.name).wait(), plain_from(kind, sample))


def test_the_newest_sample_has_the_layout_that_is_written_today(tmp_path):
    def layout_of(run):
        (folder,) = run.glob("checkpoints/step-*")
        manifest = json.loads((folder / "samestep.json").read_text())
        tensors = FileSystemReader(folder).read_metadata().state_dict_metadata
        return manifest["format"], manifest.keys(), manifest["files"].keys(), tensors.keys()

    job = stored_runs.start("ddp", tmp_path, plan=stored_runs.STOP).wait(status=1)
    assert layout_of(job.run.path) == layout_of(stored_runs.SAMPLES / f"run-{FORMAT_VERSION}-ddp")


def test_a_comment_in_the_script_changes_no_data_order(plain_from, tmp_path):
    (tmp_path / "loop.py").write_text("# A comment.\n" + (stored_runs.SAMPLES / "scripts" / "loop.py").read_text())
    for sample in ("run-1-ddp", "run-2-ddp"):
        shutil.copytree(stored_runs.SAMPLES / sample, tmp_path / sample / "run")
        job = stored_runs.start("ddp", tmp_path / sample, scripts=tmp_path).wait()
        assert_resumed(job, plain_from("ddp", stored_runs.SAMPLES / sample))


def assert_resumed(job, plain):
    assert "resumed from the checkpoint of step" in job.console and "samestep: warning" not in job.console
    assert job.final() == plain.final()
    for rank in range(stored_runs.RANKS):
        resumed, whole = ([(line["key"], line["values"]) for line in run.log(rank)] for run in (job, plain))
        assert 0 < len(resumed) < len(whole)
        assert resumed == whole[-len(resumed) :]
