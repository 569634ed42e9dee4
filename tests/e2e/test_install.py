"""A new user's first minutes: install from outside the checkout, and drill the example."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import ROOT


def call(*command, **kwargs):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_installation_runs_a_drill(source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    # The dependencies come from this environment, to spare the download of torch. Its samestep does not.
    packages = call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    with open(os.path.join(packages, "dependencies.pth"), "w") as file:
        file.write(sysconfig.get_path("purelib"))
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        target = next(tmp_path.glob("*.whl"))
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target)
    assert call(python, "-c", "import samestep; print(samestep.__file__)", cwd=tmp_path).startswith(packages)

    shutil.copy(ROOT / "examples" / "train_gpt.py", tmp_path)
    layout, ranks = ("ddp", 2) if source == "wheel" else ("hsdp", 4)
    drill = [python.with_name("samestep"), "drill", "--nproc-per-node", ranks, "--faults", 4]
    shown = call(*drill, "train_gpt.py", "--steps", 40, "--layout", layout, cwd=tmp_path)
    assert shown.splitlines()[-1].startswith("SAME BITS")
    (output,) = tmp_path.glob("samestep-runs/*/drill/faults/output.log")
    losses = [float(loss) for loss in re.findall(r"loss (\d\S+)", output.read_text())]
    assert losses[-1] < 0.7 * losses[0]
