"""One marked call: entry, any number of tries, commit, return."""

import sys
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from samestep._compat.parallelism import is_zero
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import Phase, Point, Policy
from samestep._snapshots.replay_log import Called, Committing, Entered, Moment, Returned
from samestep._snapshots.serialization import try_serialize
from samestep._snapshots.tensors import dtype_name
from samestep._worker import commit, stamps
from samestep._worker.collectives import vote
from samestep._worker.collectives.dispatcher import Dropped, Mode, is_inside_model
from samestep._worker.collectives.ops import Op
from samestep._worker.commit import FIRST_CALLS
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import GAP_BYTES, RECORDED_STEP_BYTES
from samestep._worker.state import variables
from samestep._worker.state.arguments import Arguments
from samestep._worker.updates import Updates

if TYPE_CHECKING:
    from samestep._worker.session import Session
    from samestep._worker.tail import Tail

STEP_RESULT_BYTES = 4 << 20
PROTECTED_RESULT_BYTES = 256 << 20


class Call:
    def __init__(self, session: "Session", marked: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.session, self.marked = session, marked
        self.progress, self.client, self.dispatcher = session.progress, session.client, session.dispatcher
        self.registry, self.writer = session.registry, session.writer
        self.arguments = Arguments(marked.name, args, kwargs, session.attached_ids)
        self.frame: FrameType | None = None
        self.tail: Tail | None = None  # set in a replacement that finishes the lost worker's call
        self.is_logged = self.commits_at_end = self.has_committed = self._is_whole = False

    def run(self, is_resumed: bool = False) -> Any:
        session, progress = self.session, self.progress
        session.close_gap(None)
        session.warm_up.catch_up(self)
        if self.registry.wrappers.uses_join():
            raise SamestepError("samestep can't protect DDP's join(); give every rank the same number of batches")
        calls = progress.counters.calls
        if not progress.policy & Policy.SETTLED or calls & (calls - 1) == 0:
            self.registry.scan()
        self.registry.scan_if_grown()
        self.registry.wrappers.reshard()
        self.point = progress.at = Point(calls, Phase.ENTRY)
        self.dispatcher.reach(self.point)
        progress.function, progress.ran_out, progress.dirty = self.marked.name, False, False
        moment, self._own = session.capture()
        self._entered = Entered(self.marked.name, self.arguments.fingerprint, moment)
        self._enter(is_resumed)
        if session.replacement:
            session.replacement.check_replica_state()
        try:
            while True:
                self._await_clear_way()
                try:
                    return self._try()
                except Dropped:
                    pass
                self._roll_back()
        finally:
            self.close()

    def _enter(self, is_resumed: bool) -> None:
        progress, is_step = self.progress, self.marked.is_step
        earlier = progress.counters.by_function.get(self.marked.name, 0)
        self._policy = progress.policy
        self.is_logged = is_step and (earlier < FIRST_CALLS or not progress.policy & Policy.SETTLED)
        self.commits_at_end = self.is_logged or not is_step or bool(progress.policy & Policy.UNDO)
        # An evaluation may swap other weights in for a while. One that runs every step can't afford a copy for that.
        is_rare = earlier < FIRST_CALLS or 2 * earlier < progress.counters.steps_done
        self._is_whole = self.commits_at_end if is_step else is_rare
        progress.region = m.Region.FIRST_STEPS if self.is_logged else m.Region.STEP if is_step else m.Region.PROTECTED
        self.writer.enter(self.point, self._entered, self._own, self._is_whole, is_resumed)

    def _await_clear_way(self) -> None:
        progress = self.progress
        while True:
            self.writer.mirror_entry()
            if self.marked.is_step:
                if m.StepRequest.CHECKPOINT in progress.step_requests:
                    progress.step_requests.discard(m.StepRequest.CHECKPOINT)
                    self.writer.stage_checkpoint(self._entered, self._own, self.client.assignment.rank)
                self.client.hold_at_boundary()
            if not self.client.pool.is_cut:
                return
            self.client.recover()
            self.dispatcher.settle()
            # Another policy means that it missed the result of the last vote.
            if self.session.audit.take_repaired() or progress.policy != self._policy:
                self._enter(is_resumed=False)
                self.writer.report()

    def _try(self) -> Any:
        session, dispatcher = self.session, self.dispatcher
        started, generation = time.monotonic(), self.client.pool.generation
        self.updates = Updates(self.registry, dispatcher, look_closely=self.is_logged)
        self.progress.dirty = self.is_logged
        dispatcher.mode = Mode.LOGGED if self.is_logged else Mode.DROPPABLE
        dispatcher.drop_at_once = not self.marked.is_step
        if self.is_logged:
            self.client.recorder.restart(RECORDED_STEP_BYTES, is_recorded_step=True)
            self._recorded_step = session.warm_up.begin_recorded_step(self)
        elif self.marked.is_step:
            session.workload.begin_step()
        try:
            result = self.run_body()
        except Dropped:
            raise
        except BaseException as error:
            stamps.of_error(error)
            if isinstance(error, Exception) and self._is_poisoned():
                # Made-up values can trip anything, so this is part of the failure.
                self.client.await_device()
                self._is_clean = self.registry.wrappers.clean_after_exception()
                raise Dropped from None
            self._note_raise(error)
            raise
        self.finish(result)
        if self.marked.is_step and not self.is_logged and generation == self.client.pool.generation:
            self.progress.longest_step_s = max(self.progress.longest_step_s, time.monotonic() - started)
        return result

    def run_body(self) -> Any:
        self.session.call, self.frame, self._is_clean = self, sys._getframe(), True
        try:
            return self.marked.body(*self.arguments.args, **self.arguments.kwargs)
        finally:
            self.session.call = self.frame = None
            self.dispatcher.inputs_stand_still = False

    def _is_poisoned(self) -> bool:
        return self.client.pool.is_cut and not self.has_committed and not self.is_logged

    def _roll_back(self) -> None:
        self.client.await_device()  # the dropped try's kernels may still be writing, on any stream
        self.dispatcher.settle()
        self.dispatcher.mode = Mode.LOGGED
        changed = bool(self.updates.begun and self.commits_at_end) or self.updates.weights_changed()
        shelf = self.writer.undo_shelf(self.point)
        if changed and not (self._is_whole and shelf):
            self.progress.dirty = True
            self.client.resign("could not undo a step that had changed its weights")
        if self._own.large and shelf is None:
            self.client.resign("had no copy to undo a step from")
        self.registry.wrappers.reshard()
        self.registry.restore_all(self._entered.moment.own, shelf, self.registry.units if self._is_whole else {})
        self.arguments.restore()
        self.progress.dirty = False
        if not self._is_clean:
            self.client.resign("could not leave a failed step cleanly")

    def _note_raise(self, error: BaseException) -> None:
        """The script may catch this and go on, so the call counts, and a replacement must raise it too."""
        counters = self.progress.counters
        self.progress.dirty |= not self.has_committed and (bool(self.updates.begun) or self.updates.weights_changed())
        if self.has_committed:
            counters.steps_done += self.marked.counts
        self.dispatcher.abandon_open()
        self.dispatcher.forget()  # a replacement would not repeat what this call issued
        counters.calls += 1
        moment, _ = self.session.capture()
        frozen = try_serialize(error, STEP_RESULT_BYTES)
        self.session.replay_log.events.append(
            Returned(*self._heading(moment), self.marked.is_step, frozen, raised=True)
        )

    def close(self) -> None:
        self.dispatcher.mode, self.dispatcher.drop_at_once = Mode.LOGGED, False
        self.dispatcher.listener = self.client.recorder.listen
        self.client.recorder.restart(GAP_BYTES)
        self.progress.region, self.progress.function = m.Region.BETWEEN, ""
        self.progress.in_tail_of_step = False
        self.progress.ticks += 1

    def _heading(self, moment: Moment) -> tuple[str, int, Moment]:
        return self.marked.name, self.arguments.fingerprint, moment

    # The optimizer's hooks.

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        updates = self.updates
        updates.depth += 1
        if updates.depth > 1:
            return
        if self.tail and not self.has_committed:
            self.tail.reach_commit()
        updates.begin(optimizer, has_closure)
        if not self.has_committed and not self.commits_at_end:
            self._commit_before_update()
        if self.has_committed:
            self.progress.dirty = not is_zero(optimizer) or len(updates.begun) < self.progress.counters.updates
            self.dispatcher.inputs_stand_still = is_zero(optimizer)
            if updates.is_tangled:
                self.dispatcher.forget()
        if self.tail:
            self.tail.hide_replica_gradients()

    def after_update(self, optimizer: Any) -> None:
        updates = self.updates
        updates.depth -= 1
        if updates.depth:
            return
        updates.end(optimizer)
        self.dispatcher.inputs_stand_still = False
        if self.has_committed:
            self.progress.dirty = len(updates.begun) < self.progress.counters.updates
        if self.tail:
            self.tail.show_replica_gradients()

    def _hear_in_tail(self, op: Op) -> None:
        if self.dispatcher.inputs_stand_still:
            return
        if self.updates.depth or is_inside_model():
            # More training after the commit. A replacement could not do its part, and our weights are in between.
            self.updates.is_tangled = self.progress.dirty = True
            self.dispatcher.forget()
        elif self.tail:
            self.tail.check(op.inputs, "a collective after the update")

    # The commit.

    def _commit_before_update(self) -> None:
        assert self.frame
        self._await_results()
        moment, own = self.session.capture()
        carried = variables.take(variables.frames_below(self.frame), self.arguments.holds)
        event = Committing(*self._heading(moment), try_serialize(vars(carried), STEP_RESULT_BYTES))
        self.writer.commit(event, own, at_end=False, weights_changed=self.updates.changed_early)
        self._vote(event, at_end=False)

    def _await_results(self) -> None:
        self.dispatcher.stopwatch.stop()
        self.client.await_device()
        self.dispatcher.settle()
        if self._is_poisoned():
            raise Dropped

    def finish(self, result: Any) -> None:
        progress, is_step = self.progress, self.marked.is_step
        if self.has_committed:
            self.dispatcher.settle()
        else:
            self._await_results()
        changes = self._counters_after()
        moment, own = self.session.capture(**changes)
        limit = STEP_RESULT_BYTES if is_step else PROTECTED_RESULT_BYTES
        frozen = try_serialize(result, limit, self.session.warm_up.refer_to_attached)
        event = Returned(*self._heading(moment), is_step, frozen or try_serialize(result, limit, _hollow), bool(frozen))
        was_committed = self.has_committed
        if not was_committed:
            if self.is_logged:
                self.session.warm_up.end_recorded_step(
                    self._recorded_step, self.client.recorder.restart(None), moment.counters
                )
            changed = bool(self.updates.begun) or self.updates.weights_changed()
            self.writer.commit(event, own, at_end=True, weights_changed=changed)
            self._vote(event, at_end=True)
        progress.in_tail_of_step = progress.dirty = False
        self.session.adopt(moment)
        self.session.replay_log.events.append(event)
        if was_committed:
            self.writer.leave(event, own, event.is_exact)
        progress.at = Point(progress.committed, Phase.RETURN)
        self.dispatcher.reach(progress.at)
        self.writer.report_if_changed()
        self.session.warn_of_long_replay_log()

    def _counters_after(self) -> dict[str, Any]:
        counters, name, begun = self.progress.counters, self.marked.name, self.updates.begun
        changes: dict[str, Any] = {
            "calls": counters.calls + 1,
            "committed": counters.calls,
            "commits": counters.commits + (not self.has_committed),
            "by_function": {**counters.by_function, name: counters.by_function.get(name, 0) + 1},
        }
        if self.marked.is_step:
            stepped = [
                index for index, part in enumerate(self.registry.optimizers) if any(part.optimizer is o for o in begun)
            ]
            changes |= {
                "steps_done": counters.steps_done + self.marked.counts,
                "stepped": sorted({*counters.stepped, *stepped}),
                "updates": len(begun) or counters.updates,
                "wants_undo": counters.wants_undo or self.updates.needs_undo(),
                "gradients_pending": not begun and self.registry.has_gradients(),
            }
        return changes

    def _vote(self, event: Called, at_end: bool) -> None:
        client, ballot = self.client, commit.fill(self.session, self.marked, event.moment.counters, at_end)
        while True:
            self.writer.secure_commit()
            if self._is_poisoned():
                raise Dropped
            if client.pool.is_cut:
                client.recover()
                self.dispatcher.settle()
                continue
            tally = vote.cast(self.dispatcher, self.session.vote_spec, ballot)
            if tally is None:
                if client.await_verdict():
                    break
            elif tally.call != ballot.call * client.assignment.world_size:
                client.await_halt()
            elif self.is_logged or not self.session.audit.objects_to(tally) or client.await_verdict():
                break
        self.pass_commit()
        if tally:
            commit.apply(self.session, ballot, tally)

    def pass_commit(self) -> None:
        progress, dispatcher = self.progress, self.dispatcher
        self.has_committed = True
        progress.counters.committed, progress.counters.commits = progress.counters.calls, progress.counters.commits + 1
        progress.at, progress.in_tail_of_step = Point(progress.committed, Phase.COMMIT), self.marked.counts
        dispatcher.forget()
        dispatcher.reach(progress.at)
        dispatcher.mode, dispatcher.listener = Mode.LOGGED, self._hear_in_tail


def _hollow(obj: object) -> object | None:
    """Leaves out a result's large tensors; a replacement gets zeros of their shape, and says so."""
    if isinstance(obj, torch.Tensor) and obj.nbytes > variables.SMALL_BYTES:
        return dtype_name(obj.dtype), tuple(obj.shape), not obj.is_cpu
    return None
