"""The job's condition and its count of failures: on a simulated cluster, and from the logs of older releases."""

import pytest
from msgspec import structs
from pytest import approx

from samestep._coordinator.core import requests
from samestep._coordinator.core.effects import Record
from samestep._protocol import events as e
from samestep._protocol import messages as m
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.charts import short_names
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.metrics import render_metrics
from samestep._tools.report.observation import Observation
from samestep._tools.report.page import render_report
from samestep._tools.report.summary import build_report, read_history
from tests.harness import ROOT
from tests.report.logs import incident, write_log
from tests.simulation.workers import Worker
from tests.simulation.world import World


class Observed(World):
    def __init__(self, settings=None, **options):
        super().__init__(**{"nodes": 2, "spares": 0, "steps": 10**6, **options})
        self.configure(**settings or {})
        self.history_so_far = RunHistory("run")
        self.listeners.append(self._record)
        self.run(6)

    def _record(self, _, effect):
        if isinstance(effect, Record):
            self.history_so_far.extend([structs.replace(effect.event, time=self.now)])

    def report(self):
        core = self.terms[max(self.terms)].core
        self.history_so_far.on_observed(Observation(requests.status(core.job, core.stalls), True, self.now))
        return build_report([self.history_so_far], ReportInputs())

    def condition(self):
        return self.report()["runs"][0]["condition"]

    def run_until(self, condition):
        for _ in range(4000):
            if self.condition() == condition:
                return self.report()
            self.run(0.05)
        raise AssertionError(f"the job is {self.condition()}")

    def stand_still(self, monkeypatch, work=m.Work.NONE, **activity):
        """Every worker's heartbeat stays as it is."""
        sign = Worker.sign
        activity = {"region": m.Region.BETWEEN, "function": "", "waiting": False, **activity}
        first = {}

        def sign_alike(worker):
            seen = first.setdefault(worker, sign(worker))
            return structs.replace(seen, activity=structs.replace(seen.activity, **activity), work=work)

        monkeypatch.setattr(Worker, "sign", sign_alike)


@pytest.mark.parametrize(
    ("settings", "activity", "limit_s"),
    [
        ({}, {}, 10),
        ({}, {"work": m.Work.BUSY}, 10),  # a loader that spins
        ({"hang_timeout_s": 4.0}, {}, 4),
        ({}, {"longest_step_s": 20.0}, 60),
        ({}, {"region": m.Region.PROTECTED}, 100),
    ],
)
def test_a_stall_is_noticed_after_its_limit_and_counted_from_its_start(settings, activity, limit_s, monkeypatch):
    world = Observed(settings)
    world.stand_still(monkeypatch, **activity)
    world.run(limit_s - 1)
    assert (world.condition(), world.report()["goodput"]) == ("running", 1)
    world.run(3)
    assert world.condition() == "stalled"
    monkeypatch.undo()
    world.run(5)
    assert world.condition() == "running" and not world.oracle.incidents
    assert world.report()["time_s"]["stalled"] == approx(limit_s + 2, abs=1)


@pytest.mark.parametrize("activity", [{"work": m.Work.ADVANCING}, {"region": m.Region.HELD}])
def test_an_evaluation_or_a_hold_is_no_stall(activity, monkeypatch):
    world = Observed()
    world.stand_still(monkeypatch, **activity)
    world.run(120)
    report = world.report()
    assert (world.condition(), report["goodput"]) == ("running", 1)
    assert report["runs"][0]["last_step_age_s"] == approx(120, abs=2)


def test_the_wait_for_a_node_that_comes_back_is_no_copy():
    world = Observed()
    node = world.named("b")
    world.freeze(node)
    world.run_until("waiting_for_spare")
    world.run(40)
    assert world.report()["detailed_time_s"]["spare_wait"] == approx(40, abs=0.5)
    assert b"samestep_spare_wait_seconds 0" not in render_metrics(world.history_so_far)
    world.heal(node)
    (pause,) = world.run_until("running")["incidents"]
    assert pause["spare_wait_s"] == approx(40, abs=0.5) and pause["phases_s"]["copy"] < 2


def test_a_planned_move_is_not_called_a_recovery():
    world = Observed(spares=1)
    world.migrate(world.named("b"))
    assert "moved on request" in world.run_until("moving")["runs"][0]["detail"]
    assert world.run_until("running")["failures"] == 0


@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_signal_is_no_failure_and_hides_none(is_waiting):
    world = Observed(nodes=3)
    if is_waiting:
        world.cut_power(world.named("c"))
        world.run_until("waiting_for_spare")
    for node in world.living():
        world.terminate(node)
    assert world.run_until("stopping")["runs"][0]["detail"].startswith("stopped by SIGTERM")
    report = world.run_until("stopped")
    assert report["runs"][0]["headline"].startswith("Stopped by SIGTERM, saved at step")
    assert report["failures"] == is_waiting


def test_a_job_that_gives_up_with_its_state_lost_has_one_failure_with_loss():
    world = Observed(nodes=4)
    for name in "cd":
        world.cut_power(world.named(name))
    report = world.run_until("timed_out")
    assert report["runs"][0]["headline"].endswith("which samestep has not saved")
    (fatal,) = report["fatal_failures"]
    assert (report["failures"], report["no_loss_share"], fatal["ranks"]) == (1, 0, [2, 3])
    assert fatal["spare_wait_s"] == report["detailed_time_s"]["spare_wait"] == approx(90, abs=1)


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_result_that_is_not_exact_is_in_the_headline(is_strict):
    world = Observed({"is_strict": is_strict}, layout="replicas", local_spares=1)
    world.kill(world.named("b"))
    world.run(20, until=lambda: world.oracle.incidents)
    world.named("b").holders[1].send(m.WorkerNotice("its batch differs", inexact=True))
    world.run(3)
    report = world.report()
    run = report["runs"][0]
    if is_strict:
        assert run["headline"].startswith("Stopped by --strict") and "The last exact step" in run["detail"]
    else:
        assert run["condition"] == "running" and "The result is not exact" in run["headline"]
    assert report["failures"] == 1
    assert "The result is inexact: on rank 1, its batch differs" in render_report(report, [world.history_so_far], True)
    assert b"samestep_inexact_reasons 1.0" in render_metrics(world.history_so_far)


# From the event log alone.

START = [(0, e.RunStarted(1, ("x.py",), 2)), (0, e.RankAssigned(1, "a", 7)), (0, e.Progress(0)), (10, e.Progress(10))]
SYMPTOM = e.Fault(1, "a", 0, "saw a collective fail", 5, is_symptom=True)
SAVED = e.Checkpointed(10, "step-10")


def report_of(folder, events):
    return build_report([read_history(RunDirectory(write_log(folder, events)))], ReportInputs())


def last_pause(kind, ranks, pause_s):
    return e.Incident(1, kind, "why", ranks, 10, "disk", pause_s, 0, {"detect": 0, "regroup": pause_s})


@pytest.mark.parametrize(
    ("ending", "headline", "failures", "parts_s"),
    [
        (
            [SYMPTOM, SAVED, last_pause("planned", (), 20), e.RunEnded("failed", 1, 10, "stopped by SIGINT")],
            "Stopped by SIGINT, saved at step 10",
            0,
            {"save": 20},
        ),
        (
            [SAVED, last_pause("unplanned", (1,), 20), e.RunEnded("failed", 75, 10, "no spare was ready within 18 s")],
            "Timed out waiting for a spare, saved at step 10",
            1,
            {"spare_wait": 20},
        ),
        (
            [e.Fault(1, "a", 1, "raised", 1), e.RunEnded("failed", 1, 10, "rank 1 raised again:\nTraceback")],
            "Failed at step 10, which samestep has not saved",
            1,
            {"stalled": 20},
        ),
        ([], "The event log stops at step 10", 0, {}),
    ],
)
def test_the_endings_of_an_older_release(ending, headline, failures, parts_s, tmp_path):
    report = report_of(tmp_path, [*START, *((30, event) for event in ending)])
    assert (report["runs"][0]["headline"], report["failures"]) == (headline, failures)
    assert {part: seconds for part, seconds in report["detailed_time_s"].items() if seconds} == {"useful": 10} | parts_s
    assert not any(one["first_cause"] for one in report["incidents"])


def test_the_released_sample_was_stopped():
    history = read_history(RunDirectory(ROOT / "tests" / "samples" / "run-1"))
    report = build_report([history], ReportInputs())
    assert (report["runs"][0]["headline"], report["failures"]) == ("Stopped by SIGTERM, saved at step 7", 1)


def test_a_stall_that_turns_out_to_be_a_hang_counts_once(tmp_path):
    events = [
        (20, e.Stall(10, 10, False)),
        (40, e.Stall(10, 30, True)),
        (45, incident(1, [1], 10, 33, detect=28, start=5)),
    ]
    times_s = report_of(tmp_path, [*START, *events, (55, e.RunEnded("finished", 0, 20))])["time_s"]
    assert [times_s[part] for part in ("useful", "stalled", "detect")] == [20, 2, 28]


def test_a_job_that_was_killed_is_one_failure_before_and_after_it_resumes(tmp_path):
    (tmp_path / "lock").touch()
    report = report_of(tmp_path, START)
    assert (report["runs"][0]["condition"], report["failures"], report["no_loss_share"]) == ("killed", 1, 0)
    resumed = [(50, START[0][1]), (60, incident(1, [], 10, 10, lost=4)), (70, e.RunEnded("finished", 0, 20))]
    assert report_of(tmp_path, resumed)["failures"] == 1


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["gpu-01", "gpu-02"], ["gpu-01", "gpu-02"]),
        (["ip-10-0-3-17.ec2.internal", "ip-10-0-4-17.ec2.internal"], ["…3…", "…4…"]),
        (
            ["train-llama-70b-worker-7", "train-llama-70b-worker-12", "lonely-spare-node"],
            ["…7", "…12", "lonely-spare-node"],
        ),
        (["east-gpu-node-1", "east-gpu-node-2", "west-gpu-node-1", "west-gpu-node-2"], None),
        (["a3megagpupoolnode0017", "a3megagpupoolnode0018"], ["…0017", "…0018"]),
    ],
)
def test_long_node_names_are_told_apart_by_their_first_characters(names, expected):
    assert [short_names(names)[name] for name in names] == (expected or names)
