"""One marked call: its entry, any number of tries, its commit, and its return."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch

from samestep._compat.parallelism import is_zero
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import Policy
from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.replay_log import Committing, Entered, RankState, Returned
from samestep._snapshots.serialization import try_serialize, try_serialize_later
from samestep._snapshots.tensors import dtype_name
from samestep._worker import stamps
from samestep._worker.attached import Attached
from samestep._worker.collectives.dispatcher import Dropped, is_inside_model
from samestep._worker.collectives.ops import Op
from samestep._worker.machine.progress import FIRST_CALLS
from samestep._worker.machine.votes import Vote, call_id
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import GAP_BYTES
from samestep._worker.state import iterators, variables
from samestep._worker.state.arguments import Arguments
from samestep._worker.state.registry import SmallState
from samestep._worker.updates import Updates
from samestep._worker.warm_up import WarmUp

STEP_RESULT_BYTES = 4 << 20
PROTECTED_RESULT_BYTES = 256 << 20
MOST_UNSETTLED_STEPS = 16


class _Checksums(NamedTuple):
    """Of what this rank shares with its replicas. None for one that is not taken at this commit."""

    full: Later[int] | None
    sample: Later[int] | None


class Call:
    """Runs a marked function's body so that it takes effect exactly once.

    Until the commit, a failure anywhere drops the try: the state goes back to the snapshot of the entry, and the body
    runs again. The commit is a vote of all ranks, just before the first optimizer update or else at the body's end.
    Before a rank votes, its snapshot store holds all that a replacement needs to finish the call in its place.
    """

    _updates: Updates
    _drawn: iterators.Recording | None  # what one of the first steps took from the script's iterators

    def __init__(self, attached: Attached, warm_up: WarmUp, marked: Marked, arguments: Arguments) -> None:
        self.marked = marked
        self.frame: FrameType | None = None  # while the body runs: the frame that called it
        self._kind = attached.functions.kind_of(marked)
        self._arguments = arguments
        self._attached = attached
        self._warm_up = warm_up
        self._registry = attached.registry
        self._writer = attached.writer
        self._driver = attached.driver
        self._machine = attached.driver.machine
        self._dispatcher = attached.driver.dispatcher
        self._progress = attached.progress
        assert attached.audit
        self._audit = attached.audit
        self._is_clean = True  # DDP and FSDP can run this call again

    # The entry.

    def enter(self, is_resumed: bool) -> None:
        """`is_resumed` in a replacement that was restored from this very entry."""
        self._attached.log_results(next_budget_bytes=None)
        self._warm_up.run_late(self.marked, self._arguments)
        if self._registry.wrappers.uses_join():
            raise SamestepError("samestep can't protect DDP's join(); give every rank the same number of batches")
        # Often at first, and then rarely.
        if not self._progress.is_settled or _is_power_of_two(self._progress.counters.calls):
            self._registry.scan()
        self._registry.scan_if_grown()
        self._registry.wrappers.reshard()
        self._machine.enter_call(self._kind)
        self._writer.protection.begin_call()
        self._dispatcher.log.limit_to(self._writer.protection.log_bytes())
        self._dispatcher.log.reach(self._progress.at)
        self._audit.run_if_due(self._progress.counters.calls, self._driver.pool.generation)
        reads = DeviceReads()
        self._arguments.begin_fingerprint(reads)
        moment, self._small_state = self._attached.capture(reads, checksums_large=True)
        if self.marked.is_step:
            self._audit.note_step()
        self._entered = Entered(self.marked.name, self._arguments.fingerprint, moment)
        self._save_entry(is_resumed)

    def _save_entry(self, is_resumed: bool) -> None:
        self._policy_at_entry = self._progress.policy
        self._writer.save_entry(self._entered, self._small_state, self._machine.plan.copies_all_state, is_resumed)

    def run(self) -> Any:
        while True:
            self._wait_until_job_runs()
            try:
                return self._try()
            except Dropped:
                pass
            self._roll_back()

    def _wait_until_job_runs(self) -> None:
        while True:
            self._writer.send_entry()
            if self.marked.is_step:
                if self._machine.take_request(m.StepRequest.BACKUP):
                    self._writer.periodic.begin(self._entered)
                if self._machine.take_request(m.StepRequest.CHECKPOINT):
                    self._writer.stage_checkpoint(self._entered, self._small_state)
                self._driver.hold_if_asked()
            if not self._driver.pool.is_aborted:
                return
            self._driver.recover()
            self._dispatcher.wait_for_all()
            # Another policy means that this rank missed the result of the last vote.
            if self._attached.replica_check.take_repaired() or self._progress.policy != self._policy_at_entry:
                self._machine.plan_call()
                self._save_entry(is_resumed=False)
                self._writer.report()

    # One try.

    def _try(self) -> Any:
        began_at = time.monotonic()
        generation = self._driver.pool.generation
        is_logged = self._machine.plan.is_logged
        self._updates = Updates(self._registry, self._dispatcher, look_closely=is_logged)
        self._machine.begin_body()
        if is_logged:
            self._progress.begin_weight_change()
            self._warm_up.begin_recording(self._arguments)
        else:
            self._dispatcher.use_droppable_mode(drops_at_once=not self.marked.is_step)
            if self.marked.is_step:
                self._attached.workload.begin_step()
        try:
            with iterators.recording() if is_logged else nullcontext(None) as self._drawn:
                result = self._run_body()
        except Dropped:
            raise
        except BaseException as error:
            stamps.of_error(error)
            if isinstance(error, Exception) and self._must_drop():
                # Placeholder values can trip anything, so this exception is part of the failure.
                self._driver.await_device()
                self._is_clean = self._registry.wrappers.clean_after_exception()
                raise Dropped from None
            self._record_exception(error)
            raise
        self._finish(result)
        if self.marked.is_step and not is_logged and generation == self._driver.pool.generation:
            self._progress.note_step_time(time.monotonic() - began_at)
        return result

    def _run_body(self) -> Any:
        self.frame = sys._getframe()
        try:
            return self.marked.body(*self._arguments.args, **self._arguments.kwargs)
        finally:
            self.frame = None
            self._dispatcher.log.refer_to_inputs(False)

    def _must_drop(self) -> bool:
        return self._driver.pool.is_aborted and not (self._machine.has_committed or self._machine.plan.is_logged)

    def _roll_back(self) -> None:
        plan = self._machine.plan
        self._driver.await_device()  # the dropped try's kernels may still be writing, on any stream
        self._dispatcher.wait_for_all()
        self._dispatcher.use_logged_mode()
        has_changed_weights = bool(self._updates.begun and plan.commits_at_end) or self._updates.weights_changed()
        saved = self._writer.saved_entry()
        if has_changed_weights and not (plan.copies_all_state and saved):
            self._progress.begin_weight_change()
            self._driver.give_up("could not undo a step that had changed its weights")
        if self._small_state.large and saved is None:
            self._driver.give_up("had no copy to undo a step from")
        self._registry.wrappers.reshard()
        units = self._registry.units if plan.copies_all_state else {}
        self._registry.restore_all(self._entered.moment.own, saved, units)
        if saved:
            saved.close()
        self._arguments.restore()
        self._progress.end_weight_change()
        if not self._is_clean:
            self._driver.give_up("could not leave a failed step cleanly")
        self._machine.redo_call()

    def _record_exception(self, error: BaseException) -> None:
        """The script may catch it and go on, and then a replacement must raise it too."""
        if not self._machine.has_committed and (self._updates.begun or self._updates.weights_changed()):
            self._progress.begin_weight_change()
        self._dispatcher.abandon_open()
        self._progress.raise_from_call()
        moment, _ = self._attached.capture()
        pickled = try_serialize(error, STEP_RESULT_BYTES)
        self._attached.replay_log.append(Returned(*self._heading(moment), self.marked.is_step, pickled, raised=True))

    def leave(self) -> None:
        """However the call ended."""
        self._dispatcher.use_logged_mode()
        self._driver.recorder.restart(GAP_BYTES)
        self._machine.leave_call()

    def _heading(self, moment: RankState) -> tuple[str, int, RankState]:
        return self.marked.name, self._arguments.fingerprint, moment

    # The optimizer's hooks.

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        if self._updates.enter_step():
            self._begin_update(optimizer, has_closure)

    def after_update(self, optimizer: Any) -> None:
        if self._updates.leave_step():
            self._end_update(optimizer)

    def _begin_update(self, optimizer: Any, has_closure: bool) -> None:
        self._updates.begin(optimizer, has_closure)
        self._attached.replica_check.before_update()
        if not (self._machine.has_committed or self._machine.plan.commits_at_end):
            self._commit_before_update()
        if self._machine.has_committed:
            # While ZeRO broadcasts its finished shards, a replacement may copy them.
            self._note_weights(are_whole=is_zero(optimizer))
            self._dispatcher.log.refer_to_inputs(self._updates.part_of(optimizer).gathers_weights)
            if self._updates.needs_peers:
                self._dispatcher.log.clear()

    def _end_update(self, optimizer: Any) -> None:
        self._updates.end(optimizer)
        self._writer.protection.on_updated()
        self._dispatcher.log.refer_to_inputs(False)
        if self._machine.has_committed:
            self._note_weights(are_whole=True)

    def _note_weights(self, are_whole: bool) -> None:
        """Whole weights can be copied once every optimizer of the step has had its turn."""
        if are_whole and len(self._updates.begun) >= self._progress.counters.updates:
            self._progress.end_weight_change()
        else:
            self._progress.begin_weight_change()

    def _on_collective_after_commit(self, op: Op) -> None:
        if not self._dispatcher.log.copies_inputs:
            self._note_weights(are_whole=True)  # the update is over, and this spreads its result
            return
        if self._updates.is_in_step or is_inside_model():
            # More training after the commit. A replacement could not do its part, and our weights are in between.
            self._updates.note_need_of_peers()
            self._progress.begin_weight_change()
            self._dispatcher.log.clear()
        else:
            self.check_exact(op.inputs, "a collective after the update")

    def check_exact(self, value: Any, what: str) -> None:
        """Only a replacement that finishes a committed step can have a doubt about a value."""

    # The commit.

    def _commit_before_update(self) -> None:
        assert self.frame
        frames = variables.frames_below(self.frame)
        with self._reading_results() as reads:
            checksums = self._take_checksums(reads)
            carried = variables.take(frames, self._arguments.holds)
            stored = try_serialize_later(carried.as_stored(), reads, STEP_RESULT_BYTES)
            moment, small_state = self._attached.capture(reads, checksums_large=True)
        event = Committing(*self._heading(moment), stored() if stored else None)
        self._writer.save_commit(event, small_state, at_end=False, weights_changed=self._updates.changed_early)
        self._commit(self._make_vote(moment, checksums, at_end=False))

    @contextmanager
    def _reading_results(self) -> Iterator[DeviceReads]:
        """For all that the commit reads from the GPU. Raises Dropped unless every collective has truly succeeded.

        The block runs before that is known, so it may see garbage, and must save nothing.
        """
        self._dispatcher.stopwatch.stop()
        try:
            with self._dispatcher.reading_results() as reads:
                if self._must_drop():
                    raise Dropped
                yield reads
        except Exception:
            if not self._must_drop():  # garbage can trip anything, and the roll-back finds out if the GPU is lost
                raise
        if self._must_drop():
            raise Dropped

    def _take_checksums(self, reads: DeviceReads) -> _Checksums:
        progress = self._progress
        if Policy.REPLICAS_DIFFER in progress.policy:
            return _Checksums(None, None)
        check = self._attached.replica_check
        call = progress.at.call
        is_full_due = self._machine.is_full_checksum_due or not progress.is_settled or _is_power_of_two(call)
        return _Checksums(check.full_checksum(reads) if is_full_due else None, check.sample_checksum(call, reads))

    def _make_vote(self, moment: RankState, checksums: _Checksums, at_end: bool) -> Vote:
        return Vote(
            call=call_id(self._progress.at.call, self.marked.name),
            at_end=at_end,
            pause=m.StepRequest.PAUSE in self._machine.proposals,
            checkpoint=m.StepRequest.CHECKPOINT in self._machine.proposals,
            backup=self._writer.periodic.is_due(),
            wants_undo=moment.counters.wants_undo,
            unsettled=self._may_build_lazy_state(moment),
            has_full_checksum=checksums.full is not None,
            full_checksum=checksums.full() if checksums.full else 0,
            sample_checksum=checksums.sample() if checksums.sample else 0,
            can_afford_full_checksum=self._attached.replica_check.can_afford_full_checksum(),
        )

    def _may_build_lazy_state(self, moment: RankState) -> bool:
        """Whether torch may do so in a later step."""
        counters = moment.counters
        functions = self._attached.functions
        steps = sum(
            calls for key, calls in counters.by_function.items() if (functions.get(key) or self.marked).counts_as_step
        )
        if not self.marked.is_step or steps < FIRST_CALLS:
            return True
        is_unfinished = self._registry.wrappers.unbuilt() or len(counters.stepped) < len(self._registry.optimizers)
        # However many micro-batches the first update takes, DDP settles its buckets only in the one after it.
        before = self._progress.counters
        is_accumulating = before.gradients_pending or counters.gradients_pending
        awaits_first_update = is_accumulating and bool(self._registry.optimizers) and not before.stepped
        return bool(is_unfinished) and (steps < MOST_UNSETTLED_STEPS or awaits_first_update)

    def _commit(self, vote: Vote) -> None:
        """Returns once the call has committed, or raises Dropped."""
        policy_before = self._progress.policy
        while not self._machine.has_committed:
            self._writer.send_commit()
            if self._must_drop():
                raise Dropped
            if self._driver.pool.is_aborted:  # a logged step is not dropped: its collectives are repeated
                self._driver.recover()
                self._dispatcher.wait_for_all()
            else:
                self._driver.vote(vote)
        self._restart_log()
        self._writer.periodic.on_commit()
        if not self._driver.pool.is_aborted:
            self._attached.workload.on_commit()
            self._driver.pool.free_old_links()
        if self._progress.policy != policy_before:
            self._writer.report()

    def _restart_log(self) -> None:
        """No recovery goes back beyond a commit."""
        self._dispatcher.log.clear()
        self._dispatcher.log.limit_to(None)
        self._dispatcher.log.reach(self._progress.at)
        self._dispatcher.use_logged_mode(self._on_collective_after_commit)

    # The return.

    def _finish(self, result: Any) -> None:
        had_committed = self._machine.has_committed
        if self._machine.plan.is_logged:
            self._audit.run()
        if had_committed:
            self._dispatcher.wait_for_all()
            event, small_state = self._capture_return(result, DeviceReads())
        else:
            self._registry.wrappers.settle_frameworks()
            with self._reading_results() as reads:
                checksums = self._take_checksums(reads)
                event, small_state = self._capture_return(result, reads)
            if self._machine.plan.is_logged:
                self._warm_up.end_recording(self._kind.key, event.moment.counters, self._drawn)
            has_changed_weights = bool(self._updates.begun) or self._updates.weights_changed()
            self._writer.save_commit(event, small_state, at_end=True, weights_changed=has_changed_weights)
            self._commit(self._make_vote(event.moment, checksums, at_end=True))
        self._progress.return_from_call(event.moment.counters)
        self._attached.replay_log.append(event)
        if had_committed:
            self._writer.save_return(event, small_state)
        self._dispatcher.log.reach(self._progress.at)
        self._writer.report_if_changed()

    def _capture_return(self, result: Any, reads: DeviceReads) -> tuple[Returned, SmallState]:
        limit_bytes = STEP_RESULT_BYTES if self.marked.is_step else PROTECTED_RESULT_BYTES
        counters = self._counters_after_return()
        whole = try_serialize_later(result, reads, limit_bytes, self._attached.refer_to)
        stored = whole or try_serialize_later(result, reads, limit_bytes, _refer_to_large_tensor)
        moment, small_state = self._attached.capture(reads, not self._machine.has_committed, **counters)
        pickled = stored() if stored else None
        return Returned(*self._heading(moment), self.marked.is_step, pickled, is_exact=whole is not None), small_state

    def _counters_after_return(self) -> dict[str, Any]:
        counters = self._progress.counters
        key = self._kind.key
        changes: dict[str, Any] = {
            "calls": counters.calls + 1,
            "committed": counters.calls,
            "commits": counters.commits + (not self._machine.has_committed),
            "by_function": {**counters.by_function, key: counters.by_function.get(key, 0) + 1},
        }
        if self.marked.is_step:
            begun = {id(optimizer) for optimizer in self._updates.begun}
            stepped = [index for index, part in enumerate(self._registry.optimizers) if id(part.optimizer) in begun]
            changes |= {
                "steps_done": counters.steps_done + self.marked.counts_as_step,
                "stepped": sorted({*counters.stepped, *stepped}),
                "updates": len(self._updates.begun) or counters.updates,
                "wants_undo": counters.wants_undo or self._updates.needs_undo(),
                "gradients_pending": not begun and self._registry.has_gradients(),
            }
        return changes


def _is_power_of_two(count: int) -> bool:
    """Zero counts too."""
    return count.bit_count() <= 1


def _refer_to_large_tensor(obj: object) -> object | None:
    """Leaves out a result's large tensors. A replacement gets zeros of their shape, and says so."""
    if isinstance(obj, torch.Tensor) and obj.nbytes > variables.SMALL_BYTES:
        return dtype_name(obj.dtype), tuple(obj.shape), not obj.is_cpu
    return None
