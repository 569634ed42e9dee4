"""The rest of a step whose worker died after the commit."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from samestep._protocol.points import Phase, Point
from samestep._snapshots import replay_log
from samestep._snapshots.replay_log import Committing, Returned
from samestep._worker.attached import Attached
from samestep._worker.call import Call
from samestep._worker.collectives.ops import Op
from samestep._worker.marked import Marked
from samestep._worker.replacement import Replacement
from samestep._worker.state import variables
from samestep._worker.state.arguments import Arguments
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.updates import Updates
from samestep._worker.warm_up import WarmUp


class CommittedCall(Call):
    """Finishes a step that committed, in place of a worker that died before it could return.

    The body runs offline up to its update, only to get there. Then the state and the local variables become those of
    the commit, and the rest runs for real. Replicas have applied the update already, and so has a backup from the
    next call's entry. The update is applied only to the other units.
    """

    def __init__(
        self,
        attached: Attached,
        warm_up: WarmUp,
        marked: Marked,
        arguments: Arguments,
        replacement: Replacement,
        event: Committing,
    ) -> None:
        super().__init__(attached, warm_up, marked, arguments)
        self._replacement = replacement
        self._number = event.moment.counters.calls
        self._carried = variables.Carried.from_stored(event.variables)
        self._updated = replacement.updated_units()
        self._sent_outcomes: dict[str, Any] = {}  # by keyword
        self._missed = ""  # something that the rest of the body reads, and that went with the lost worker
        self._hidden_gradients: list[tuple[torch.Tensor, torch.Tensor]] = []

    def run(self) -> Any:
        self._updates = Updates(self._registry, self._dispatcher, look_closely=False)
        self._dispatcher.go_offline(Op.fill_placeholders)
        self._force_updates(True)
        result = self._run_body()
        if not self._machine.has_committed:
            self._driver.give_up(f"could not reach the update in {self.marked.name}() to finish it")
        returned = self._find_return()
        if returned:
            self._registry.restore(returned.moment.own)
        if returned and returned.is_exact:
            result = self._replacement.result_of(returned)
        else:
            self.check_exact(result, f"the result of {self.marked.name}()")
        if self._missed and not returned and not self.marked.has_small_tail:
            self._driver.control.report_inexact(
                f"{self.marked.name}() reads {self._missed} after its update, and the worker died in between; "
                "compute what you need of it before optimizer.step()"
            )
        self._finish(result)
        return result

    def _force_updates(self, is_forced: bool) -> None:
        """Placeholder gradients may overflow, and a GradScaler would then never reach the update."""
        for scaler in self._registry.scalers:
            scaler.force_update(is_forced)
        for framework in self._registry.wrappers.frameworks:
            framework.force_update(is_forced)

    def _find_return(self) -> Returned | None:
        """The lost worker may have got as far as its return."""
        found = self._driver.snapshot_store.find_snapshot(Point(self._number, Phase.RETURN))
        last = replay_log.read_snapshot(found[0].body())[-1] if found else None
        return last if isinstance(last, Returned) else None

    def _begin_update(self, optimizer: Any, has_closure: bool) -> None:
        if not self._machine.has_committed:
            self._take_over_at_commit()
        super()._begin_update(optimizer, has_closure)

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        """A framework may hand a gradient to its inner optimizer only just before that one's `step()`."""
        super().before_update(optimizer, has_closure)
        for unit in self._updated:
            if unit.param.grad is not None and not unit.is_gathered:
                if not unit.sharded_by:
                    self._hidden_gradients.append((unit.param, unit.param.grad))
                unit.param.grad = None

    def _end_update(self, optimizer: Any) -> None:
        self._apply_outcome(optimizer)
        super()._end_update(optimizer)
        while self._hidden_gradients:
            param, gradient = self._hidden_gradients.pop()
            param.grad = gradient

    def _apply_outcome(self, optimizer: Any) -> None:
        part = next(part for part in self._registry.optimizers if part.optimizer is optimizer)
        sent = self._sent_outcomes.get(part.key)
        if part.outcome and sent and not part.outcome.apply(sent):
            self._driver.control.report_inexact(
                f"{part.key} made large tensors of its own in the very update that the lost worker died in"
            )

    def _take_over_at_commit(self) -> None:
        assert self.frame
        self._force_updates(False)
        frames = variables.frames_below(self.frame)
        variables.put(frames, self._carried)
        self._missed = next((name for frame in frames for name in self._not_carried_in(frame)), "")
        self._replacement.take_over()
        self._sent_outcomes = {key: each.as_sent() for unit in self._updated for key, each in unit.outcomes.items()}
        self._updates.restart()
        self._machine.take_over_commit(self._kind)
        self._restart_log()
        self._replacement.join()

    def _not_carried_in(self, frame: FrameType) -> Iterator[str]:
        read = bytecode.read_after(frame.f_code, frame.f_lasti) if kinds.is_script_frame(frame) else set()
        for name, value in frame.f_locals.items():
            if name in read and isinstance(value, torch.Tensor) and value.grad_fn and not variables.is_small(value):
                yield f"`{name}`"

    def check_exact(self, value: Any, what: str) -> None:
        is_in_doubt = (self._carried.left_out or self._updated) and not self.marked.has_small_tail
        if is_in_doubt and not self._carried.explains(value):
            self._driver.control.report_inexact(
                f"{what} may not be exact: the worker died after its commit, and gradients and large local tensors "
                "from before it were not kept"
            )
