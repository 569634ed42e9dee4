"""A stream that the script iterates over itself, with no DataLoader around it."""

from collections.abc import Iterator
from types import GeneratorType
from typing import Any, Self

from torch.utils.data import IterableDataset

from samestep._worker.state import replays, streams


class OwnStream:
    """The object that has the `state_dict()`, and the iterator that the items come from."""

    def __init__(self, owner: Any, iterator: Iterator[Any]) -> None:
        self._owner = owner
        self.iterator = iterator
        self.name = f"`{type(owner).__name__}`"
        has_state = streams.has_state(owner) or streams.has_state(iterator)
        self.obstacle = streams.find_lost_rows(owner) if has_state else replays.NO_STATE
        self._jump: streams.Jump | None = None
        self._earlier: tuple[Iterator[Any], bytes | None] = iterator, None

    @classmethod
    def find(cls, iterator: Any, iterable: Any = None) -> Self | None:
        """None for an iterator that comes from no data set, and from nothing with a state."""
        owner = iterator if iterable is None else iterable
        if isinstance(owner, GeneratorType) and owner.__name__ == "__iter__" and owner.gi_frame:
            owner = owner.gi_frame.f_locals.get("self")
        is_stream = issubclass(type(owner), IterableDataset) or streams.has_state(owner)
        return cls(owner, iterator) if is_stream else None

    def capture(self) -> bytes | None:
        state = None if self.obstacle else streams.capture(self._owner, self.iterator)
        if state is None:
            self.obstacle = self.obstacle or replays.UNUSABLE_STATE
        return state

    def jump_to(self, state: bytes) -> None:
        self._earlier = self.iterator, streams.capture(self._owner)
        self._jump = streams.Jump(self._owner)
        self._jump.load(state)
        if self.iterator is not self._owner:
            self.iterator = iter(self._owner)
        self._jump.load_iterator(self.iterator)

    def undo_jump(self) -> None:
        self.end()
        self.iterator, state = self._earlier
        if state:
            streams.rewind(self._owner, state)

    def after_fetch(self) -> None:
        if self._jump:
            self._jump.after_fetch()

    def end(self) -> None:
        if self._jump:
            self._jump.end()
            self._jump = None
