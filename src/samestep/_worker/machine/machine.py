"""The worker's side of the commit and recovery protocol: events go in, and effects come out."""

import logging
from collections.abc import Callable

from samestep._protocol import messages as m
from samestep._protocol.points import Holdings, Point, Policy, Position
from samestep._worker.machine import effects as e
from samestep._worker.machine.progress import CallKind, CallPlan, RankProgress
from samestep._worker.machine.states import (
    AWAITING_ORDERS,
    CATCHING_UP,
    IN_CALL,
    INTERRUPTIONS,
    TRANSITIONS,
    State,
    Trigger,
)
from samestep._worker.machine.votes import Vote, is_checked_after_recovery

Effects = list[e.WorkerEffect]

_log = logging.getLogger(__name__)
_REPLICAS_DIFFER = "ranks that were replicas now hold different weights, so each has a backup from here on"
_NO_CALL = CallKind("", "", is_step=False, counts_as_step=False)
# For the rest of a step that the lost worker had committed. It is not timed as a step, since it is only part of one.
_PLAN_AFTER_COMMIT = CallPlan(is_logged=False, commits_at_end=False, copies_all_state=False, region=m.Region.BETWEEN)
_IN_EVERY_STEP = (Trigger.ENTER_CALL, Trigger.BEGIN_BODY, Trigger.VOTE, Trigger.COMMIT, Trigger.LEAVE_CALL)
_WITHIN_A_REGION = (Trigger.BEGIN_BODY, Trigger.VOTE, Trigger.COMMIT)
_REGIONS = {
    State.BETWEEN_CALLS: m.Region.BETWEEN,
    State.FINISHED: m.Region.FINISHED,
    State.RELEASED: m.Region.FINISHED,
}


class WorkerMachine:
    """Decides what a worker does next. The real worker and the simulator both run this class.

    What must stay true:
    - A call commits only when this rank has the sum of all votes, or the coordinator says that another rank had it.
    - A rank that has voted and not heard the result neither commits nor redoes the call by itself.
    - Its position is reported only while it is HALTED, when its tensors stand still.

    The script's thread makes all transitions. `on_order_arrived` and the read-only properties are also used by the
    control thread, so that a rank which is blocked in a collective still hears a Halt.
    """

    def __init__(self, start: m.Start, world_size: int) -> None:
        self.state = State.PREPARING if start == m.Start.FROM_SNAPSHOT else State.SETUP
        self.base_state = self.state  # the same, but during an interruption the state that was interrupted
        self.progress = RankProgress()
        self.call = _NO_CALL
        self.plan = _PLAN_AFTER_COMMIT
        self.resume: m.Resume | None = None  # a replacement's latest plan
        self.is_new_to_job = start != m.Start.FIRST  # until its first vote is counted
        self.proposals: set[m.StepRequest] = set()  # for its next vote to announce
        self.step_requests: set[m.StepRequest] = set()  # that a vote has announced to all ranks
        self.is_full_checksum_due = False
        self.steps_at_last_full_checksum: int | None = None
        self.recovered_at_call: int | None = None  # where the last recovery went on from
        self._world_size = world_size
        self._halted_for: int | None = None  # the generation of the recovery under way, once it knows of one
        self._hold_at_step: int | None = None
        self._votes: tuple[Vote, Vote] | None = None  # its own and the sum, until the call's fate is known
        self._on_region: Callable[[m.Region], None] | None = None

    def tell_regions_to(self, listener: Callable[[m.Region], None]) -> None:
        """It is called in every step, so it must be quick."""
        self._on_region = listener

    def _fire(self, trigger: Trigger) -> None:
        if (self.state, trigger) not in TRANSITIONS:
            raise RuntimeError(f"samestep has a bug: a worker in state {self.state.name} got {trigger.name}")
        target = TRANSITIONS[self.state, trigger] or self.base_state
        if trigger not in _IN_EVERY_STEP:
            _log.debug("%s -> %s on %s, at %s", self.state.name, target.name, trigger.name, self.progress.at)
        self.state = target
        if target not in INTERRUPTIONS:
            self.base_state = target
        if self._on_region and trigger not in _WITHIN_A_REGION:
            self._on_region(self._region())

    @property
    def awaits_order(self) -> bool:
        return self.state in AWAITING_ORDERS

    @property
    def is_in_setup(self) -> bool:
        return self.state in (State.SETUP, State.PREPARING)

    @property
    def is_catching_up(self) -> bool:
        """In a replacement that has yet to reach the place where the lost worker was."""
        return self.base_state in CATCHING_UP

    @property
    def is_warming_up(self) -> bool:
        return self.state is State.WARMING_UP

    @property
    def has_committed(self) -> bool:
        return self.base_state is State.COMMITTED

    @property
    def is_undecided(self) -> bool:
        """Whether it has voted, and does not know if the call committed."""
        return self.base_state is State.VOTING

    @property
    def has_finished(self) -> bool:
        return self.base_state in (State.FINISHED, State.RELEASED)

    def _region(self) -> m.Region:
        if self.state is State.HELD:
            return m.Region.HELD
        if self.state is State.WARMING_UP:
            return m.Region.SETUP
        if self.base_state in IN_CALL:
            return self.plan.region
        return _REGIONS.get(self.base_state, m.Region.SETUP)

    def activity(self, collective_ticks: int = 0, waiting: bool = False, connecting: bool = False) -> m.Activity:
        progress = self.progress
        return m.Activity(
            region=self._region(),
            calls=progress.at.call if self.call.name else progress.counters.calls,
            steps=progress.counters.steps_done,
            function=self.call.name,
            ticks=progress.ticks + collective_ticks,
            waiting=waiting or self.state is State.DIVERGED,
            connecting=connecting,
            ran_out=progress.has_run_out,
            longest_step_s=progress.longest_step_s,
        )

    def position(self, repeats_from: Point | None, donor_port: int | None, holdings: Holdings) -> Position:
        progress = self.progress
        return Position(
            at=progress.at,
            function=self.call.name,
            committed=progress.committed,
            steps=progress.committed_steps,
            policy=progress.policy,
            undecided=self.is_undecided,
            repeats_from=repeats_from,
            donor_port=None if progress.are_weights_in_flux else donor_port,
            holdings=holdings,
        )

    # The script's way through a marked call.

    def end_setup(self) -> Effects:
        self._fire(Trigger.END_SETUP)
        return [e.Report(m.Prepared())] if self.state is State.AWAITING_PLAN else []

    def enter_call(self, kind: CallKind) -> None:
        self.progress.enter_call()
        self.call = kind
        self.plan_call()
        self._fire(Trigger.ENTER_CALL)

    def plan_call(self) -> None:
        self.plan = self.progress.plan_call(self.call)

    def take_request(self, request: m.StepRequest) -> bool:
        is_requested = request in self.step_requests
        self.step_requests.discard(request)
        return is_requested

    @property
    def must_hold(self) -> bool:
        is_at_drill_step = self._hold_at_step is not None and self.progress.counters.steps_done >= self._hold_at_step
        return is_at_drill_step or m.StepRequest.PAUSE in self.step_requests

    def hold(self) -> Effects:
        self._fire(Trigger.HOLD)
        report = m.AtBoundary(self.progress.at.call, paused=m.StepRequest.PAUSE in self.step_requests)
        return [e.Report(self.activity()), e.Report(report)]

    def begin_body(self) -> None:
        self._fire(Trigger.BEGIN_BODY)

    def redo_call(self) -> None:
        self._fire(Trigger.REDO)

    def begin_vote(self) -> None:
        self._votes = None
        self._fire(Trigger.VOTE)

    def on_vote_result(self, own: Vote, total: Vote | None) -> Effects:
        """`total` is None if the groups were aborted first."""
        if total is None:
            return self.on_collective_failed()
        if total.call != own.call * self._world_size:
            self._fire(Trigger.NO_COMMIT)
            self._fire(Trigger.DIVERGE)
            return []
        self._votes = own, total
        # All ranks read the same sum, so none commits a step that replicas began with different weights.
        if Policy.REPLICAS_DIFFER in self.progress.policy or not total.shows_different_replicas(self._world_size):
            return self._commit()
        if not self.plan.is_logged:
            return [e.Report(m.ReplicasDiffer(self.progress.at.call)), *self.on_collective_failed()]
        # This step can't be redone. The ranks back up what they had left to their replicas, and vote again.
        self._fire(Trigger.NO_COMMIT)
        return self._stop_trusting_replicas()

    def _stop_trusting_replicas(self) -> Effects:
        was_trusting = self.progress.trusts_replicas
        had_agreed = self.progress.at.call > 0 and Policy.REPLICAS_DIFFER not in self.progress.policy
        self.progress.learn(Policy.REPLICAS_DIFFER)
        # Right after a recovery this means that it has lost state.
        if had_agreed and (self.is_new_to_job or self.recovered_at_call == self.progress.at.call):
            return [e.Report(m.WorkerNotice(_REPLICAS_DIFFER, inexact=True))]
        return [e.Report(m.WorkerNotice(f"warning: {_REPLICAS_DIFFER}"))] if was_trusting else []

    def _commit(self) -> Effects:
        self._fire(Trigger.COMMIT)
        self.progress.commit(self.call.counts_as_step)
        return self._learn_from(*self._votes) if self._votes else []

    def _learn_from(self, own: Vote, total: Vote) -> Effects:
        for request, is_proposed_here, is_proposed in (
            (m.StepRequest.PAUSE, own.pause, total.pause),
            (m.StepRequest.CHECKPOINT, own.checkpoint, total.checkpoint),
            (m.StepRequest.BACKUP, own.backup, total.backup),
        ):
            if is_proposed_here:
                self.proposals.discard(request)
            if is_proposed:
                self.step_requests.add(request)
        progress = self.progress
        effects = self._stop_trusting_replicas() if total.shows_different_replicas(self._world_size) else []
        if total.wants_undo:
            progress.learn(Policy.UNDO)
        if not (total.unsettled or progress.is_settled):
            progress.learn(Policy.SETTLED)
        if total.is_fully_checked(self._world_size):
            self.is_full_checksum_due = False
            self.steps_at_last_full_checksum = progress.committed_steps
        self.is_full_checksum_due |= total.can_afford_full_checksum == self._world_size
        if self.recovered_at_call is not None:
            self.is_full_checksum_due |= is_checked_after_recovery(progress.at.call + 1 - self.recovered_at_call)
        self.is_new_to_job = False
        return effects

    def leave_call(self) -> None:
        """Also after an exception, which may have come before the call was entered."""
        if self.state in IN_CALL:
            self._fire(Trigger.LEAVE_CALL)
        self.call = _NO_CALL
        self.progress.leave_call()

    def finish(self) -> Effects:
        self._fire(Trigger.FINISH)
        counters = self.progress.counters
        return [e.Report(self.activity()), e.Report(m.Finished(counters.calls, counters.steps_done))]

    # A replacement's way into the job.

    def begin_warm_up(self) -> None:
        self._fire(Trigger.WARM_UP)

    def on_copy_done(self) -> None:
        self._fire(Trigger.COPY_DONE)

    def on_copy_failed(self, error: str) -> Effects:
        """If the donor has died, the coordinator names others. If its link was down, it names the same again."""
        assert self.resume
        self._fire(Trigger.COPY_FAILED)
        return [e.Report(m.CollectiveFailed(self.resume.generation, f"a donor failed: {error}"))]

    def take_over_commit(self, kind: CallKind) -> None:
        """The lost worker died after this call had committed, and before it returned."""
        self.call = kind
        self.plan = _PLAN_AFTER_COMMIT
        self._commit()

    def join(self, report: m.Restored) -> Effects:
        """It has the lost worker's state, and from here on is a worker like any other."""
        if self.state is State.REPLAYING:
            self._fire(Trigger.CATCH_UP)
        self._fire(Trigger.JOIN)
        return [e.Report(report)]

    # A recovery.

    def on_collective_failed(self) -> Effects:
        self._fire(Trigger.COLLECTIVE_FAILED)
        report: Effects = [e.ReportFailure()] if self._halted_for is None else []
        return [e.AbortCollectives(), *report, e.Drain()]

    def on_drained(self) -> Effects:
        self._fire(Trigger.STOPPED)
        return self._report_position()

    def _report_position(self) -> Effects:
        return [] if self._halted_for is None else [e.ReportPosition(self._halted_for)]

    def on_superseded(self) -> None:
        self._fire(Trigger.SUPERSEDED)

    def on_reconnected(self, go: m.Go) -> Effects:
        self._fire(Trigger.GO_BACK)
        return [e.Report(m.Running(go.generation)), e.RepeatCollectives(go.point)]

    def end_interruption(self) -> None:
        """After a warm-up, or when an exception such as KeyboardInterrupt takes the script out of a wait."""
        if self.state in INTERRUPTIONS:
            self._fire(Trigger.GO_BACK)

    # The coordinator's orders.

    def on_order_arrived(self, order: m.Order) -> Effects:
        """In the control thread, at once. `on_order` gets the same order when the script's thread next waits."""
        match order:
            case m.Halt():
                self.proposals.clear()
                return [e.AbortCollectives(order.generation), e.AcknowledgeHalt(order.generation)]
            case m.Abort():
                return [e.AbortKernels()]
            case m.Propose():
                self.proposals.add(order.step_request)
            case m.HoldAtStep():
                self._hold_at_step = order.step
        return []

    def on_order(self, order: m.Order) -> Effects:
        """An order that means nothing in the present state is out of date, and is ignored."""
        if isinstance(order, m.Halt):
            self._halted_for = order.generation
        match self.state, order:
            case State.HALTED | State.AWAITING_PLAN, m.Connect() as connect:
                return [e.ConnectAhead(connect.generation)]
            case State.HALTED, _:
                return self._on_order_while_halted(order)
            case State.HELD, m.Halt() | m.HoldAtStep() | m.Unpause():
                if isinstance(order, m.Unpause):
                    self.step_requests.discard(m.StepRequest.PAUSE)
                self._fire(Trigger.GO_BACK)
                self.progress.tick()
            case State.DIVERGED, m.Halt():
                self._fire(Trigger.GO_BACK)
            case State.AWAITING_PLAN, m.Resume() as resume:
                self.resume = resume
                self._fire(Trigger.GET_PLAN)
            case State.FINISHED, m.Release():
                self._fire(Trigger.RELEASE)
        return []

    def _on_order_while_halted(self, order: m.Order) -> Effects:
        match order:
            case m.Halt():
                return self._report_position()
            case m.CommitDecision() if self.is_undecided:
                # The groups are still aborted, so the script soon stops again, at a place that is certain.
                self._fire(Trigger.GO_BACK)
                if order.committed:
                    return self._commit()
                self._fire(Trigger.NO_COMMIT)
            case m.Repair():
                return [e.RepairWeights(order), *self._report_position()]
            case m.Spill():
                return [e.SpillWeights(order), *([] if order.with_replicas else self._report_position())]
            case m.Release():
                self._fire(Trigger.RELEASE)
            case m.Go():
                self._fire(Trigger.GO)
                self._halted_for = None
                self.progress.learn(order.policy)
                self.step_requests.clear()
                self.is_full_checksum_due = True
                self.recovered_at_call = order.point.call
                return [e.Rejoin(order)]
        return []
