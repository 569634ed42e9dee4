"""The examples that adopt an existing style of loop pass a drill, and get no warning."""

import pytest

from tests.harness import ROOT, samestep

EXAMPLES = {
    # Past the 64th call, from which the replay log of a `while` loop is kept short.
    "train_while_loop.py": ["--max-iters", 90, "--eval-interval", 20],
    "train_no_trainer.py": ["--samples", 400],
}


def progress_in(output):
    return {line for line in output.splitlines() if line.startswith(("step ", "iter ", "epoch "))}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_passes_a_drill(name, tmp_path):
    flags = ["--nproc-per-node", 2, "--faults", 4, "--kinds", "kill"]
    result = samestep("drill", *flags, ROOT / "examples" / name, *EXAMPLES[name], cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    (drill,) = tmp_path.glob("samestep-runs/*/drill")
    plain, faults = ((drill / name / "output.log").read_text() for name in ("plain", "faults"))
    assert faults.count("killed by SIGKILL") == 4 and "samestep: warning" not in faults, faults
    # What they print comes from variables that are not attached.
    assert progress_in(faults) == progress_in(plain) != set()
