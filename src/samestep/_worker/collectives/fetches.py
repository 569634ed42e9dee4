"""The collectives that an iterator makes while it fetches, as Accelerate's does when a pass begins."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from samestep._compat.internals import map_leaves
from samestep._snapshots.serialization import deserialize, serialize, try_serialize
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.collectives.ops import Op

_STORED_BYTES = 64 << 10


class _NotedCollective(NamedTuple):
    unused: Op | None  # a copy from before it ran
    outputs: list[torch.Tensor]


def _copy(op: Op) -> Op:
    args = map_leaves(lambda arg: arg.detach().clone() if isinstance(arg, torch.Tensor) else arg, op.args)
    return Op(op.spec, op.name, args, op.kwargs, op.on_first_use)


class FetchCollectives:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    @contextmanager
    def noted(self, with_copies: bool) -> Iterator[list[_NotedCollective]]:
        made: list[_NotedCollective] = []

        def note(op: Op) -> None:
            made.append(_NotedCollective(_copy(op) if with_copies else None, list(op.outputs)))

        with self._dispatcher.tapped(note):
            yield made

    def repeat(self, made: list[_NotedCollective]) -> bool:
        """In a redo, for the ranks that fetch anew. Returns False if the first try got other results."""
        is_same = True
        for unused, outputs in made:
            assert unused
            op = _copy(unused)
            true_outputs = list(op.outputs)
            self._dispatcher.issue(op)
            self._dispatcher.wait(op)
            is_same &= serialize(true_outputs) == serialize(outputs) or self._dispatcher.pool.is_aborted
        return is_same

    def store(self, made: list[_NotedCollective]) -> bytes:
        return try_serialize([each.outputs for each in made], _STORED_BYTES) or b""

    def answering(self, stored: bytes) -> AbstractContextManager[Any]:
        """Gives the stored results to a fetch that is repeated in another process."""
        results = deserialize(stored)

        def answer(op: Op) -> None:
            saved = results.pop(0) if results else []
            if [(each.shape, each.dtype) for each in saved] == [(each.shape, each.dtype) for each in op.outputs]:
                op.fill_recorded(saved, -1)
            else:
                op.fill_placeholders()

        return self._dispatcher.offline(answer)
