"""Keeps the results of a rank's small collectives, and gives them to its replacement while that runs offline."""

from collections.abc import Callable, Iterable

from samestep._compat.c10d import WEIGHT_SYNC_FUNCTIONS
from samestep._compat.internals import count_bytes
from samestep._snapshots.replay_log import RecordedResult
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.ops import Op, call_site

SETUP_BYTES = 64 << 20
GAP_BYTES = 4 << 20  # between two events of the replay log
RECORDED_STEP_BYTES = 16 << 20
_MOST_RESULTS = 100_000
_SMALL_FLOATS_BYTES = 1 << 10


class ResultRecorder:
    """Weight broadcasts are left out: their results are attached state, which a replacement gets in any case."""

    def __init__(self) -> None:
        self._results: list[RecordedResult] = []
        self._budget_bytes: int | None = SETUP_BYTES
        self._is_recorded_step = False

    def restart(self, budget_bytes: int | None, is_recorded_step: bool = False) -> list[RecordedResult]:
        """Returns what has been recorded, and records on with a new budget, or not at all."""
        results = self._results
        self._results = []
        self._budget_bytes = budget_bytes
        self._is_recorded_step = is_recorded_step
        return results

    def count(self) -> int:
        return len(self._results)

    def since(self, count: int) -> list[RecordedResult]:
        return self._results[count:]

    def add(self, result: RecordedResult) -> None:
        self._results.append(result)

    def listen(self, op: Op) -> None:
        if self._budget_bytes is None or not op.outputs or len(self._results) >= _MOST_RESULTS:
            return
        site, between = call_site()
        if not between.isdisjoint(WEIGHT_SYNC_FUNCTIONS):
            return
        self._record(op, op.signature(site))

    def keep_finished(self, op: Op, turn: str) -> None:
        """For another thread's collective. A warm-up has no turns, and takes the results in their order."""
        if self._budget_bytes is not None and op.outputs and len(self._results) < _MOST_RESULTS:
            self._record(op, _signature_in_thread(op, "" if self._is_recorded_step else turn))
            op.announce_result()

    def _record(self, op: Op, signature: str) -> None:
        budget_bytes = self._budget_bytes or 0
        result = RecordedResult(signature)
        self._results.append(result)
        size = count_bytes(op.outputs)
        # A warm-up needs shapes, orders and pickled objects, but not activations or gradients.
        is_needless = self._is_recorded_step and op.outputs[0].is_floating_point() and size > _SMALL_FLOATS_BYTES
        if size > budget_bytes or is_needless or op.outputs[0].is_sparse:
            return
        self._budget_bytes = budget_bytes - size

        def keep(done: Op) -> None:
            result.outputs = serialize(done.outputs)
            result.source_rank = done.source_rank

        op.call_with_result(keep)


class ResultPlayer:
    """Fills each collective's outputs with its recorded result, or else with placeholders."""

    def __init__(self, results: Iterable[RecordedResult], on_missing: Callable[[str], None] | None = None) -> None:
        self._results = list(results)
        self._on_missing = on_missing

    def _take(self, signature: str, key: Callable[[str], str]) -> RecordedResult | None:
        for index, result in enumerate(self._results):
            if key(result.signature) == key(signature):
                return self._results.pop(index)
        return None

    def recall_for_thread(self, op: Op, turn: str) -> bool:
        """Returns whether it has filled in the true result."""
        result = self._take(_signature_in_thread(op, turn), str)
        return result is not None and _fill(op, result)

    def __call__(self, op: Op) -> None:
        if not op.outputs:
            return
        site, between = call_site()
        if not between.isdisjoint(WEIGHT_SYNC_FUNCTIONS):
            op.fill_placeholders()
            return
        signature = op.signature(site)
        # By its line; failing that by its function, since a run may resume after its script has been edited.
        result = self._take(signature, str) or self._take(signature, _without_line)
        if result and _fill(op, result):
            return
        op.fill_placeholders()
        if self._on_missing:
            is_too_large = result is not None and not result.outputs
            why = "its result was too large to keep" if is_too_large else "the lost worker did not make it"
            self._on_missing(f"the collective at {site} was repeated without its true result: {why}")
            self._on_missing = None


def play_in_order(results: Iterable[bytes]) -> Callable[[Op], None]:
    """For collectives that are not issued from the line where they were recorded."""
    remaining = iter(results)

    def answer(op: Op) -> None:
        if not _fill(op, RecordedResult("", next(remaining, None))):
            op.fill_placeholders()

    return answer


class ThreadResults:
    """The same for collectives of other threads that end before the script's thread has moved on."""

    def __init__(self, recorder: ResultRecorder, dispatcher: Dispatcher) -> None:
        self._recorder = recorder
        self._dispatcher = dispatcher

    def keep(self, op: Op, turn: str) -> None:
        self._recorder.keep_finished(op, turn)

    def recall(self, op: Op, turn: str) -> bool:
        player = self._dispatcher.answer
        is_playing = self._dispatcher.mode is Mode.OFFLINE
        return is_playing and isinstance(player, ResultPlayer) and player.recall_for_thread(op, turn)


def _fill(op: Op, result: RecordedResult) -> bool:
    saved = deserialize(result.outputs) if result.outputs else []
    fits = [(t.shape, t.dtype) for t in saved] == [(t.shape, t.dtype) for t in op.outputs]
    if fits:
        op.fill_recorded(saved, result.source_rank)
    return fits


def _signature_in_thread(op: Op, turn: str) -> str:
    return op.signature(f"in a thread {turn}")


def _without_line(signature: str) -> str:
    return signature.rpartition(":")[0]
