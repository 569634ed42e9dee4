"""The worker's state machine by itself. tests/simulation runs it against the real coordinator."""

import pytest

from samestep._protocol import messages as m
from samestep._protocol.points import Holdings, Phase, Point, Policy
from samestep._snapshots.replay_log import Counters
from samestep._worker.machine import effects as e
from samestep._worker.machine import states
from samestep._worker.machine.machine import WorkerMachine
from samestep._worker.machine.progress import CallKind
from samestep._worker.machine.states import State, Trigger
from samestep._worker.machine.votes import Vote

RANKS = 2
STEP = CallKind("step", "step", is_step=True, counts_as_step=True)
ENTRY = Point(5, Phase.ENTRY)
COMMIT = Point(5, Phase.COMMIT)
OWN = Vote(call=7)
AGREED = Vote(call=7 * RANKS)


def at_entry():
    """Of the sixth step."""
    machine = WorkerMachine(m.Start.FIRST, RANKS)
    machine.end_setup()
    machine.progress.adopt(Counters(calls=5, committed=4, steps_done=5, by_function={"step": 5}))
    machine.progress.learn(Policy.SETTLED)
    machine.enter_call(STEP)
    return machine


def voting():
    machine = at_entry()
    machine.begin_body()
    machine.begin_vote()
    return machine


def halt(machine, generation=1):
    machine.on_collective_failed()
    machine.on_drained()
    assert machine.on_order(m.Halt(generation)) == [e.ReportPosition(generation)]


def position(machine):
    return machine.position(None, 1234, Holdings())


def test_every_state_is_reached_and_drawn_and_only_released_is_a_dead_end():
    assert set(states.TRANSITIONS.values()) - {None} | {State.SETUP, State.PREPARING} == set(State)
    assert {state for state, _ in states.TRANSITIONS} == set(State) - {State.RELEASED}
    assert {trigger for _, trigger in states.TRANSITIONS} == set(Trigger)
    assert [state.name for state in State if state.name not in states.__doc__] == []


def test_the_sum_of_all_votes_commits_a_step():
    machine = voting()
    assert machine.on_vote_result(OWN, AGREED) == []
    assert (machine.state, position(machine).at, position(machine).steps) == (State.COMMITTED, COMMIT, 6)


@pytest.mark.parametrize(
    ("committed", "state", "at"), [(True, State.COMMITTED, COMMIT), (False, State.COMPUTING, ENTRY)]
)
def test_a_rank_whose_vote_failed_waits_for_the_coordinators_decision(committed, state, at):
    machine = voting()
    assert machine.on_vote_result(OWN, None) == [e.AbortCollectives(), e.ReportFailure(), e.Drain()]
    assert machine.on_drained() == []
    machine.on_order(m.Halt(1))
    assert machine.awaits_order and position(machine).undecided
    machine.on_order(m.CommitDecision(committed))
    assert (machine.state, machine.progress.at, machine.is_undecided) == (state, at, False)
    assert e.ReportFailure() not in machine.on_collective_failed(), "the coordinator knows of this failure"
    assert machine.on_drained() == [e.ReportPosition(1)]


def test_a_recovery_returns_to_the_state_that_it_interrupted_however_often_it_starts_over():
    machine = at_entry()
    halt(machine)
    machine.on_order(m.Go(1, ENTRY, 0))
    machine.on_superseded()
    assert machine.on_order(m.Halt(2)) == [e.ReportPosition(2)]
    machine.on_order(m.Go(2, ENTRY, 0))
    halt(machine, 3)
    go = m.Go(3, ENTRY, Policy.UNDO)
    assert machine.on_order(go) == [e.Rejoin(go)]
    assert machine.on_reconnected(go) == [e.Report(m.Running(3)), e.RepeatCollectives(ENTRY)]
    assert machine.state is State.AT_ENTRY and Policy.UNDO in machine.progress.policy


@pytest.mark.parametrize("order", [m.CommitDecision(True), m.Unpause(), m.Resume(0, ENTRY, 4, ()), m.Abort()])
def test_an_order_that_is_out_of_date_changes_nothing(order):
    machine = at_entry()
    halt(machine)
    assert machine.on_order(order) == []
    assert (machine.state, machine.progress.committed) == (State.HALTED, 4)


def test_a_step_that_replicas_began_with_different_weights_is_not_committed():
    machine = voting()
    effects = machine.on_vote_result(OWN, AGREED._replace(sample_checksum=1))
    assert effects[0] == e.Report(m.ReplicasDiffer(5))
    assert machine.is_undecided and machine.progress.committed == 4


def test_ranks_in_different_calls_wait_for_the_coordinator():
    machine = voting()
    machine.on_vote_result(OWN, Vote(call=15))
    assert machine.awaits_order and machine.activity().waiting
    machine.on_order(m.Halt(1))
    assert (machine.state, machine.progress.committed) == (State.COMPUTING, 4)


def test_another_ranks_proposal_holds_this_one_before_its_next_step():
    machine = voting()
    machine.on_vote_result(OWN, AGREED._replace(pause=1))
    machine.progress.return_from_call(Counters(calls=6, committed=5, steps_done=6))
    machine.leave_call()
    machine.enter_call(STEP)
    assert machine.must_hold and e.Report(m.AtBoundary(6, paused=True)) in machine.hold()
    assert machine.activity().region == m.Region.HELD
    machine.on_order(m.Unpause())
    assert machine.state is State.AT_ENTRY and not machine.must_hold


def test_weights_in_the_middle_of_an_update_are_offered_to_no_one():
    machine = voting()
    machine.on_vote_result(OWN, AGREED)
    machine.progress.begin_weight_change()
    assert position(machine).donor_port is None
    machine.progress.end_weight_change()
    assert position(machine).donor_port == 1234


def test_a_replacement_asks_again_when_its_donor_fails():
    machine = WorkerMachine(m.Start.FROM_SNAPSHOT, RANKS)
    assert machine.end_setup() == [e.Report(m.Prepared())]
    machine.on_order(m.Resume(1, ENTRY, 4, ()))
    assert machine.on_copy_failed("reset") == [e.Report(m.CollectiveFailed(1, "a donor failed: reset"))]
    machine.on_order(m.Resume(2, ENTRY, 4, ()))
    machine.on_copy_done()
    assert machine.is_catching_up and machine.resume.generation == 2
    machine.join(m.Restored())
    assert machine.state is State.HALTED and not machine.is_catching_up


def test_an_exception_in_a_wait_leaves_the_machine_usable():
    machine = at_entry()
    halt(machine)
    machine.end_interruption()
    machine.leave_call()
    assert machine.finish()[-1] == e.Report(m.Finished(5, 5))


def test_a_transition_that_is_not_in_the_table_is_refused():
    with pytest.raises(RuntimeError, match="AT_ENTRY got VOTE"):
        at_entry().begin_vote()


@pytest.mark.parametrize(("calls", "is_inexact"), [(0, False), (1, True)])
def test_replicas_that_part_in_a_recovered_first_step_are_inexact_if_they_had_agreed(calls, is_inexact):
    machine = WorkerMachine(m.Start.FIRST, RANKS)
    machine.end_setup()
    machine.progress.adopt(Counters(calls=calls, committed=calls - 1))
    machine.enter_call(STEP)
    halt(machine)
    go = m.Go(1, Point(calls, Phase.ENTRY), 0)
    machine.on_order(go)
    machine.on_reconnected(go)
    machine.begin_body()
    machine.begin_vote()
    effects = machine.on_vote_result(OWN, AGREED._replace(sample_checksum=1))
    assert [effect.message.inexact for effect in effects] == [True] * is_inexact
