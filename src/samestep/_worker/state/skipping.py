"""Passes over a loader's batches, without loading them where that changes nothing."""

import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from samestep._compat import dataloader
from samestep._worker.state import loaders
from samestep._worker.state.passes import Pass, PassPosition, pass_of
from samestep._worker.state.waypoints import Stop, Waypoint

_ALWAYS_LOADED = 8  # an iterator around a loader may hold on to some batches
_NOTHING = object()
_CACHES: tuple[type, ...] = (itertools.cycle, type(itertools.tee(())[0]))
_PLAIN_ITERATORS = {type(iter(range(0))), type(iter([])), type(iter(())), type(iter(""))}


Superseded = Callable[[str, int], int | None]  # from a site and the items left, to the length of a needless pass


def _is_any_iterator_cached() -> bool:
    """Such a cache gives its items again later, so it must see the true ones. This searches the whole heap."""
    caches = [each for each in gc.get_objects() if type(each) in _CACHES]
    return any(not _PLAIN_ITERATORS & set(map(type, gc.get_referents(cache))) for cache in caches if _is_filling(cache))


def _is_filling(cache: object) -> bool:
    return type(cache) is not itertools.cycle or any(isinstance(part, Iterator) for part in gc.get_referents(cache))


class Skipper:
    """Has the loaders inside an iterator give their last batch again, for as long as nothing depends on their batches.

    - A loader whose samples depend on their index alone moves its sampler on, until the last few items. Those flush
      what its workers had loaded ahead.
    - Any other stands still until the waypoint, and then jumps to its position there.
    - A pass that is superseded does not begin at all.
    """

    def __init__(self, target: int, may_skip: bool, superseded: Superseded, waypoint: Waypoint | None) -> None:
        self._target = target
        self._may_skip = may_skip
        self._superseded = superseded
        self._waypoint = waypoint
        self._item = 0
        self._last_of_pass = weakref.WeakKeyDictionary[Pass, Any]()
        self._last_of_site: dict[str, Any] = {}
        self._repeats = weakref.WeakKeyDictionary[Pass, int]()  # that the pass has not counted
        self._jumps: dict[Pass, PassPosition] = {}
        self._has_stood_still = False
        self._has_looked = False
        self._thread = threading.get_ident()  # another one may be far ahead of the count

    def move_to(self, item: int) -> None:
        self._item = item

    def arrive(self) -> bool:
        """At the waypoint. Returns whether any loader has stood still, and so has not moved the generators."""
        for its_pass, position in self._jumps.items():
            its_pass.expect(position)
        return self._has_stood_still

    def _may_repeat(self) -> bool:
        if threading.get_ident() != self._thread:
            return False
        if not self._has_looked:  # only now, since a generator makes its parts when it first runs
            self._has_looked = True
            self._may_skip = self._may_skip and not _is_any_iterator_cached()
        return self._may_skip

    def begin_pass(self, loader: Any, begin: Callable[[], Any]) -> Any:
        site = loaders.site_of(loader)
        length = self._superseded(site, self._target - self._item) if site in self._last_of_site else None
        if length is not None and self._may_repeat():
            return itertools.repeat(self._last_of_site[site], length)
        return begin()

    def next_batch(self, inner: Any, load: Callable[[], Any]) -> Any:
        its_pass = pass_of(inner)
        if its_pass is None:
            return load()
        last = self._last_of_pass.get(its_pass, _NOTHING)
        if last is not _NOTHING and self._passes_over(inner, its_pass):
            return last
        self._last_of_site[its_pass.site] = self._last_of_pass[its_pass] = batch = load()
        return batch

    def _passes_over(self, inner: Any, its_pass: Pass) -> bool:
        loader = dataloader.loader_of(inner)
        known = loaders.known_of(loader)
        if known is None:
            return False
        left = self._target - self._item
        is_pure = known.can_skip_by_index
        length = self._superseded(its_pass.site, left)
        if length is not None and not is_pure:
            return self._may_repeat() and self._repeat_until(inner, its_pass, length)
        if is_pure:
            is_early = left > loader.num_workers * (loader.prefetch_factor or 0) + _ALWAYS_LOADED
            return is_early and self._may_repeat() and bool(dataloader.skip_indices(inner, 1))
        stop = self._stop_of(its_pass)
        if stop is None or not self._may_repeat():
            return False
        self._has_stood_still = True
        if stop.position is None:
            return self._repeat_until(inner, its_pass, stop.length)
        self._jumps[its_pass] = stop.position
        moves_sampler = not (its_pass.workers or its_pass.is_stream or known.is_stateful)
        return not moves_sampler or bool(dataloader.skip_indices(inner, 1))

    def _stop_of(self, its_pass: Pass) -> Stop | None:
        """If this is the pass that the waypoint lies in, and that is still ahead."""
        waypoint = self._waypoint
        stop = waypoint.stops.get(its_pass.site) if waypoint and self._item < waypoint.item else None
        if stop is None or self._item <= stop.begun_in:
            return None
        return stop if stop.position is None or stop.position.workers == its_pass.workers else None

    def _repeat_until(self, inner: Any, its_pass: Pass, length: int) -> bool:
        repeats = self._repeats.get(its_pass, 0)
        if dataloader.batches_yielded(inner) + repeats >= length:
            raise StopIteration
        self._repeats[its_pass] = repeats + 1
        return True


@contextmanager
def passing_over(target: int, may_skip: bool, superseded: Superseded, waypoint: Waypoint | None) -> Iterator[Skipper]:
    """For an iterator that may have loaders inside it. The caller draws the items up to `target`, and counts them."""
    skipper = Skipper(target, may_skip, superseded, waypoint)
    with dataloader.intercepting(skipper.begin_pass, skipper.next_batch):
        yield skipper
