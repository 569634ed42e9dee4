"""DataLoader and its iterators."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch, signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

Around = Callable[[Any, Callable[[], Any]], Any]  # gets the object, and a function that does what torch would

_END = object()


def _patch(owner: Any, method: str, around: Around) -> Callable[[], None]:
    """Returns a function that undoes it."""
    native = getattr(owner, method)

    @functools.wraps(native)
    def patched(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(self, lambda: native(self, *args, **kwargs))

    setattr(owner, method, patched)
    return lambda: setattr(owner, method, native)


def after_creation(loader_class: type, action: Callable[[Any, FrameType], None]) -> None:
    """`action` gets each new loader, and the frame that created it."""
    owner: Any = loader_class
    native = owner.__init__

    @functools.wraps(native)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)
        action(self, sys._getframe(1))

    owner.__init__ = init


def around_each_pass(loader_class: type, around: Around) -> None:
    _patch(loader_class, "__iter__", around)


def around_each_new_iterator(loader_class: type, around: Around) -> None:
    """That is when worker processes start. Persistent workers have one iterator for all their passes."""
    _patch(loader_class, "_get_iterator", around)


def around_each_batch(around: Around) -> None:
    _patch(_BaseDataLoaderIter, "__next__", around)


@contextmanager
def intercepting(around_pass: Around, around_batch: Around) -> Iterator[None]:
    undo_pass = _patch(DataLoader, "__iter__", around_pass)
    undo_batch = _patch(_BaseDataLoaderIter, "__next__", around_batch)
    try:
        yield
    finally:
        undo_pass()
        undo_batch()


def around_each_fetch(around: Around) -> None:
    """A fetcher loads and collates samples. `around` gets it; its `dataset` and `collate_fn` are the loader's."""
    _patch(fetch._MapDatasetFetcher, "fetch", around)
    _patch(fetch._IterableDatasetFetcher, "fetch", around)


def around_each_new_fetcher(around: Around) -> None:
    """A worker process makes one for each pass. This runs before it asks its data set for an iterator."""
    _patch(fetch._BaseDatasetFetcher, "__init__", around)


def fetcher_of(iterator: Any) -> Any:
    """None if it has worker processes."""
    return getattr(iterator, "_dataset_fetcher", None)


def in_each_worker(action: Callable[[], None]) -> None:
    """After torch has installed the worker process's signal handlers."""
    native = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        native()
        action()

    signal_handling._set_worker_signal_handlers = set_handlers


def has_persistent_workers(loader: Any) -> bool:
    return bool(loader.persistent_workers and loader.num_workers)


def link_iterators_to_loaders() -> None:
    native = _BaseDataLoaderIter.__init__

    def init(self: Any, loader: Any) -> None:
        native(self, loader)
        self._samestep_loader = weakref.ref(loader)
        # After iter(DataLoader(...)), nothing else holds the loader. A cycle would keep worker processes alive.
        is_cycle = has_persistent_workers(loader) or hasattr(loader, "state_dict")
        self._samestep_held = None if is_cycle else loader

    _BaseDataLoaderIter.__init__ = init  # type: ignore[method-assign]


def loader_of(iterator: object) -> Any:
    reference = iterator._samestep_loader if is_linked(iterator) else None  # type: ignore[attr-defined]
    return reference() if reference else None


def is_linked(iterator: object) -> bool:
    return issubclass(type(iterator), _BaseDataLoaderIter) and "_samestep_loader" in vars(iterator)


def drop_persistent_workers(loader: Any) -> None:
    loader._iterator = None


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


def batches_requested(iterator: Any) -> int:
    """From its worker processes, if it has any."""
    return int(getattr(iterator, "_send_idx", 0))


def skip_index(iterator: Any) -> bool:
    """Moves the sampler on by a batch, and does not load it. Returns whether there was one."""
    if next(iterator._sampler_iter, _END) is _END:
        return False
    iterator._num_yielded += 1
    if iterator._num_workers:
        next(iterator._worker_queue_idx_cycle)  # later batches must go to the same workers, who may draw for them
    return True


def skip_indices_before(iterator: Any, count: int) -> int:
    """Goes as far as it can towards batch `count` of a new pass, if the last batch before that is to be a true one.

    Returns how many batches it has passed over. Those that the workers were already asked for still come first.
    """
    skipped = 0
    while skipped < count - batches_requested(iterator) - 1 and skip_index(iterator):
        skipped += 1
    return skipped
