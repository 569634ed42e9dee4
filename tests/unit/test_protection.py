"""What `status`, the page and the metrics say of the job's protection, on a simulated cluster."""

import dataclasses
import json

import pytest
from rich.console import Console

from samestep._cli.status import _as_json
from samestep._coordinator.core import requests
from samestep._coordinator.core.effects import Say
from samestep._protocol import messages as m
from samestep._tools.report.history import RunHistory
from samestep._tools.report.metrics import render_metrics
from samestep._tools.report.observation import Observation
from samestep._tools.report.state import state_of
from samestep._tools.report.views import show_status
from tests.simulation.world import World

WORKER_LOST = "the worker is lost, and no replacement has the state yet"
REPLICAS_LOST = "the replicas that protected the state are lost"


class Watched:
    def __init__(self, nodes, spares=0, layout="backups", workers=1, **settings):
        self.world = World(nodes=nodes, spares=spares, workers=workers, layout=layout, steps=10_000)
        self.world.settings = dataclasses.replace(self.world.settings, **settings)
        self.said = []
        self.world.listeners.append(lambda _, effect: isinstance(effect, Say) and self.said.append(effect.text))
        self.world.run(6)

    def status(self):
        core = self.world.terms[max(self.world.terms)].core
        return requests.status(core.job, core.stalls)

    def unprotected(self):
        return {rank.rank: rank.unprotected for rank in self.status().ranks if rank.unprotected}

    def run_until(self, state):
        self.world.run(60, until=lambda: self.status().state == state)
        assert self.status().state == state

    def lose(self, name):
        self.world.cut_power(self.world.named(name))
        self.run_until("waiting")


def test_protection_is_lost_with_a_node_and_back_after_the_next_commit():
    job = Watched(nodes=3)
    assert job.unprotected() == {} and job.status().protection.startswith("protected against the loss of one node")
    job.lose("c")
    status = job.status()
    assert job.unprotected() == {1: "the backup was on node c, which is lost", 2: WORKER_LOST}
    assert status.protection == (
        f"rank 1 not protected: the backup was on node c, which is lost; rank 2 not protected: {WORKER_LOST}; "
        "add --checkpoint-every to cover their state"
    )
    history = RunHistory()
    history.on_observed(Observation(status))
    state = state_of(history)
    assert [bool(rank["unprotected"]) for rank in json.loads(_as_json(state))["ranks"]] == [False, True, True]
    assert b"samestep_unprotected_ranks 2.0" in render_metrics(history)
    console = Console(width=300)
    with console.capture() as shown:
        console.print(show_status(state))
    assert status.protection in shown.get() and shown.get().count("not protected") == 4

    job.world.add("d")
    job.run_until("running")
    step = job.status().step
    assert job.unprotected() == {1: "the backup has yet to reach node d"}
    job.world.run(5, until=lambda: not job.unprotected())
    assert job.status().step == step + 1 and job.status().protection.startswith("protected against")


def test_a_node_that_comes_back_has_its_backups_still():
    job = Watched(nodes=2)
    node = job.world.named("b")
    job.world.freeze(node)
    job.run_until("waiting")
    assert job.unprotected().keys() == {0, 1}
    job.world.heal(node)
    job.run_until("recovering")
    assert job.unprotected() == {}


@pytest.mark.parametrize(
    ("nodes", "layout", "expected"),
    [
        (2, "replicas", {0: REPLICAS_LOST, 1: WORKER_LOST}),
        (3, "replicas", {1: WORKER_LOST}),
        (4, "hybrid", {1: WORKER_LOST, 3: REPLICAS_LOST}),
    ],
)
def test_a_rank_is_protected_while_a_replica_lives_on_another_node(nodes, layout, expected):
    job = Watched(nodes, layout=layout)
    job.lose("b")
    assert job.unprotected() == expected


def test_replicas_on_a_ranks_own_node_do_not_protect_it():
    job = Watched(nodes=2, layout="replicas", workers=2)
    job.lose("b")
    assert job.unprotected() == {0: REPLICAS_LOST, 1: REPLICAS_LOST, 2: WORKER_LOST, 3: WORKER_LOST}


def test_a_backup_outlives_the_worker_that_held_it():
    job = Watched(nodes=2)
    job.world.kill(job.world.named("b"))
    job.run_until("recovering")
    job.world.run(1, until=job.unprotected)
    assert job.unprotected() == {1: WORKER_LOST}
    job.run_until("running")
    assert job.unprotected() == {}


def test_a_new_coordinator_knows_what_was_lost_with_the_old_one():
    job = Watched(nodes=3)
    job.world.cut_power(job.world.named("a"))
    job.world.run(30)
    assert job.unprotected() == {0: WORKER_LOST, 2: "the backup was on node a, which is lost"}


def test_a_planned_move_leaves_a_backup_behind():
    job = Watched(nodes=2, spares=1)
    job.world.migrate(job.world.named("b"))
    job.world.run(10, until=lambda: job.world.oracle.incidents)
    assert job.unprotected() == {0: "the backup has yet to reach node c"}
    job.world.run(3)
    assert job.unprotected() == {}


def test_a_reported_gap_counts_until_it_is_over():
    job = Watched(nodes=2, checkpoint_every_s=3600.0)
    worker = job.world.named("b").holders[1]
    for gap, expected in [("no room", "rank 1 not protected: no room; checkpoints cover its state"), ("", "protected")]:
        worker.send(m.ProtectionReport(0, 1, 1, settled=True, gap=gap))
        job.world.run(1)
        assert job.status().protection.startswith(expected)
    assert "warning: no room" in job.said


def test_checkpoints_that_are_overdue_are_not_said_to_cover_the_job():
    job = Watched(nodes=2, checkpoint_every_s=5.0)  # a simulated worker never stages one
    assert job.status().protection.endswith("; checkpoints cover more")
    job.world.run(40)
    assert job.status().protection.endswith("; a checkpoint is overdue, so checkpoints may not cover more")
    job.lose("b")
    assert job.status().protection.endswith("; a checkpoint is overdue, so checkpoints may not cover their state")


@pytest.mark.parametrize(
    ("layout", "every", "expected", "unprotected"),
    [
        ("backups", 0, "ranks 0-1 not protected: some state has no replica, and --backup-every is off; add", 2),
        ("backups", 10, "in all); a failure may redo up to 10 steps (--backup-every); add", 0),
        ("backups", 1, "in all); add", 0),
        ("replicas", 0, "in all); add", 0),
        ("replicas", 10, "in all); add", 0),
    ],
)
def test_the_console_and_the_status_tell_what_rare_backups_cost(layout, every, expected, unprotected):
    job = Watched(nodes=2, layout=layout, backup_every=every)
    assert expected in job.status().protection and job.said.count(job.status().protection) == 1
    assert len(job.unprotected()) == unprotected
