"""What the next fetch of a loader depends on besides its indices, in the process that runs it."""

import pickle
from typing import Any

from torch.utils.data import IterableDataset

from samestep._compat import dataloader
from samestep._worker.state import replays, rng, streams
from samestep._worker.state.contents import Contents


def capture(fetcher: Any, contents: Contents, first_random: rng.State | None, has_manager: bool) -> bytes | str:
    """Returns the state, or else the reason why there is none.

    A worker process gives `first_random`, the global generators as it was started with, and those that still equal it
    are left out. The generators and the contents of the main process are carried elsewhere. With `has_manager`, a
    StatefulDataLoader carries the stream's own state.
    """
    dataset = fetcher.dataset
    rows, has_ended = dataloader.stream_of(fetcher)
    variables = contents.capture_variables()
    stream = None
    if streams.has_state(dataset) or streams.has_state(rows):
        stream = None if has_manager else streams.capture(dataset, rows)
        if stream is None and not has_manager:
            return replays.UNUSABLE_STATE
    elif isinstance(dataset, IterableDataset):
        return replays.NO_STATE
    elif variables is None or contents.counts_through_cache:
        return replays.HIDDEN_STATE
    random_states = None
    attributes = None
    if first_random:
        now = rng.capture(with_cuda=False)
        random_states = [None if state == first else state for state, first in zip(now, first_random, strict=True)]
        attributes = contents.capture()
    return pickle.dumps((random_states, attributes, variables or {}, stream, has_ended), 5)


class Restoration:
    """Puts a captured state into a new pass. The methods are called in the order in which they stand here."""

    def __init__(self, state: bytes, dataset: Any, contents: Contents, first_random: rng.State | None) -> None:
        self._random_states, self._attributes, self._variables, self._stream, self._has_ended = pickle.loads(state)
        self._contents = contents
        self._first_random = first_random
        self._jump = streams.Jump(dataset)

    @property
    def lacks_parts(self) -> bool:
        """Whether the state is of objects that this process has not made yet."""
        return self._attributes is not None and self._contents.lacks_parts_of(self._attributes)

    def restore_dataset(self) -> None:
        """Before a stream is asked for its iterator."""
        if self._attributes is not None:
            self._contents.restore(self._attributes)
        self._contents.restore_variables(self._variables)
        if self._stream is not None:
            with self._contents.hiding_changes():  # the lost worker never called load_state_dict()
                self._jump.load(self._stream)

    def restore_generators(self) -> None:
        if self._first_random:
            pairs = zip(self._random_states, self._first_random, strict=True)
            random_states: Any = tuple(first if state is None else state for state, first in pairs)
            rng.restore(random_states)

    def restore_iterator(self, fetcher: Any) -> None:
        rows, _ = dataloader.stream_of(fetcher)
        if self._stream is not None and rows is not None:
            self._jump.load_iterator(rows)
            dataloader.set_stream(fetcher, rows, self._has_ended)

    def after_fetch(self) -> None:
        self._jump.after_fetch()

    def end(self) -> None:
        """Before the next pass, which must not begin where this one has."""
        self._jump.end()
        self._contents.undo_hidden_changes()
