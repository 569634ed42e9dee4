"""The benchmarks take hours and use private names, so a rename could break them unseen."""

import subprocess
import sys

from tests.harness import ROOT


def test_the_benchmarks_find_the_names_that_they_use():
    commands = [path for path in ROOT.glob("benchmarks/*.py") if '__name__ == "__main__"' in path.read_text()]
    modules = [f"benchmarks.{path.stem}" for path in commands]
    assert "benchmarks.overhead" in modules
    # In another process, since the counters replace methods of the worker.
    program = f"import {', '.join(modules)}, benchmarks.own_time, benchmarks.uncaptured\n"
    program += "benchmarks.own_time.install()\nbenchmarks.uncaptured.install()"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
