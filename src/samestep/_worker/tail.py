"""The rest of a step whose worker died after the commit."""

from typing import TYPE_CHECKING, Any

import torch

from samestep._protocol.points import Phase, Point
from samestep._snapshots import replay_log
from samestep._snapshots.replay_log import Committing, Returned
from samestep._snapshots.serialization import deserialize
from samestep._worker.call import Call
from samestep._worker.collectives.ops import Op
from samestep._worker.state import variables
from samestep._worker.updates import Updates

if TYPE_CHECKING:
    from samestep._worker.replacement import Replacement


class Tail:
    """Finishes a step that committed, in place of a worker that died before it could return.

    The body runs alone up to its update, only to get there. Then the state and the local variables become those of the
    commit, and the rest runs for real. Replicas have applied the update already, so it is applied only to backups.
    """

    def __init__(self, replacement: "Replacement", call: Call, event: Committing) -> None:
        self._replacement, self._call, self._event = replacement, call, event
        self._session, self._registry = replacement.session, replacement.registry
        self._carried = (
            variables.Carried(**deserialize(event.variables)) if event.variables else variables.Carried(left_out=True)
        )
        self._replica_held = replacement.restorer.replica_held(self._registry.units)
        self._hidden: list[torch.Tensor | None] = []

    def run(self) -> Any:
        call, session = self._call, self._session
        call.tail, call.point = self, Point(self._event.moment.counters.calls, Phase.ENTRY)
        call.updates = Updates(self._registry, session.dispatcher, look_closely=False)
        session.dispatcher.answer = Op.fake
        for scaler in self._registry.scalers:
            scaler.force_update(True)
        try:
            result = call.run_body()
            if not call.has_committed:
                session.client.resign(f"could not reach the update in {call.marked.name}() to finish it")
            if returned := self._find_return():
                self._registry.restore(returned.moment.own)
                result = self._replacement.result_of(returned) if returned.is_exact else result
            if not (returned and returned.is_exact):
                self.check(result, f"the result of {call.marked.name}()")
            call.finish(result)
            return result
        finally:
            call.close()

    def _find_return(self) -> Returned | None:
        found = self._session.client.snapshot_store.find_snapshot(Point(self._call.point.call, Phase.RETURN))
        last = replay_log.read_snapshot(found[0].body())[-1] if found else None
        return last if isinstance(last, Returned) else None

    def reach_commit(self) -> None:
        call, replacement = self._call, self._replacement
        assert call.frame
        for scaler in self._registry.scalers:
            scaler.force_update(False)
        variables.put(variables.frames_below(call.frame), self._carried)
        replacement.take_over()
        call.updates.restart()
        call.pass_commit()
        self._session.progress.function = call.marked.name
        replacement.join()

    def hide_replica_gradients(self) -> None:
        self._hidden = [unit.param.grad for unit in self._replica_held]
        for unit in self._replica_held:
            unit.param.grad = None

    def show_replica_gradients(self) -> None:
        for unit, grad in zip(self._replica_held, self._hidden, strict=True):
            unit.param.grad = grad

    def check(self, value: Any, what: str) -> None:
        is_in_doubt = (self._carried.left_out or self._replica_held) and not self._call.marked.has_small_tail
        if is_in_doubt and not self._carried.explains(value):
            self._session.client.remark_inexact(
                f"{what} may not be exact: the worker died after its commit, and gradients and large local tensors "
                "from before it were not kept"
            )
