"""DataLoader and its iterators."""

import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch, signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

Around = Callable[[Any, Callable[[], Any]], Any]  # gets the object, and a function that does what torch would

_INDICES_AT_ONCE = 4096  # batches of them, between two signs of life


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


def stream_of(fetcher: Any) -> tuple[Any, bool]:
    """The iterator of its data set, or None if that is map-style, and whether it has run out."""
    return getattr(fetcher, "dataset_iter", None), getattr(fetcher, "ended", False)


def set_stream(fetcher: Any, rows: Any, has_ended: bool) -> None:
    fetcher.dataset_iter = rows
    fetcher.ended = has_ended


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


def has_yielded_all(iterator: Any) -> bool:
    """Whether its workers have no more to do in this pass. A map-style loader asks for a batch as it yields one."""
    return bool(iterator._rcvd_idx == iterator._send_idx)


def skip_indices(iterator: Any, count: int, on_progress: Callable[[int], None] = lambda _: None) -> int:
    """Moves the sampler on by `count` batches, and does not load them. Returns how many there were."""
    skipped = 0
    while skipped < count:
        wanted = min(count - skipped, _INDICES_AT_ONCE)
        last = deque(enumerate(islice(iterator._sampler_iter, wanted), 1), maxlen=1)
        if not last:
            break
        skipped += last[0][0]
        on_progress(skipped)
    iterator._num_yielded += skipped
    if iterator._num_workers:  # later batches must go to the same workers, who may draw for them
        _pass_over_workers(iterator, skipped % iterator._num_workers)
    return skipped


def _pass_over_workers(iterator: Any, count: int) -> None:
    for _ in range(count):
        next(iterator._worker_queue_idx_cycle)


def skip_stream_to(iterator: Any, count: int, next_worker: int) -> None:
    """In a new pass, whose streams have been moved by other means."""
    iterator._num_yielded = count
    _pass_over_workers(iterator, next_worker)


def indices_to_skip(iterator: Any, count: int) -> int:
    """On the way to batch `count` of a new pass, if the last batch before that is to be a true one.

    Those that the workers were already asked for still come first.
    """
    return max(0, count - batches_requested(iterator) - 1)


@contextmanager
def without_prefetch(loader: Any) -> Iterator[None]:
    """A pass that begins in here asks its workers for nothing, until `prefetch` is called."""
    undo = _patch(
        _MultiProcessingDataLoaderIter, "_try_put_index", lambda own, put: None if loader_of(own) is loader else put()
    )
    try:
        yield
    finally:
        undo()


def prefetch(iterator: Any) -> None:
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def stop_workers(iterator: Any) -> None:
    if iterator._num_workers:
        iterator._shutdown_workers()


def begin_natively(loader: Any) -> Any:
    """Begins a pass as torch or torchdata does, without what a subclass or samestep adds to `__iter__`."""
    libraries = ("torch.", "torchdata.")
    owner: Any = next(kind for kind in type(loader).__mro__ if kind.__module__.startswith(libraries))
    return inspect.unwrap(owner.__iter__)(loader)
