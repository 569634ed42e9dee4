"""Records the first steps, and runs them again in a replacement to build what torch builds lazily.

That is optimizer slots, DDP's final buckets (which set the order of its sums), pipeline shapes and compiled graphs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from samestep._protocol.messages import Region
from samestep._snapshots.replay_log import Counters, RecordedResult, RecordedStep, read_setup_log
from samestep._snapshots.serialization import deserialize, try_serialize
from samestep._snapshots.tensor_records import allocate, blank_record
from samestep._worker.call import Call
from samestep._worker.collectives.dispatcher import Mode
from samestep._worker.commit import FIRST_CALLS
from samestep._worker.recorded_results import Answers

if TYPE_CHECKING:
    from samestep._worker.session import Session

ARGUMENT_BYTES = 64 << 20


class WarmUp:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._pending: dict[int, RecordedStep] = {}
        self._taken: set[int] = set()
        self._needs_real_call: set[str] = set()
        self._unbuilt = 0
        self.is_running = False

    def refer_to_attached(self, obj: object) -> object | None:
        if not isinstance(obj, torch.Tensor) and id(obj) in self._session.attached_ids:
            return next(key for key, attached in self._session.registry.attached.items() if attached is obj)
        if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
            raise TypeError("a copy of it would be of no use")
        return None

    def resolve(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return self._session.registry.attached[reference]
        return allocate(blank_record(*reference))

    def begin_recorded_step(self, call: Call) -> RecordedStep:
        counters, arguments = self._session.progress.counters, call.arguments
        self._unbuilt = self._session.registry.wrappers.unbuilt()
        frozen = try_serialize((arguments.args, arguments.kwargs), ARGUMENT_BYTES, self.refer_to_attached)
        return RecordedStep(counters.calls, call.marked.name, counters.steps_done, frozen, [])

    def end_recorded_step(self, recorded_step: RecordedStep, replies: list[RecordedResult], after: Counters) -> None:
        session = self._session
        before = session.progress.counters
        is_first = before.by_function.get(recorded_step.function, 0) < FIRST_CALLS
        if is_first or after.stepped != before.stepped or session.registry.wrappers.unbuilt() != self._unbuilt:
            recorded_step.replies = replies
            session.extend_setup_log([recorded_step])

    def run_early(self, committed: int) -> None:
        """Before the script's loops begin, with the lost rank's own arguments."""
        for record in read_setup_log(self._session.client.snapshot_store):
            if isinstance(record, RecordedStep) and record.call <= committed and record.call not in self._taken:
                self._pending[record.call] = record
        for recorded_step in list(self._pending.values()):
            marked = self._session.functions.get(recorded_step.function)
            if marked is None or recorded_step.arguments is None or recorded_step.function in self._needs_real_call:
                self._needs_real_call.add(recorded_step.function)
                continue
            try:
                args, kwargs = deserialize(recorded_step.arguments, self.resolve)
                with self._rehearsing(recorded_step):
                    marked.body(*args, **kwargs)
                self._session.registry.scan()  # replicate() makes its DDP in the first forward pass
            except Exception:
                # It needs something that the loop's head sets.
                self._needs_real_call.add(recorded_step.function)
                if not self._session.registry.wrappers.clean_after_exception():
                    raise

    def catch_up(self, call: Call) -> None:
        """At a function's first real call, for what could not be rehearsed early."""
        recorded_steps = [
            recorded_step for recorded_step in self._pending.values() if recorded_step.function == call.marked.name
        ]
        if not recorded_steps:
            return
        console, client = self._session.client.runtime.console, self._session.client
        if not client.has_arrived:
            self._run_late(recorded_steps, call)
            return
        console.mute()
        with self._session.writer.stashed():
            self._run_late(recorded_steps, call)
        console.unmute()

    def _run_late(self, recorded_steps: list[RecordedStep], call: Call) -> None:
        for recorded_step in recorded_steps:
            with self._rehearsing(recorded_step, is_late=True):
                call.marked.body(*call.arguments.args, **call.arguments.kwargs)
            call.arguments.restore()

    @contextmanager
    def _rehearsing(self, recorded_step: RecordedStep, is_late: bool = False) -> Iterator[None]:
        session = self._session
        dispatcher, progress = session.dispatcher, session.progress
        moment, _ = session.capture()
        before = dispatcher.mode, dispatcher.answer, progress.region
        dispatcher.mode, dispatcher.answer, progress.region = Mode.ALONE, Answers(recorded_step.replies), Region.SETUP
        if not is_late:
            progress.counters.steps_done = recorded_step.steps_done
        self.is_running = True
        try:
            yield
            del self._pending[recorded_step.call]
            self._taken.add(recorded_step.call)
        finally:
            self.is_running = False
            dispatcher.mode, dispatcher.answer, progress.region = before
            progress.ticks += 1
            session.restore(moment)
