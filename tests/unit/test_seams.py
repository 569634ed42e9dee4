"""The check of a framework's untested release."""

import sys

import pytest

from samestep._integrations import host
from samestep._integrations.seams import Seams

FRAMEWORK = """
import functools

def logged(method):
    return functools.wraps(method)(lambda *args: method(*args))

class Engine:
    def __init__(self):
        self.micro_steps = 0

    @logged
    def step(self, loss):
        norm = [self._update() for _ in loss]

    def _update(self): ...
"""


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(host, "say", lines.append)
    return lines


@pytest.fixture
def seams_of(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "engines.py").write_text(source)
        return Seams(
            "engines",
            tested=("1.0", "1.2"),
            names={"engines:Engine": "micro_steps _update"},
            parameters={"engines:Engine.step": "loss"},
            mentions={"engines:Engine.step": "_update norm"},
        )

    monkeypatch.syspath_prepend(tmp_path)
    yield install
    sys.modules.pop("engines", None)


def test_a_tested_release_is_not_even_imported(seams_of, said):
    assert seams_of("raise SystemExit").why_refused("1.2+cpu") == ""
    assert said == []


def test_an_untested_release_with_the_same_seams_is_named_once(seams_of, said):
    seams = seams_of(FRAMEWORK)
    assert seams.why_refused("1.3") == seams.why_refused("1.3") == ""
    assert len(said) == 1 and said[0].startswith("engines 1.3 has all that samestep hooks into, but the tests use 1.0")


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("micro_steps", "count", "engines.Engine.micro_steps is missing"),
        ("def step(", "def advance(", "engines.Engine.step is missing"),
        ("self, loss)", "self, loss, scale)", "engines.Engine.step() now takes `scale`"),
        ("self, loss)", "self)", "engines.Engine.step() no longer takes `loss`"),
        ("self._update()", "self._apply()", "engines.Engine.step() no longer uses `_update`"),
        ("norm =", "total =", "engines.Engine.step() no longer uses `norm`"),
    ],
)
def test_a_changed_seam_is_named(old, new, change, seams_of, said):
    assert seams_of(FRAMEWORK.replace(old, new)).why_refused("2.0") == (
        f"engines 2.0 has changed where samestep hooks into it: {change}. Use engines 1.0 or 1.2, or a newer samestep"
    )
    assert said == []
