"""What a drill says when the bits differ, and where it strikes."""

import re

from tests.harness import SCRIPTS, samestep


def test_a_drill_kills_at_every_moment_and_finds_the_first_step_and_tensor_that_differ(tmp_path, monkeypatch):
    for name, value in {"OUT": tmp_path, "OMP_NUM_THREADS": 1, "LOST_FROM": 18}.items():
        monkeypatch.setenv(name, str(value))
    options = ["--nproc-per-node", 2, "--faults", 3, "--kinds", "kill"]
    done = samestep("drill", *options, SCRIPTS / "train_forgetful.py", 20, cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "evaluation after step 11, loading after step 16" in " ".join(done.stdout.split())
    assert re.findall(r"step (\d+): rank \d killed by SIGKILL", done.stdout)[1:] == ["12", "17"]
    assert "Suspected: replicas that agreed" in done.stdout
    verdict = done.stdout.splitlines()[-1]
    assert verdict.startswith("DIFFERENT BITS") and "The plain run repeats itself" in verdict
    assert "after step 18, on rank 0, in model.0.weight" in verdict
