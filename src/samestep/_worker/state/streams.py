"""Reads and sets the position of a stream, through its `state_dict()` or that of its iterator."""

from typing import Any

from samestep._snapshots.serialization import deserialize, try_serialize
from samestep._worker.state import data_objects, replays

MOST_BYTES = 1 << 20  # it is taken for each batch


def is_hugging_face(obj: object) -> bool:
    return type(obj).__module__ == "datasets.iterable_dataset"


def has_state(obj: object) -> bool:
    return hasattr(type(obj), "state_dict") and hasattr(type(obj), "load_state_dict")


def _hugging_face_streams_in(dataset: object) -> list[Any]:
    return [obj for obj in data_objects.find({"": dataset}, lambda _: False).objects.values() if is_hugging_face(obj)]


def find_lost_rows(dataset: object) -> str:
    """Says so if the data set holds a Hugging Face stream whose state leaves out rows that it has read ahead."""
    parts = _hugging_face_streams_in(dataset)
    for part in parts:
        for value in data_objects.attributes_of(part).values():
            inner: list[Any] = value if isinstance(value, list) else [value]
            parts += [each for each in inner if is_hugging_face(each) and not any(each is seen for seen in parts)]
    if any(_kind(part) == "BufferShuffledExamplesIterable" for part in parts):
        return replays.SHUFFLE_BUFFER
    return replays.WHOLE_TABLES if any(map(_reads_whole_tables, parts)) else ""


def _kind(part: object) -> str:
    return type(part).__name__


def _reads_whole_tables(part: Any) -> bool:
    """A `map` or a `filter` over Arrow data counts a table as read at its first row, unless it has a format."""
    if _kind(part) not in ("MappedExamplesIterable", "FilteredExamplesIterable"):
        return False
    if _kind(part.ex_iterable) != "FormattedExamplesIterable":
        return False
    source = part.ex_iterable.ex_iterable
    return bool(source.iter_arrow) and _kind(source) != "RebatchedArrowExamplesIterable"


def capture(dataset: Any, iterator: Any = None) -> bytes | None:
    """None if neither has a state, or if it can't be taken."""
    owners: list[Any] = [dataset, None if iterator is dataset else iterator]
    if not any(map(has_state, owners)):
        return None
    try:
        states = [owner.state_dict() if has_state(owner) else None for owner in owners]
    except Exception:  # some take arguments, as those of Mosaic and LitData do
        return None
    return try_serialize(states, MOST_BYTES)


def rewind(dataset: Any, state: bytes) -> None:
    """To a state from before a pass. A Hugging Face stream's is then still that of its last pass, and is not used."""
    jump = Jump(dataset)
    jump.load(state)
    jump.end()


class Jump:
    """Takes a stream to a captured state, for one pass only.

    A Hugging Face stream keeps a loaded state, and would begin each later pass there too. So that is taken back.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._iterator_state: Any = None
        parts = [part for part in _hugging_face_streams_in(dataset) if has_state(part)]
        self._unread = [(part, vars(part).get("_starting_state_dict"), vars(part).get("_state_dict")) for part in parts]

    def load(self, state: bytes) -> None:
        """Before the data set is asked for an iterator."""
        dataset_state, self._iterator_state = deserialize(state)
        if dataset_state is not None:
            self._dataset.load_state_dict(dataset_state)

    def load_iterator(self, iterator: Any) -> None:
        if self._iterator_state is not None:
            iterator.load_state_dict(self._iterator_state)

    def after_fetch(self) -> None:
        """A stream reads the loaded state at its first row, where it also makes a new `_state_dict`."""
        unread = []
        for part, earlier_start, state in self._unread:
            if vars(part).get("_state_dict") is state:
                unread.append((part, earlier_start, state))
            else:
                part.load_state_dict(earlier_start)
        self._unread = unread

    def end(self) -> None:
        for part, earlier_start, _ in self._unread:
            part.load_state_dict(earlier_start)
        self._unread = []
