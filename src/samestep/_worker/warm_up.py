"""Records the first steps, and runs them again in a replacement to build what torch builds lazily.

That is optimizer slots, DDP's final buckets (which set the order of its sums), pipeline shapes and compiled graphs.
A step that was seen to build nothing but DDP's buckets is not run again. The buckets are then rebuilt directly.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from samestep._snapshots.replay_log import Counters, RecordedResult, RecordedStep, read_setup_log
from samestep._snapshots.serialization import deserialize, serialize, try_serialize
from samestep._worker import torch_caches
from samestep._worker.attached import Attached
from samestep._worker.collectives.ops import POINT_TO_POINT, Op
from samestep._worker.machine.progress import FIRST_CALLS
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import RECORDED_STEP_BYTES, ResultPlayer, play_in_order
from samestep._worker.state import iterators, lazy
from samestep._worker.state.arguments import Arguments
from samestep._worker.state.stale_gradients import naming_reuse
from samestep._worker.state.unattached.changes import Purpose

ARGUMENT_BYTES = 64 << 20
# The signatures of recorded results that are no collective's. Checkpoints hold them.
_ENTRY = "the entry"
_ONLY_BUCKETS = "only buckets"  # the step built nothing else; with the results of the rebuild's collectives, if any
_REBUILD = ["broadcast", "broadcast"]  # of rank 0's order of parameters, and of its buckets' sizes

_log = logging.getLogger(__name__)


class WarmUp:
    """A warm-up step reaches no other rank. The weights that it leaves are wrong, and are overwritten or put back."""

    def __init__(self, attached: Attached) -> None:
        assert torch_caches.current
        self._caches = torch_caches.current
        self._attached = attached
        self._driver = attached.driver
        self._pending: dict[int, RecordedStep] = {}  # by call
        self._done: set[int] = set()
        self._needs_real_call: set[str] = set()
        self._arguments: bytes | None = None
        self._unbuilt = 0
        self._noting = ExitStack()
        self._reductions: list[list[bool]] = []
        self._entry = b""
        self._outline: lazy.ProcessOutline | None = None  # at the beginning of the step that is being recorded
        self._first_collectives: dict[str, set[str]] = {}  # by function: the signatures of its first step's
        self._has_run: set[str] = set()  # the functions that have been warmed up

    # In the rank's first worker.

    def begin_recording(self, arguments: Arguments) -> None:
        self._driver.recorder.restart(RECORDED_STEP_BYTES, is_recorded_step=True)
        self._caches.begin_recording()
        wrappers = self._attached.registry.wrappers
        self._unbuilt = wrappers.unbuilt()
        self._noting.close()  # of a step that raised
        self._outline = self._look() if self._first_collectives else None
        self._reductions = self._noting.enter_context(wrappers.noting_reductions())
        if not self._attached.progress.counters.gradients_pending:
            optimizers = self._attached.registry.optimizers
            self._noting.enter_context(naming_reuse(optimizers, self._driver.control.report_uncarried))
        self._entry = self._attached.registry.capture().blob
        self._arguments = try_serialize((arguments.args, arguments.kwargs), ARGUMENT_BYTES, self._attached.refer_to)

    def end_recording(self, key: str, after: Counters, drawn: iterators.Recording | None) -> None:
        """Keeps the step if it built something."""
        attached = self._attached
        before = attached.progress.counters
        step = RecordedStep(before.calls, key, before.steps_done, self._arguments, self._driver.recorder.restart(None))
        step.drawn = drawn.blob if drawn else None
        self._arguments = None
        is_first = before.by_function.get(key, 0) < FIRST_CALLS
        self._noting.close()
        is_building = attached.registry.wrappers.unbuilt() != self._unbuilt or any(map(any, self._reductions))
        if is_first or after.stepped != before.stepped or is_building:
            rebuild = self._rebuild_if_only_work(step, before, after)
            if not before.by_function.get(key):
                self._first_collectives[key] = {reply.signature for reply in step.replies}
            step.replies.append(RecordedResult(_ENTRY, serialize((self._entry, self._reductions))))
            if rebuild is not None:
                step.replies.append(RecordedResult(_ONLY_BUCKETS, serialize(rebuild)))
            attached.extend_setup_log([step])
        self._caches.end_recording()
        self._entry = b""
        self._outline = None

    def _look(self) -> lazy.ProcessOutline | None:
        """None where we could not tell what a step builds."""
        registry = self._attached.registry
        return lazy.outline(registry) if lazy.is_built_in_one_step(registry) else None

    def _rebuild_if_only_work(self, step: RecordedStep, before: Counters, after: Counters) -> list[bytes] | None:
        """The results of the collectives in which DDP rebuilt its buckets. None if the step may have built more."""
        first = self._first_collectives.get(step.function)
        if first is None:
            return None
        new = [reply for reply in step.replies if reply.signature not in first]
        names = [reply.signature.partition(" ")[0] for reply in new]
        results = [reply.outputs for reply in new if reply.outputs]
        doubts = {
            "its model or optimizer may build state late": self._outline is None,
            "it has changed what the process is made of": self._outline is not None and self._look() != self._outline,
            "an optimizer had its first update": after.stepped != before.stepped,
            "it is part of an accumulation": before.gradients_pending or after.gradients_pending,
            "DDP needs it": self._unbuilt > 1 or self._attached.registry.wrappers.unbuilt(),
            "it may be part of a pipeline": any(signature.startswith(POINT_TO_POINT) for signature in first),
            "it has new collectives": names != _REBUILD * self._unbuilt or len(results) != len(new),
        }
        reasons = [reason for reason, holds in doubts.items() if holds]
        if reasons:
            _log.debug("a replacement will run call %d again: %s", step.call, "; ".join(reasons))
        return None if reasons else results

    # In a replacement.

    def run_early(self, committed: int) -> None:
        """Before the script's loops begin, with the lost worker's own arguments."""
        attached = self._attached
        self._caches.write_compiled()
        for entry in read_setup_log(self._driver.snapshot_store):
            if isinstance(entry, RecordedStep) and entry.call <= committed and entry.call not in self._done:
                self._pending[entry.call] = entry
        for step in list(self._pending.values()):
            marked = attached.functions.get(step.function)
            if marked is None:  # it is marked later
                continue
            if step.function not in self._needs_real_call and self._build_directly(step):
                continue
            if step.arguments is None or step.function in self._needs_real_call:
                self._needs_real_call.add(step.function)
                continue
            try:
                args, kwargs = deserialize(step.arguments, attached.resolve)
                with self._running(step):
                    attached.progress.count_steps_from(step.steps_done)
                    marked.body(*args, **kwargs)
                attached.registry.scan()  # replicate() makes its DDP in the first forward pass
            except Exception as error:
                _log.debug("the warm-up of %s waits for its first real call: %r", step.function, error)
                self._needs_real_call.add(step.function)  # it needs something that the loop's head sets
                if not attached.registry.wrappers.clean_after_exception():
                    raise

    def run_late(self, marked: Marked, arguments: Arguments) -> None:
        """At a function's first real call, for the steps that could not run early."""
        if not self._pending:
            return
        keys = self._attached.functions.keys_in_logs(marked)
        steps = [step for step in self._pending.values() if step.function in keys]
        if not steps:
            return
        if self._driver.machine.is_catching_up:
            self._run_with(steps, marked, arguments)
            return
        self._driver.console.mute()
        with self._attached.writer.stashed():
            self._run_with(steps, marked, arguments)
        self._driver.console.unmute()

    def _run_with(self, steps: list[RecordedStep], marked: Marked, arguments: Arguments) -> None:
        for step in steps:
            if self._build_directly(step):
                continue
            with self._running(step):
                marked.body(*arguments.args, **arguments.kwargs)
            arguments.restore()

    def _build_directly(self, step: RecordedStep) -> bool:
        """Returns whether that has made it needless to run the step."""
        stored = _find_note(step, _ONLY_BUCKETS)
        if not stored or step.function not in self._has_run:
            return False
        registry = self._attached.registry
        results = deserialize(stored)
        # The script may have been edited since, if this is a resumed run.
        if registry.wrappers.unbuilt() * len(_REBUILD) != len(results) or not lazy.is_built_in_one_step(registry):
            return False
        with self._apart(play_in_order(results)):
            if not registry.wrappers.rebuild_buckets():
                return False
        self._note_done(step)
        return True

    @contextmanager
    def _running(self, step: RecordedStep) -> Iterator[None]:
        before, _ = self._attached.capture()
        replies = [reply for reply in step.replies if reply.signature not in (_ENTRY, _ONLY_BUCKETS)]
        try:
            with self._apart(ResultPlayer(replies)), self._as_recorded(step):
                yield
            self._note_done(step)
        finally:
            self._attached.restore(before)

    def _note_done(self, step: RecordedStep) -> None:
        del self._pending[step.call]
        self._done.add(step.call)
        self._has_run.add(step.function)

    @contextmanager
    def _apart(self, answer: Callable[[Op], None]) -> Iterator[None]:
        self._driver.machine.begin_warm_up()
        try:
            with self._driver.dispatcher.offline(answer):
                yield
        finally:
            self._driver.machine.end_interruption()
            self._attached.progress.tick()

    @contextmanager
    def _as_recorded(self, step: RecordedStep) -> Iterator[None]:
        """What a step builds depends on the state that it begins with, and on whether it is under `no_sync()`."""
        stored = _find_note(step, _ENTRY)
        entry, reductions = deserialize(stored) if stored else (None, None)
        if entry:
            self._attached.registry.restore(entry, purpose=Purpose.WARM_UP)
        with self._attached.registry.wrappers.noting_reductions(reductions), iterators.playing(step.drawn):
            yield


def _find_note(step: RecordedStep, signature: str) -> bytes | None:
    return next((reply.outputs for reply in step.replies if reply.signature == signature), None)
