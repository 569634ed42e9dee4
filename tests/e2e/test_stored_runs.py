"""Checkpoints of format 1, as the first release wrote them for each layout and integration."""

import shutil

import pytest

from tests import stored_runs


@pytest.mark.parametrize("kind", stored_runs.KINDS)
def test_a_stored_run_resumes_to_the_same_bits(kind, tmp_path):
    plain = stored_runs.start(kind, tmp_path / "plain", plain=True).wait()
    shutil.copytree(stored_runs.SAMPLES / f"run-1-{kind}", tmp_path / "run")
    job = stored_runs.start(kind, tmp_path).wait()
    assert "resumed from the checkpoint of step" in job.console and "samestep: warning" not in job.console
    assert job.final() == plain.final()
    for rank in range(stored_runs.RANKS):
        resumed, whole = ([(line["key"], line["values"]) for line in run.log(rank)] for run in (job, plain))
        assert 0 < len(resumed) < len(whole)
        assert resumed == whole[-len(resumed) :]
