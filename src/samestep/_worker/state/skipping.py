"""Passes over a loader's batches, without loading them where that changes nothing."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from samestep._compat import dataloader
from samestep._worker.state import loaders

_ALWAYS_LOADED = 8  # an iterator around a loader may hold on to some batches
_CACHES: tuple[type, ...] = (itertools.cycle, type(itertools.tee(())[0]))
_PLAIN_ITERATORS = {type(iter(range(0))), type(iter([])), type(iter(())), type(iter(""))}


@dataclass
class Countdown:
    left: int = 0  # items that are still to be passed over


def _can_skip_by_index(loader: Any) -> bool:
    return getattr(loader, "in_order", True) and not hasattr(loader, "state_dict") and loaders.is_pure(loader)


def _is_any_iterator_cached() -> bool:
    """Such a cache gives its items again later, so it must see the true ones. This searches the whole heap."""
    caches = [each for each in gc.get_objects() if type(each) in _CACHES]
    return any(not _PLAIN_ITERATORS & set(map(type, gc.get_referents(cache))) for cache in caches if _is_filling(cache))


def _is_filling(cache: object) -> bool:
    return type(cache) is not itertools.cycle or any(isinstance(part, Iterator) for part in gc.get_referents(cache))


def skip_by_index(iterator: Iterator[Any], count: int) -> int:
    """Passes over most of `count` batches at once, if this is a loader's new pass. Returns how many."""
    loader = dataloader.loader_of(iterator)
    if loader is None or dataloader.batches_yielded(iterator) or not _can_skip_by_index(loader):
        return 0
    return dataloader.skip_indices_before(iterator, count)


@contextmanager
def passing_over(
    may_skip: bool = True, superseded: Callable[[str, int], int | None] = lambda site, left: None
) -> Iterator[Countdown]:
    """For an iterator that is a loader's, or may have loaders inside it. The caller draws the items, and counts.

    Until the last few items, a loader whose samples depend on their index alone moves its sampler on, and gives its
    last batch again. Those last items flush what its workers had loaded ahead. A pass that is `superseded` does not
    begin at all.
    """
    countdown = Countdown()
    last_of_pass = weakref.WeakKeyDictionary[Any, Any]()
    last_of_site: dict[str, Any] = {}
    has_looked = False
    thread = threading.get_ident()  # another one may be far ahead of the count

    def may_repeat() -> bool:
        nonlocal may_skip, has_looked
        if not has_looked:  # only now, since a generator makes its parts when it first runs
            has_looked = True
            may_skip = may_skip and not _is_any_iterator_cached()
        return may_skip

    def begin_pass(loader: Any, begin: Callable[[], Any]) -> Any:
        site = loaders.site_of(loader)
        length = superseded(site, countdown.left) if site in last_of_site else None
        if length is not None and threading.get_ident() == thread and may_repeat():
            return itertools.repeat(last_of_site[site], length)
        inner = begin()
        last_of_pass.pop(inner, None)
        return inner

    def next_batch(inner: Any, load: Callable[[], Any]) -> Any:
        loader = dataloader.loader_of(inner)
        if loader is None or countdown.left <= loader.num_workers * (loader.prefetch_factor or 0) + _ALWAYS_LOADED:
            return load()
        site = loaders.site_of(loader)
        if inner in last_of_pass and threading.get_ident() == thread and may_repeat():
            is_needless = _can_skip_by_index(loader) or superseded(site, countdown.left) is not None
            if is_needless and dataloader.skip_index(inner):
                return last_of_pass[inner]
        last_of_site[site] = last_of_pass[inner] = load()
        return last_of_pass[inner]

    with dataloader.intercepting(begin_pass, next_batch):
        yield countdown
