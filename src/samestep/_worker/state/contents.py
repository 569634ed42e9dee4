"""The state inside data sets, samplers, transforms and collators: their generators, and small data that changes."""

import io
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, Sampler

from samestep._compat import internals
from samestep._worker.state import data_objects, rng, small_data
from samestep._worker.state.small_data import encode, is_generator, is_scalar

State = dict[str, bytes]  # by path

LOADING_ROOTS = ("dataset", "collate_fn")  # what a fetch runs, and what worker processes have a copy of

_ALWAYS_REFRESHED = 64  # beyond these nearest objects, only those that have changed or draw are read every time
_MOST_ENCODED = 256  # a state with more values is taken anew only when the loader has been used
_SAMPLED_ITEMS = 256
_WHOLLY_HASHED_BYTES = 16 << 20
_FREE_LOOKS = 64
_SHARE_OF_TIME = 0.001
_IN_PLACE = b"i"
_REBOUND = b"r"
_ABSENT = object()
_SELF_CONTAINED = (io.IOBase, Dataset, Sampler)


@dataclass
class Iteration:
    """Of a loop. A replacement runs the code of an iteration again only until it is over."""

    is_over: bool = False


def _signature(value: Any) -> object:
    """Changes when a value is changed in place, or at least most of it is."""
    if issubclass(type(value), torch.Tensor):
        return internals.version(value)
    if type(value) is np.ndarray and not value.dtype.hasobject:
        is_whole = value.nbytes <= _WHOLLY_HASHED_BYTES and value.flags.c_contiguous
        elements = value.reshape(-1) if is_whole else value.flat[:: max(1, value.size // _SAMPLED_ITEMS)]
        return xxhash.xxh3_64_intdigest(elements.view(np.uint8).data)
    if type(value) is list:
        sample = value[:: max(1, len(value) // _SAMPLED_ITEMS)]
    elif type(value) is deque:
        sample = list(islice(value, _SAMPLED_ITEMS))
    elif issubclass(type(value), dict):
        sample = list(islice(dict.values(value), _SAMPLED_ITEMS))
    else:
        return None
    return len(value), [item if type(item) in (int, str) else id(item) for item in sample]


class _Holder:
    """One object. An attribute is carried from its first change on, so a process keeps what it was set up with."""

    def __init__(self, obj: Any, is_owned: bool) -> None:
        self.obj = obj
        self._kind: Any = type(obj)
        self.has_served = False  # in a loader's pass
        self.is_owned = is_owned
        self.has_fetched = False  # since the last look
        self._attributes = data_objects.attributes_of(obj)
        self._seen = dict(self._attributes)
        self._first = {name: encode(value) for name, value in self._seen.items() if not is_owned}
        self._signatures = {name: _signature(self._seen[name]) for name, blob in self._first.items() if blob is None}
        self._carried = {name for name, value in self._seen.items() if is_generator(value)}
        self._rebound: set[str] = set()
        self._blobs: dict[str, tuple[object, bytes | None]] = {}  # of the numbers and strings that were captured last
        self._changed_by_fetch: set[str] = set()
        self.has_cache = False  # a fetch changed something that can't be carried, and its counters describe that
        self.counted = False  # a fetch changed something that is carried
        self.lost: dict[str, Iteration | None] = {}  # changes that can't be carried, and the code that repeats them

    @property
    def values(self) -> Iterable[Any]:
        """A live view of its attributes."""
        return self._attributes.values()

    def leave_to_owner(self) -> None:
        self.is_owned = True
        self._first = {}
        self._carried = set(filter(self._is_generator, self._carried))
        self.lost = {}

    def refresh(self, in_fetch: bool, iteration: Iteration | None) -> bool:
        """Notes the attributes that have been rebound. Returns whether one of them may have objects in it."""
        now = self._attributes
        if len(now) == len(self._seen) and all(map(operator.is_, now.values(), self._seen.values())):
            return False
        before = self._seen
        self._seen = dict(now)
        has_new_parts = False
        for name, value in self._seen.items():
            old = before.get(name, _ABSENT)
            if value is old or (is_scalar(value) and type(old) is type(value) and old == value):
                continue
            self._rebound.add(name)
            if is_generator(value):
                self._carried.add(name)
            elif not self.is_owned:
                has_new_parts |= not self._note_change(name, in_fetch, iteration)
                self.counted |= in_fetch and is_scalar(value)
        return has_new_parts

    def look(self, iteration: Iteration | None) -> None:
        """Notes the attributes that have been changed in place."""
        in_fetch = self.has_fetched
        self.has_fetched = False
        for name, value in self._seen.items():
            if self.is_owned or name in self._carried or is_scalar(value):
                continue
            if name in self._signatures:
                if _signature(value) != self._signatures[name]:
                    self._note_change(name, in_fetch, Iteration(is_over=True))
            elif encode(value) != self._first.get(name):
                self.counted |= self._note_change(name, in_fetch, iteration) and in_fetch

    def _note_change(self, name: str, in_fetch: bool, iteration: Iteration | None) -> bool:
        """Returns whether the new value can be carried."""
        value = self._attributes[name]
        if in_fetch:
            self._changed_by_fetch.add(name)
        if encode(value) is not None:
            self._carried.add(name)
            self._signatures.pop(name, None)
            self.lost.pop(name, None)
            return True
        self._carried.discard(name)
        self._signatures[name] = _signature(value)
        assigned = data_objects.set_by_loading(self._kind).assigned
        if in_fetch or name in assigned:  # the script may also index its data set directly
            self.has_cache = True
            self._changed_by_fetch |= assigned
        else:
            self.lost[name] = iteration
        return False

    @property
    def is_active(self) -> bool:
        return bool(self._carried or self.lost)

    def _names(self) -> list[str]:
        if not self.has_cache:
            return sorted(self._carried)
        of_cache = self._changed_by_fetch - data_objects.set_by_loading(self._kind).counted
        return [name for name in sorted(self._carried) if name not in of_cache or self._is_generator(name)]

    def _is_generator(self, name: str) -> bool:
        return is_generator(self._attributes.get(name))

    @property
    def holds_position(self) -> bool:
        """Whether fetches have left something here that later ones go on from, and that can't be carried."""
        values = [self._attributes.get(name) for name in self._changed_by_fetch - set(self._names())]
        counts = isinstance(self.obj, IterableDataset) or any(type(value) is int for value in values)
        return bool(self.iterators()) or (self.has_cache and counts)

    @property
    def counts_through_cache(self) -> bool:
        """As `holds_position`, for a map-style data set. The number of a cached shard follows from the index."""
        if self.is_owned or not self._changed_by_fetch:
            return not self.is_owned and bool(self.iterators())
        left_out = self._carried - set(self._names())
        has_cursor = self.has_cache and any(data_objects.set_by_loading(self._kind)[1:])
        has_history = any(type(self._attributes.get(name)) in (list, deque) for name in left_out - self._rebound)
        return has_cursor or has_history or bool(self.iterators())

    def iterators(self) -> dict[str, Any]:
        found = {name: value for name, value in self._seen.items() if issubclass(type(value), Iterator)}
        return {name: value for name, value in found.items() if not issubclass(type(value), _SELF_CONTAINED)}

    def changeable(self) -> list[Any]:
        """What is carried, and can change in place."""
        values = [self._attributes.get(name) for name in self._names()] if self._carried else []
        return [value for value in values if not is_scalar(value)]

    def capture(self, path: str, state: State) -> None:
        for name in self._names() if self._carried else ():
            blob = self._encode(name)
            if blob is not None:
                state[f"{path}/{name}"] = (_REBOUND if name in self._rebound else _IN_PLACE) + blob
            elif name in self._attributes:  # it has grown
                self._note_change(name, name in self._changed_by_fetch, Iteration(is_over=True))

    def _encode(self, name: str) -> bytes | None:
        value = self._attributes.get(name)
        if type(value) not in (int, float, str):
            return encode(value)
        known = self._blobs.get(name)
        if known is None or known[0] is not value:
            known = self._blobs[name] = value, encode(value)
        return known[1]

    def restore(self, saved: State) -> None:
        for name in {*saved, *self._names()}:
            value = self._attributes.get(name)
            is_rebound = name in self._rebound or saved.get(name, b"").startswith(_REBOUND)
            blob = saved[name][1:] if name in saved else self._first.get(name)
            if blob is not None and (name not in self._attributes or encode(value) != blob):
                # An attribute that gets new values may share its old one with another.
                into = value if is_generator(value) or not is_rebound else None
                self._attributes[name] = self._seen[name] = small_data.decode(blob, into)
            elif name not in saved and name not in self._first and not self.is_owned:
                self._attributes.pop(name, None)
                self._seen.pop(name, None)
                self._carried.discard(name)
                continue
            self._carried.add(name)
            self._signatures.pop(name, None)
            if is_rebound:
                self._rebound.add(name)


# Loaders that share an object share what is known of it.
_holders: "weakref.WeakValueDictionary[int, _Holder]" = weakref.WeakValueDictionary()


def _holder_of(obj: Any, is_owned: bool) -> _Holder:
    holder = _holders.get(id(obj))
    if holder is None:
        holder = _holders[id(obj)] = _Holder(obj, is_owned)
    elif is_owned and not holder.is_owned:
        holder.leave_to_owner()
    return holder


def forget_holders() -> None:
    """In a loader's worker, whose copies of the objects begin a life of their own."""
    _holders.clear()


class Contents:
    """`refresh` is quick, and sees attributes that were rebound. `look` is slower, and also sees changes in place."""

    def __init__(self, roots: Mapping[str, Any], owns_state: Callable[[Any], bool] = lambda _: False) -> None:
        self._roots = roots
        self._owns_state = owns_state
        self._holders: dict[str, _Holder] = {}
        self._watched: dict[str, _Holder] = {}
        self._generators: dict[str, Any] = {}
        self._state: State | None = None
        self._iterators: dict[str, Any] = {}
        self._has_new_parts = False
        self._has_fetched = False
        self._fetches = 0
        self._looks = 0
        self._next_look = 0.0
        self._cache_verdict = (-1, False)
        self._hidden: dict[str, tuple[bytes | None, bytes]] = {}  # by path: before a hidden change, and after it
        self.is_random = False  # a fetch has depended on more than its indices
        self.search()

    def search(self, roots: Mapping[str, Any] | None = None) -> None:
        self._roots = roots or self._roots
        found = data_objects.find(self._roots, self._owns_state)
        self._holders = {path: _holder_of(obj, path in found.owning) for path, obj in found.objects.items()}
        self._generators = found.generators
        self._functions = {path: each for path, each in found.with_variables.items() if path.startswith(LOADING_ROOTS)}
        self._loading_holders = [holder for path, holder in self._holders.items() if path.startswith(LOADING_ROOTS)]
        self._choose_watched()
        self._has_new_parts = False
        self._state = None

    def _choose_watched(self) -> None:
        nearest = set(sorted(self._holders, key=lambda path: path.count("."))[:_ALWAYS_REFRESHED])
        self._watched = {path: holder for path, holder in self._holders.items() if path in nearest or holder.is_active}
        self._watched_loading = [holder for path, holder in self._watched.items() if path.startswith(LOADING_ROOTS)]
        self._views = [holder.values for holder in self._watched.values()]
        self._seen: list[Any] | None = None

    def _has_rebound(self) -> bool:
        """Whether any attribute of the watched objects has. It seldom has, so they are all compared at once."""
        seen = self._seen
        self._seen = now = list(chain.from_iterable(self._views))
        return seen is None or len(now) != len(seen) or not all(map(operator.is_, now, seen))

    def _refresh_the_rest(self, iteration: Iteration | None) -> None:
        if len(self._watched) < len(self._holders):
            for path, holder in self._holders.items():
                if path not in self._watched:
                    holder.has_fetched |= self._has_fetched and path.startswith(LOADING_ROOTS)
                    self._has_new_parts |= holder.refresh(holder.has_fetched, iteration)
        self._has_fetched = False

    def refresh(self, iteration: Iteration | None, in_fetch: bool = False) -> None:
        self._state = None
        if in_fetch:
            self._has_fetched = True
            for holder in self._watched_loading:
                holder.has_fetched = True
        if self._has_rebound():
            for path, holder in self._watched.items():
                self._has_new_parts |= holder.refresh(in_fetch and path.startswith(LOADING_ROOTS), iteration)

    def look(self, iteration: Iteration | None, roots: Mapping[str, Any] | None = None) -> None:
        """Does nothing if it is asked so often that it would slow the job."""
        self.refresh(iteration)
        began = time.monotonic()
        self._looks += 1
        if self._looks > _FREE_LOOKS and began < self._next_look:
            return
        self._refresh_the_rest(iteration)
        for holder in self._holders.values():
            holder.look(iteration)
        self._choose_watched()
        if roots or self._has_new_parts:
            self.search(roots)
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME if self._looks > _FREE_LOOKS else 0

    def watch_fetch(self, fetch: Callable[[], Any], iteration: Iteration | None = None) -> Any:
        self.refresh(iteration)
        before = None if self.is_random else self._random_states()
        try:
            return fetch()
        finally:
            self.refresh(None, in_fetch=True)
            self._fetches += 1
            has_moved = before is not None and self._random_states() != before
            if not self._fetches & (self._fetches - 1):
                self.look(None)
            if before is not None:
                self.is_random = has_moved or self._has_counted() or bool(self._functions)

    def assume_random(self) -> None:
        """For contents that have taken over the state of others."""
        self.is_random = True

    def _random_states(self) -> list[Any]:
        own = list(self._generators.values())
        for holder in self._watched.values():
            if holder.is_active:
                own += holder.changeable()
        return [rng.capture(with_cuda=False), *map(encode, own)]

    def _has_counted(self) -> bool:
        """The first fetch may set things up."""
        has_counted = False
        for holder in self._watched_loading:
            if holder.counted:
                has_counted |= not holder.has_cache
                holder.counted = False
        return has_counted and self._fetches > 1

    @property
    def holds_position(self) -> bool:
        return bool(self._functions) or any(holder.holds_position for holder in self._holders.values())

    @property
    def counts_through_cache(self) -> bool:
        """It is asked for each batch, so it reads all objects only when a look has."""
        if self._cache_verdict[0] != self._looks:
            self._cache_verdict = (self._looks, any(holder.counts_through_cache for holder in self._loading_holders))
        return self._cache_verdict[1] or any(
            holder.counts_through_cache for holder in self._watched.values() if holder.has_cache
        )

    def capture_variables(self) -> dict[tuple[str, str], bytes] | None:
        """Those that the loading code assigns. None if they can't be carried."""
        blobs = {}
        for path, function in self._functions.items():
            values = data_objects.assigned_variables(function)
            if values is None:
                return None
            blobs.update({(path, name): encode(value) for name, value in values.items()})
        small = {key: blob for key, blob in blobs.items() if blob is not None}
        # Large ones alone are a cache or an open file. Small ones beside them may be true only together with them.
        return small if len(small) in (0, len(blobs)) else None

    def restore_variables(self, blobs: dict[tuple[str, str], bytes]) -> None:
        for (path, name), blob in blobs.items():
            if path in self._functions:
                data_objects.assign_variable(self._functions[path], name, small_data.decode(blob))

    def find_lasting_iterators(self, is_loading_here: bool) -> list[str]:
        """Is asked once in each pass, and gives the iterators that the previous pass had too."""
        before = self._iterators
        self._iterators = {
            f"{type(holder.obj).__name__}.{name}": iterator
            for path, holder in self._holders.items()
            if not holder.is_owned and (is_loading_here or not path.startswith(LOADING_ROOTS))
            for name, iterator in holder.iterators().items()
        }
        return [name for name, iterator in self._iterators.items() if before.get(name) is iterator]

    def begin_serving(self) -> None:
        """A replacement runs the set-up too, so what that did to an object is not lost."""
        for holder in self._holders.values():
            if not holder.has_served:
                holder.has_served = True
                holder.lost = {}

    def find_lost(self, without_loader: bool = False) -> dict[str, Iteration]:
        """The attributes whose changes a replacement would neither get nor make again."""
        return {
            f"{type(holder.obj).__name__}.{name}": iteration
            for holder in self._watched.values()
            if holder.lost and holder.has_served != without_loader
            for name, iteration in list(holder.lost.items())
            if iteration and iteration.is_over
        }

    def capture(self, iteration: Iteration | None = None) -> State:
        if self._state is not None and len(self._state) > _MOST_ENCODED:
            return self._state
        self.refresh(iteration)
        state = {path: _IN_PLACE + (encode(generator) or b"") for path, generator in self._generators.items()}
        for path, holder in self._watched.items():
            if holder.is_active:
                holder.capture(path, state)
        for key, (before, after) in self._hidden.items():
            if state.get(key) == after:
                del state[key]
                state |= {key: before} if before else {}
        self._state = state
        return state

    @contextmanager
    def hiding_changes(self) -> Iterator[None]:
        """Captures give the earlier value of what changes in here, for as long as it does not change again."""
        before = self.capture()
        yield
        self._state = None
        self._hidden |= {
            key: (before.get(key), blob) for key, blob in self.capture().items() if before.get(key) != blob
        }
        self._state = None

    def undo_hidden_changes(self) -> None:
        if self._hidden:
            self._state = None
            state = self.capture()
            self._hidden = {}
            self.restore(state)

    def lacks_parts_of(self, state: State) -> bool:
        return any(key not in self._generators and key.rpartition("/")[0] not in self._holders for key in state)

    def restore(self, state: State) -> None:
        self.refresh(None)
        if self.lacks_parts_of(state):
            self.search()
        by_holder: dict[str, State] = {}
        for key, blob in state.items():
            if key in self._generators:
                small_data.decode(blob[1:], self._generators[key])
            else:
                path, _, name = key.rpartition("/")
                by_holder.setdefault(path, {})[name] = blob
        for path, holder in self._holders.items():
            if path in by_holder or holder.is_active:
                holder.restore(by_holder.get(path, {}))
        if not by_holder.keys() <= self._watched.keys():
            self._choose_watched()
        self._seen = None
        self._state = None
