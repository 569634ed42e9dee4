"""The collectives that this rank has issued since its last commit, so that it can issue them again."""

from samestep._compat.internals import count_bytes
from samestep._protocol.points import START, Point
from samestep._worker.collectives.ops import Op

LOG_BYTES = 1 << 30
LOG_ENTRIES = 100_000


class CollectiveLog:
    """It is complete from each point that it knows. When it grows too large it forgets them all, and says so to the
    coordinator through `earliest_point`, which then picks another recovery level.
    """

    def __init__(self) -> None:
        self.copies_inputs = True
        self._ops: list[Op] = []
        self._bytes = 0
        self._most_bytes: int | None = None
        self._starts: dict[Point, int] = {START: 0}

    @property
    def earliest_point(self) -> Point | None:
        return min(self._starts, default=None)

    def reach(self, point: Point) -> None:
        self._starts[point] = len(self._ops)

    def since(self, point: Point) -> list[Op]:
        return self._ops[self._starts[point] :]

    def is_empty_since(self, point: Point) -> bool:
        return self._starts.get(point) == len(self._ops)

    def clear(self) -> None:
        self._ops = []
        self._bytes = 0
        self._starts = {}

    def limit_to(self, most_bytes: int | None) -> None:
        """A limit below LOG_BYTES, or None for that."""
        self._most_bytes = most_bytes
        if self._is_too_large():
            self.clear()

    def _is_too_large(self) -> bool:
        return self._bytes > min(self._most_bytes or LOG_BYTES, LOG_BYTES)

    def refer_to_inputs(self, are_constant: bool) -> None:
        """Inputs that stay as they are until the next commit, such as finished weights, need no copy."""
        self.copies_inputs = not are_constant

    def append(self, op: Op) -> None:
        if op.reads_inputs and self._starts:
            if self.copies_inputs:
                self._bytes += count_bytes(op.inputs)
            if self._is_too_large():
                self.clear()
            else:
                op.save_inputs(self.copies_inputs)
        if len(self._ops) >= LOG_ENTRIES:
            self.clear()
        if self._starts:
            self._ops.append(op)

    def remove_if_last(self, op: Op) -> None:
        if self._ops and self._ops[-1] is op:
            self._ops.pop()
