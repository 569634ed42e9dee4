"""Checkpoints of each format, as its first release wrote them. Format 1 has one for each layout and integration."""

import shutil

import pytest

from tests import stored_runs


@pytest.mark.parametrize("kind", stored_runs.KINDS)
def test_a_stored_run_resumes_to_the_same_bits(kind, tmp_path):
    plain = stored_runs.start(kind, tmp_path / "plain", plain=True).wait()
    shutil.copytree(stored_runs.SAMPLES / f"run-1-{kind}", tmp_path / "run")
    assert_resumed(stored_runs.start(kind, tmp_path).wait(), plain)


def test_a_comment_in_the_script_changes_no_data_order(tmp_path):
    plain = stored_runs.start("ddp", tmp_path / "plain", plain=True).wait()
    (tmp_path / "loop.py").write_text("# A comment.\n" + (stored_runs.SAMPLES / "scripts" / "loop.py").read_text())
    for sample in ("run-1-ddp", "run-2-ddp"):
        shutil.copytree(stored_runs.SAMPLES / sample, tmp_path / sample / "run")
        assert_resumed(stored_runs.start("ddp", tmp_path / sample, scripts=tmp_path).wait(), plain)


def assert_resumed(job, plain):
    assert "resumed from the checkpoint of step" in job.console and "samestep: warning" not in job.console
    assert job.final() == plain.final()
    for rank in range(stored_runs.RANKS):
        resumed, whole = ([(line["key"], line["values"]) for line in run.log(rank)] for run in (job, plain))
        assert 0 < len(resumed) < len(whole)
        assert resumed == whole[-len(resumed) :]
