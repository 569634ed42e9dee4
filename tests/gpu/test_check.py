"""The command for a real GPU, which must leave a useful report whatever happens there."""

import os
import subprocess
import sys

import pytest

from tests.gpu.check import Case, Part, check
from tests.harness import PATIENCE_S, ROOT, processes_of, wait_until


def python(code):
    return [sys.executable, "-c", code]


def test_it_goes_on_after_a_failure_and_a_hang_and_reports_all(tmp_path):
    hang = "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); os.fork(); signal.pause()"
    faults = [
        Case("fails", python("raise SystemExit('the cause')")),
        Case("hangs", python(hang), limit_s=1),
        Case("works", python("print('of no interest')")),
    ]
    parts = [
        Part("Faults", faults, ends_at_s=PATIENCE_S),
        Part("Drills", [Case("too late", python(""))], ends_at_s=0),
        Part("Benchmarks", [Case("speed", python("print('1.02')"))], ends_at_s=PATIENCE_S, measures=True),
    ]
    assert not check(parts, tmp_path, "Some GPU.", jobs=1, env=dict(os.environ))
    report = (tmp_path / "report.md").read_text()
    rows = ["fails | FAILED", "hangs | TIMED OUT", "works | passed", "too late | NOT RUN", "speed | passed"]
    assert all(text in report for text in [*rows, "2 of 5 cases passed", "Some GPU.", "    the cause", "    1.02"])
    assert "of no interest" not in report
    wait_until(lambda: not processes_of(tmp_path / "part-0" / "1"), "the end of all that the hung case started")


@pytest.mark.parametrize(
    ("only", "shows"), [("as_an_index", "## Faults"), ("tp", "## Drills"), ("pause after", "eager")]
)
def test_a_case_of_each_part_passes(only, shows, tmp_path):
    command = [sys.executable, "-m", "tests.gpu.check", "--out", tmp_path, "--only", only, "--slow", "4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert "1 of 1 cases passed" in report and shows in report
