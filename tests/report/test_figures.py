"""The report's figures, against logs whose answers can be worked out by hand."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs
from pytest import approx
from rich.console import Console

from samestep._protocol import events as e
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._rundir.event_log import EventReader
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.observation import Observation
from samestep._tools.report.page import render_report
from samestep._tools.report.state import state_of
from samestep._tools.report.summary import build_report
from samestep._tools.report.views import show_status
from tests.report.logs import BEGAN_AT, by_hand, incident, write_log

INPUT_FLAGS = ["--tokens-per-step", "4k", "--flops-per-step", "1e14", "--peak-flops", "100T", "--price", 900]


@pytest.fixture
def run(tmp_path):
    return write_log(tmp_path / "first", by_hand())


def test_every_second_is_in_one_part(run, command):
    report = json.loads(command("report", run, "--json"))
    pauses = {"detect": 1, "start": 36, "copy": 5, "regroup": 2, "other": 0}
    assert report["time_s"] == {"useful": 400, **pauses, "redone": 50, "stalled": 0, "setup": 20, "stopped": 100}
    assert (report["wall_s"], report["training_s"], report["goodput"]) == (614, 494, round(400 / 494, 4))
    assert (report["steps"], report["steps_lost"], report["failures"], report["no_loss_share"]) == (400, 50, 2, 0.5)


def test_throughput_and_the_estimate(run, command):
    report = json.loads(command("report", run, "--json", *INPUT_FLAGS, "--checkpoint-interval", "3m"))
    clean = {"steps_per_s": 1, "tokens_per_s_per_gpu": 2000, "mfu": 0.5}
    assert report["throughput"]["without_pauses"] == approx(clean)
    assert report["throughput"]["with_pauses"] == approx({name: rate * 400 / 494 for name, rate in clean.items()})
    estimate = report["restart_estimate"]
    assert estimate["inputs"] == {"checkpoint_interval_s": 180, "init_s": 20, "is_init_measured": True, "price": 900}
    assert estimate["restart"]["time_s"] == (1 + 20 + 90) + 20 + (20 + 90)
    assert (estimate["actual"]["time_s"], estimate["saved"]["time_s"], estimate["saved"]["cost"]) == (94, 147, 73.5)
    # No more can be lost than had been trained.
    estimate = json.loads(command("report", run, "--json", "--init", 0))["restart_estimate"]
    assert (estimate["restart"]["time_s"], estimate["restart"]["cost"]) == (1 + 100 + 100, None)


def test_an_incident_has_its_moves_and_evidence(run, command):
    report = json.loads(command("report", run, "--json"))
    failure = report["incidents"][0]
    assert failure["moves"] == [{"ranks": [1], "from": "b", "to": "c"}]
    assert (failure["first_cause"]["node"], failure["first_cause"]["is_certain"]) == ("b", True)
    assert failure["evidence"] == [
        failure["first_cause"]["text"],
        "node b: GPU 3 has fallen off the bus (verdict: leave)",
        "NVRM: Xid 79, GPU 3 has fallen off the bus",
    ]
    assert [(verdict["node"], verdict["action"]) for verdict in report["verdicts"]] == [("a", "ignore"), ("b", "leave")]


def test_the_terminal_has_it_all_and_obeys_no_text(tmp_path, command):
    run = write_log(tmp_path, by_hand("[bold]b", "\x1b[2J[/red] off the bus"))
    shown = " ".join(command("report", run, *INPUT_FLAGS).split())
    for text in (
        "400 steps, 50 lost, goodput 81.0%",
        "1 of 2 failures lost no progress: 50.0%, below the 90%",
        "detect 1.00 s, start 6.00 s, copy 2.00 s, regroup 1.00 s rank 1: from [bold]b to c",
        "leave [2J[/red] off the bus NVRM: Xid 79",
        "Stopped, then resumed 100 s 16.3% Wall time 10.2 min",
        "MFU 40.5% 50.0%",
        "Saved (estimate) 2.8 min 0.0928 $83.50",
    ):
        assert text in shown
    assert "\x1b" not in shown


def test_runs_are_summed_by_their_time_and_size(run, tmp_path, command):
    # It goes on from a checkpoint of its own, whose steps are not its work.
    events = [(0, e.RunStarted(1, ("x.py",), 8)), (6, e.Progress(1000)), (106, e.RunEnded("finished", 0, 1100))]
    report = json.loads(command("report", run, write_log(tmp_path / "second", events), "--json", *INPUT_FLAGS))
    assert [(run["name"], run["goodput"]) for run in report["runs"]] == [("first", 0.8097), ("second", 1)]
    assert (report["wall_s"], report["goodput"]) == (720, round(500 / 594, 4))
    assert report["throughput"]["without_pauses"]["tokens_per_s_per_gpu"] == approx(500 * 4000 / (400 * 2 + 100 * 8))


def test_time_that_led_nowhere_is_not_goodput(tmp_path, command):
    start = e.RunStarted(1, ("x.py",), 1)
    events = [(0, start), (0, e.Progress(0)), (40, e.Progress(40)), (40, start), (40, e.Progress(0))]
    events += [(100, e.Progress(60)), (200, e.RunEnded("failed", 75, 60, "no spare came"))]
    report = json.loads(command("report", write_log(tmp_path, events), "--json"))
    assert [report["time_s"][part] for part in ("useful", "redone", "stalled")] == [60, 40, 100]
    assert "did not finish: no spare came" in command("report", tmp_path)


def test_a_torn_log_still_gives_a_report(run, command):
    whole = (run / "events.jsonl").read_bytes()
    lines = whole.splitlines(keepends=True)
    cut = [whole[:size] for size in range(0, len(whole), 53)]
    torn = [b"".join([*lines[:at], lines[at][:25], b"\0\0\n", *lines[at + 1 :]]) for at in range(len(lines))]
    for data in [whole[:5], *cut, *torn]:
        (run / "events.jsonl").write_bytes(data)
        report = json.loads(command("report", run, "--json"))
        assert sum(report["time_s"].values()) == approx(report["wall_s"])
        assert data not in torn or report["runs"][0]["torn_lines"] == 1
        command("report", run, "--html", run / "page.html")
    assert "has 1 torn line" in command("report", run)


def test_a_growing_log_is_read_once_and_whole(run):
    whole = (run / "events.jsonl").read_bytes()
    log = run / "growing"
    reader = EventReader(log)
    events = []
    for size in [*range(0, len(whole), 31), len(whole)]:
        log.write_bytes(whole[:size])
        events += reader.read(is_growing=True)
    assert (events, reader.torn_lines) == (list(EventReader(log).read()), 0)


SECONDS = st.floats(0, 100)
STEPS = st.integers(0, 50)
EVENTS = st.one_of(
    st.just(e.RunStarted(1, (), 2)),
    st.builds(e.Progress, STEPS),
    st.builds(e.RankAssigned, st.integers(0, 99), st.sampled_from("ab"), STEPS),
    st.builds(incident, STEPS, st.sets(STEPS, max_size=2), STEPS, SECONDS, lost=STEPS, detect=SECONDS, copy=SECONDS),
    st.builds(e.RunEnded, st.sampled_from(["finished", "failed"]), STEPS, STEPS),
    st.builds(e.Stall, STEPS, SECONDS, st.booleans()),
    st.builds(
        e.RunEnded,
        st.just("failed"),
        STEPS,
        STEPS,
        outcome=st.sampled_from(["failed", "stopped", "timed_out", "refused"]),
        pause=st.builds(e.OpenPause, st.booleans(), st.just("why"), st.just((0,)), SECONDS, SECONDS),
    ),
)


@given(st.lists(st.tuples(st.floats(-20, 100), EVENTS), min_size=1))
@settings(max_examples=150, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
def test_the_parts_add_up_whatever_the_log_says(gaps):
    """Clocks are stepped back, pauses overlap, and lines are missing."""
    at = BEGAN_AT
    history = RunHistory()
    for gap_s, event in gaps:
        at += gap_s
        history.extend([structs.replace(event, time=at)])
    report = build_report([history], ReportInputs())
    assert min(report["time_s"].values()) >= 0 and 0 <= report["goodput"] <= 1
    assert sum(report["time_s"].values()) == approx(history.last_at - history.began_at, abs=0.01)
    assert sum(report["detailed_time_s"].values()) == approx(report["wall_s"], abs=0.01)
    assert "Wall time" in render_report(report, [history])


def test_a_large_jobs_status_has_a_row_for_each_node():
    ranks = tuple(m.RankStatus(rank, f"n{rank // 64}", None if rank == 70 else 1) for rank in range(128))
    console = Console(width=100)
    history = RunHistory()
    history.on_observed(
        Observation(m.Status("running", 5, ranks, (m.SpareStatus("n2", 1, False),), condition="running"))
    )
    with console.capture() as shown:
        console.print(show_status(state_of(history)))
    rows = [" ".join(line.split()) for line in shown.get().splitlines()[2:]]
    assert rows == ["n0 0-63", "n1 64-127 no worker for rank 70", "n2 0 of 1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--price", "-2"], "--price: '-2' is negative"),
        (["--tokens-per-step", "nan"], "--tokens-per-step: can't read"),
        (["--peak-flops", "989"], "--peak-flops: '989' is too small"),
        (["--json", "--html", "x"], "not allowed with"),
        (["--html", "."], "can't write ."),
        (["."], "named twice"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, cause, run, command, monkeypatch):
    monkeypatch.chdir(run)
    with pytest.raises(SamestepError, match=cause):
        command("report", run, *arguments)
