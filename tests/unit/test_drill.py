"""Where a drill aims its faults, and how it explains different bits."""

import msgspec
import pytest

from samestep._cli import drill as command
from samestep._protocol import drill
from samestep._protocol.drill import FaultMoment
from samestep._tools.drill.plan import plan_faults
from samestep._tools.drill.traces import Outline, find_first_difference


def test_kills_reach_an_evaluation_loading_and_an_epoch_that_begins_late():
    outline = Outline(dict.fromkeys(range(100), 0.1), {30: 2.0, 100: 2.0}, {0, 95})
    kills = [fault for fault in plan_faults(6, 0, 100, 4, ["kill", "move"], 0, outline) if fault.kind == "kill"]
    assert [(fault.step, fault.moment, fault.moment_s) for fault in kills] == [
        (8, FaultMoment.STEP, 0.0),
        (29, FaultMoment.EVALUATION, 2.0),
        (95, FaultMoment.LOADING, 0.1),
    ]


@pytest.mark.parametrize("steps", range(1, 9))
@pytest.mark.parametrize("is_known", [True, False])
def test_a_short_run_gets_one_fault_a_step_and_none_at_a_moment_that_never_comes(steps, is_known):
    outline = Outline(dict.fromkeys(range(steps), 0.1), {}, {0, 2}) if is_known else Outline()
    faults = plan_faults(6, 0, steps, 2, ["kill"], 0, outline)
    assert len({fault.step for fault in faults}) == min(6, steps)
    assert all(fault.moment == FaultMoment.STEP for fault in faults if fault.step == steps - 1)
    assert not is_known or FaultMoment.EVALUATION not in {fault.moment for fault in faults}


def write_trace(folder, rank, digests_by_step):
    lines = [drill.TensorNames(["a", "b"])]
    lines += [drill.StepDone(step + 1, digests, 0.0) for step, digests in digests_by_step.items()]
    folder.mkdir(exist_ok=True)
    (folder / drill.trace_name(rank)).write_bytes(b"\n".join([*map(msgspec.json.encode, lines), b'{"torn']))


def test_the_first_difference_is_the_earliest_of_any_rank_and_a_missing_step_is_none(tmp_path):
    for rank in range(2):
        write_trace(tmp_path / "plain", rank, dict.fromkeys(range(4), b"aaaabbbb"))
    write_trace(tmp_path / "faults", 0, {0: b"aaaabbbb", 2: b"aaaabbbb", 3: b"xxxxxxxx"})
    write_trace(tmp_path / "faults", 1, {0: b"aaaabbbb", 2: b"aaaaxxxx", 3: b"xxxxxxxx"})
    assert find_first_difference(tmp_path / "plain", tmp_path / "faults", 2).describe() == "step 2, on rank 1, in b"


def test_a_script_that_does_not_repeat_itself_is_named_as_the_cause(tmp_path, monkeypatch):
    write_trace(tmp_path / "plain", 0, {0: b"aaaabbbb"})
    write_trace(tmp_path / "again", 0, {0: b"xxxxxxxx"})
    monkeypatch.setattr(command, "_run_undisturbed", lambda *_: {"rank0": {"digest": "2"}})
    view = type("View", (), {"begin": staticmethod(print)})
    text = command._diagnose([], [], tmp_path, {"rank0": {"digest": "1"}}, view)
    assert "does not repeat itself" in text and "step 0, on rank 0, in a and 1 more" in text
