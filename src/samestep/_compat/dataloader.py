"""DataLoader and its iterators."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter


def after_creation(loader_class: type, action: Callable[[Any, FrameType], None]) -> None:
    """`action` gets each new loader, and the frame that created it."""
    owner: Any = loader_class
    native = owner.__init__

    @functools.wraps(native)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)
        action(self, sys._getframe(1))

    owner.__init__ = init


def before_each_pass(action: Callable[[Any, Callable[[Any], Any]], None]) -> None:
    """`action` gets the loader, and torch's own `__iter__`."""
    native = DataLoader.__iter__

    def begin_pass(self: Any) -> Any:
        action(self, native)
        return native(self)

    DataLoader.__iter__ = begin_pass  # type: ignore[method-assign]


def in_each_worker(action: Callable[[], None]) -> None:
    """After torch has installed the worker process's signal handlers."""
    native = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        native()
        action()

    signal_handling._set_worker_signal_handlers = set_handlers


def link_iterators_to_loaders() -> None:
    native = _BaseDataLoaderIter.__init__

    def init(self: Any, loader: Any) -> None:
        native(self, loader)
        self._samestep_loader = weakref.ref(loader)

    _BaseDataLoaderIter.__init__ = init  # type: ignore[method-assign]


def loader_of(iterator: object) -> Any:
    reference = getattr(iterator, "_samestep_loader", None)
    return reference() if reference else None


@contextmanager
def around_each_batch(wrapper: Callable[[Any, Callable[[Any], Any]], Any]) -> Iterator[None]:
    """`wrapper` gets the iterator, and torch's own `__next__`."""
    native = _BaseDataLoaderIter.__next__
    _BaseDataLoaderIter.__next__ = lambda self: wrapper(self, native)  # type: ignore[method-assign]
    try:
        yield
    finally:
        _BaseDataLoaderIter.__next__ = native  # type: ignore[method-assign]


def drop_persistent_workers(loader: Any) -> None:
    loader._iterator = None


def batches_of_last_pass(loader: Any) -> int:
    """For a loader with persistent workers."""
    return batches_yielded(loader._iterator) if loader._iterator else 0


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


def batches_requested(iterator: Any) -> int:
    """From its worker processes, if it has any."""
    return int(getattr(iterator, "_send_idx", 0))


def skip_indices(iterator: Any, count: int) -> int:
    """Moves the sampler on by `count` batches, and loads none of them. Returns how many there were."""
    skipped = sum(1 for _ in islice(iterator._sampler_iter, count))
    iterator._num_yielded += skipped
    return skipped
