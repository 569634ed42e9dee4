"""Keeps the results of a rank's small collectives, and gives them to its replacement while that runs alone."""

from collections.abc import Callable, Iterable

from samestep._snapshots import tensors
from samestep._snapshots.replay_log import RecordedResult
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.collectives.ops import Op, call_site, count_bytes

SETUP_BYTES = 64 << 20
GAP_BYTES = 4 << 20
RECORDED_STEP_BYTES = 16 << 20
_MOST_REPLIES = 100_000
_SMALL_FLOATS_BYTES = 1 << 10
# Their results are attached state, which a replacement gets from a replica or a backup.
_SYNCS_WEIGHTS = {
    "_sync_module_states", "_sync_params_and_buffers", "_broadcast_tensors", "_sync_buffers",
    "_verify_param_shape_across_processes",
}  # fmt: skip


class ResultRecorder:
    def __init__(self) -> None:
        self._replies: list[RecordedResult] = []
        self._budget_bytes, self._is_recorded_step, self._is_on = SETUP_BYTES, False, True

    def restart(self, budget_bytes: int | None, is_recorded_step: bool = False) -> list[RecordedResult]:
        """Returns what has been recorded, and records on with a new budget, or not at all."""
        replies, self._replies = self._replies, []
        self._budget_bytes, self._is_recorded_step, self._is_on = (
            budget_bytes or 0,
            is_recorded_step,
            budget_bytes is not None,
        )
        return replies

    def count(self) -> int:
        return len(self._replies)

    def since(self, count: int) -> list[RecordedResult]:
        return self._replies[count:]

    def add(self, reply: RecordedResult) -> None:
        self._replies.append(reply)

    def listen(self, op: Op) -> None:
        if not self._is_on or not op.outputs or len(self._replies) >= _MOST_REPLIES:
            return
        site, between = call_site()
        if not between.isdisjoint(_SYNCS_WEIGHTS):
            return
        reply = RecordedResult(op.signature(site))
        self._replies.append(reply)
        size = count_bytes(op.outputs)
        # A warm-up needs shapes, orders and pickled objects, but not activations or gradients.
        is_needless = self._is_recorded_step and op.outputs[0].is_floating_point() and size > _SMALL_FLOATS_BYTES
        if size > self._budget_bytes or is_needless or op.outputs[0].is_sparse:
            return
        self._budget_bytes -= size

        def keep(done: Op) -> None:
            reply.outputs, reply.source_rank = serialize(done.outputs), done.source_rank

        op.on_done = keep


class Answers:
    def __init__(self, replies: Iterable[RecordedResult], on_made_up: Callable[[str], None] | None = None) -> None:
        self._replies = list(replies)
        self._on_made_up = on_made_up

    def _take(self, signature: str, key: Callable[[str], str]) -> RecordedResult | None:
        for index, reply in enumerate(self._replies):
            if key(reply.signature) == key(signature):
                return self._replies.pop(index)
        return None

    def __call__(self, op: Op) -> None:
        if not op.outputs:
            return
        site, between = call_site()
        if not between.isdisjoint(_SYNCS_WEIGHTS):
            op.fake()
            return
        signature = op.signature(site)
        # By its line; failing that by its function, since a run may resume after its script has been repaired.
        reply = self._take(signature, str) or self._take(signature, lambda text: text.rpartition(":")[0])
        saved = deserialize(reply.outputs) if reply and reply.outputs else []
        if [(t.shape, t.dtype) for t in saved] == [(t.shape, t.dtype) for t in op.outputs]:
            assert reply
            op.source_rank = reply.source_rank
            for output, value in zip(op.outputs, saved, strict=True):
                tensors.assign(output, value)
            return
        op.fake()
        if self._on_made_up:
            why = "the lost worker did not make it" if reply is None or saved else "its result was too large to keep"
            self._on_made_up(f"the collective at {site} was repeated without its true result: {why}")
            self._on_made_up = None
