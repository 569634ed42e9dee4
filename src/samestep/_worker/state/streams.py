"""Where the `state_dict()` of a Hugging Face stream does not tell its position."""

from typing import Any

from samestep._worker.state import data_objects


def is_hugging_face(obj: object) -> bool:
    return type(obj).__module__ == "datasets.iterable_dataset"


def loses_shuffle_buffer(dataset: object) -> bool:
    """The state of a shuffled stream leaves out the rows that wait in its buffer."""
    parts = [obj for obj in data_objects.find({"": dataset}, lambda _: False).objects.values() if is_hugging_face(obj)]
    for part in parts:
        for value in data_objects.attributes_of(part).values():
            inner: list[Any] = value if isinstance(value, list) else [value]
            parts += [each for each in inner if is_hugging_face(each) and not any(each is seen for seen in parts)]
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in parts)
