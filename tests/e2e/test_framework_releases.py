"""What depends on a framework's release. `make test-newest` runs this with the newest ones."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.titan import launch
from tests.harness import ROOT, SCRIPTS

SOURCE = ROOT / "src"
LISTING_MODULES = sorted(
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in (SOURCE / "samestep" / "_integrations").rglob("*.py")
    if re.search(r"\bSeams\(", path.read_text())
)


@pytest.mark.parametrize("module", LISTING_MODULES, ids=lambda module: module.rpartition(".")[2])
def test_the_installed_release_is_a_tested_one_and_has_every_seam(module, tmp_path):
    shims = launch.environment("deepseek", tmp_path) if module.endswith("titan") else {}
    command = [sys.executable, SCRIPTS / "check_seams.py", module]
    done = subprocess.run(command, env=os.environ | shims, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
