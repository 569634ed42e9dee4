"""Routes a protected script's marked calls and optimizer updates."""

import threading
from typing import Any

from samestep._protocol.errors import SamestepError
from samestep._snapshots.replay_log import Committing, Returned
from samestep._worker.attached import Attached
from samestep._worker.call import Call
from samestep._worker.committed_call import CommittedCall
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import GAP_BYTES
from samestep._worker.replacement import NEW_STATE, Replacement
from samestep._worker.runtime import Runtime
from samestep._worker.state import iterators
from samestep._worker.state.arguments import Arguments, refuse_iterators
from samestep._worker.state.registry import Registry
from samestep._worker.state.unattached.changes import Changes
from samestep._worker.updates import StepHooks
from samestep._worker.warm_up import WarmUp
from samestep._worker.while_loops import WhileLoops, find_call_site

_LONG_REPLAY_LOG = 1000


class Session:
    """Stands behind the `Job` that `attach` returns under `samestep run`.

    It decides whether a marked call runs as plain Python, under protection, or from a replacement's replay log. At
    most one protected call is under way at a time, and only in the thread that attached.
    """

    def __init__(self, runtime: Runtime, registry: Registry) -> None:
        self._runtime = runtime
        self.driver = runtime.driver()
        self._machine = self.driver.machine
        self.attached = Attached(self.driver, registry)
        self._warm_up = WarmUp(self.attached)
        self.replacement = Replacement(self.attached, self._warm_up) if self._machine.is_catching_up else None
        self.while_loops = WhileLoops(self.attached.replay_log)
        self._call: Call | None = None
        self._is_retired = False
        self._earlier: Changes | None = None  # between `reattach` and `commit_new_state`
        self._step_hooks = StepHooks(registry, self._before_update, self._after_update)
        self.driver.dispatcher.bind_to_this_thread()
        if threading.current_thread() is threading.main_thread():
            runtime.move_on_sigterm()
        runtime.report_imports(attached=True)
        if self.replacement:
            runtime.call_at_end(self.leave_setup)
            runtime.call_at_end(self.replacement.check_at_end)
        else:
            self.attached.writer.report()

    def reattach(self, state: dict[str, Any]) -> None:
        """For a later training, on all ranks, with other keywords. Mark its functions, then call `commit_new_state`."""
        self._step_hooks.remove()
        self._earlier = self.attached.registry.unattached
        self.attached.replace(state)
        self.attached.writer.start_own_states()
        self._step_hooks = StepHooks(self.attached.registry, self._before_update, self._after_update)
        if self.replacement:
            self.replacement.forget_takeover()

    def commit_new_state(self) -> None:
        """No recovery goes back beyond this call, and a replacement copies the weights only when it gets here."""
        unattached = self.attached.watch_unattached()
        # Of the tensors made between the trainings.
        # A replacement may have computed them from other weights. As an argument, their checksum is compared.
        between = unattached.follow_on(self._earlier) if self._earlier else 0
        self._earlier = None
        self.run(Marked(lambda _: None, NEW_STATE, is_step=False), (between,), {})
        self.attached.drop_earlier_units()
        if not self._machine.is_catching_up:
            self.attached.writer.report()

    @property
    def running_call(self) -> Call | None:
        """The protected call whose body is running."""
        return self._call if self._call and self._call.frame else None

    @property
    def _is_unprotected(self) -> bool:
        return self._is_retired or self._machine.is_warming_up or self._runtime.is_forked_child

    @property
    def passes_through(self) -> bool:
        """Inside a marked call, or in another process or thread, marked calls and loops are plain Python."""
        return (
            self.running_call is not None
            or self._is_unprotected
            or threading.current_thread() is not self.driver.dispatcher.owner
            or self._machine.has_finished
        )

    def mark(self, marked: Marked) -> None:
        self.attached.functions.add(marked, self._machine.is_in_setup)

    def leave_setup(self) -> None:
        """At the first loop or marked call."""
        if not self._machine.is_in_setup:
            return
        self.attached.registry.scan()
        self.attached.claim_gpu()
        self.attached.watch_unattached()
        self._runtime.report_imports(attached=True)
        if self.replacement:
            self._runtime.files.end_setup()
            self.replacement.prepare()
            return
        self.driver.dispatcher.wait_for_all()
        self.attached.extend_setup_log(self.driver.recorder.restart(GAP_BYTES))
        self.driver.console.unmute()
        self.driver.run(self._machine.end_setup())

    def run(self, marked: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.passes_through:
            self._refuse_step_in_protected(marked)
            return marked.body(*args, **kwargs)
        refuse_iterators(marked.name, args, kwargs)
        self.leave_setup()
        unattached = self.attached.registry.unattached
        assert unattached
        arguments = Arguments(args, kwargs, self.attached.object_ids, unattached.baseline)
        loop = unattached.scopes.innermost_loop
        site = find_call_site(loop.head if loop else None)
        self._step_hooks.run_last()
        with unattached.scopes.in_call(site.while_loops), iterators.keeping():
            if self.replacement and self._machine.is_catching_up:
                result = self._replay(self.replacement, marked, arguments)
            else:
                result = self._run(Call(self.attached, self._warm_up, marked, arguments))
        calls = self.driver.progress.counters.calls
        self.while_loops.note_return(calls, site)
        if not self._machine.is_catching_up:
            self.while_loops.shorten_log(calls)
        return result

    def _refuse_step_in_protected(self, marked: Marked) -> None:
        outer = self.running_call
        if marked.is_step and outer and not outer.marked.is_step:
            raise SamestepError(
                f"{marked.name}() is a step, but was called inside the protected function "
                f"{outer.marked.name}(), which must change no state; call it outside"
            )

    def _run(self, call: Call, is_resumed: bool = False) -> Any:
        policy_before = self.driver.progress.policy
        self._call = call
        try:
            if not isinstance(call, CommittedCall):
                if self.replacement:
                    self.replacement.check_before_entry()
                call.enter(is_resumed)
                if self.replacement:
                    self.replacement.check_at_entry()
            result = call.run()
        finally:
            self._call = None
            call.leave()
        if self.driver.progress.policy != policy_before:
            self._runtime.report_imports(attached=True)  # the first steps import much of torch
        self._warn_of_long_replay_log()
        return result

    def _replay(self, replacement: Replacement, marked: Marked, arguments: Arguments) -> Any:
        event = replacement.next_call_event(marked, arguments)
        if isinstance(event, Returned):
            if not replacement.join_if_last(event):
                self.attached.restore(event.moment)
            return replacement.result_of(event)
        # The lost worker was inside this call.
        self.attached.adopt_counters(event.moment)
        self._warm_up.run_late(marked, arguments)
        if isinstance(event, Committing):
            return self._run(CommittedCall(self.attached, self._warm_up, marked, arguments, replacement, event))
        replacement.join_if_last(event)
        return self._run(Call(self.attached, self._warm_up, marked, arguments), is_resumed=True)

    def _warn_of_long_replay_log(self) -> None:
        is_long = len(self.attached.replay_log.events) >= _LONG_REPLAY_LOG
        if is_long and self.driver.progress.counters.calls % _LONG_REPLAY_LOG == 0:
            self.driver.control.warn(
                "many marked calls run in a plain `for` loop, so each is kept in memory for a replacement to "
                "pass through again; wrap the loop's iterable in job.iterate()"
            )

    def retire(self) -> None:
        """The script trains on where we can't follow, so no one may go on from this worker's weights any more."""
        self.driver.dispatcher.wait_for_all()
        self.driver.stop_recording()
        self.driver.progress.begin_weight_change()
        self._is_retired = True

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = self.running_call
        if call and call.marked.is_step:
            call.before_update(optimizer, has_closure=any([*args[1:], kwargs.get("closure")]))
        elif not self._is_unprotected:
            raise SamestepError(
                "an attached optimizer stepped outside @job.step, where a failure could lose the update or apply it "
                "twice; move optimizer.step() into the step function"
            )

    def _after_update(self, optimizer: Any, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
        call = self.running_call
        if call:
            call.after_update(optimizer)
