"""Finds every DataLoader as it is made, since scripts don't attach theirs, and carries their hidden state."""

import functools
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from samestep._compat import dataloader
from samestep._import_hooks import after_import
from samestep._worker.state import data_objects, jumps, loader_workers
from samestep._worker.state.contents import Iteration
from samestep._worker.state.known_loader import KnownLoader
from samestep._worker.state.loader_sites import Identity, keys_of, match, name_in
from samestep._worker.state.loader_workers import WorkerBatch
from samestep._worker.state.passes import Pass, pass_of
from samestep._worker.state.replays import Replays
from samestep._worker.state.script_data import ScriptData, Shared

_SCRIPT_DATA = "variables"  # the key of their state, beside those of the loaders


@dataclass
class LoaderActivity:
    """What the loaders did. They are named by their sites."""

    batches: int = 0
    used: set[str] = field(default_factory=set)
    passes: dict[Pass, KnownLoader] = field(default_factory=dict)  # that began, or gave a batch
    begun: list[str] = field(default_factory=list)
    ended: list[tuple[str, int]] = field(default_factory=list)  # with the length of the pass
    thread: int = field(default_factory=threading.get_ident)


_known: dict[int, KnownLoader] = {}  # by the loader's id, oldest first
_shared = Shared()
_script_data: list[ScriptData] = []  # one, after the set-up
_activities: list[LoaderActivity] = []


def track(on_inexact: Callable[[str], None], on_uncarried: Callable[[str], None]) -> None:
    _shared.on_inexact = on_inexact
    _shared.on_uncarried = on_uncarried
    dataloader.link_iterators_to_loaders()
    dataloader.around_each_batch(_next_batch)
    dataloader.around_each_fetch(_fetch)
    dataloader.in_each_worker(loader_workers.shield_from_sigterm)
    _track_class(DataLoader)
    after_import(
        "torchdata.stateful_dataloader.stateful_dataloader", lambda module: _track_class(module.StatefulDataLoader)
    )


def _track_class(loader_class: type) -> None:
    dataloader.after_creation(loader_class, _remember)
    dataloader.around_each_pass(loader_class, _begin_pass)
    dataloader.around_each_new_iterator(loader_class, _make_iterator)


def _remember(loader: Any, caller: FrameType) -> None:
    if get_worker_info() is None:
        key = id(loader)
        forget = _known.pop  # the module's names may be gone when the last loader is freed
        forget(key, None)
        _known[key] = KnownLoader(loader, Identity.of(loader, caller), _shared, lambda _: forget(key, None))


def _watching() -> list[LoaderActivity]:
    thread = threading.get_ident()
    return [activity for activity in _activities if activity.thread == thread]


def _begin_pass(loader: Any, begin: Callable[[], Any]) -> Any:
    known = _known.get(id(loader))
    if known is None:
        return begin()
    iterator = known.begin_pass(loader, begin)
    for activity in _watching():
        activity.begun.append(known.name)
        activity.passes[iterator._samestep_pass] = known
    return iterator


def _make_iterator(loader: Any, make: Callable[[], Any]) -> Any:
    known = _known.get(id(loader))
    return known.make_iterator(loader, make) if known else make()


def _next_batch(iterator: Any, load: Callable[[], Any]) -> Any:
    successor = vars(iterator).get("_samestep_successor")
    if successor is not None:
        return next(successor)
    known = _known.get(id(dataloader.loader_of(iterator)))
    if known is None:
        loaded = load()
        return loaded.batch if type(loaded) is WorkerBatch else loaded
    its_pass = pass_of(iterator) or known.pass_under_way()
    if its_pass.pending:
        return jumps.take_pending(known, iterator, its_pass)
    watching = _watching()
    try:
        batch = known.next_batch(iterator, its_pass, load, is_repeated=bool(watching))
    except StopIteration:
        for activity in watching:
            activity.ended.append((known.name, dataloader.batches_yielded(iterator)))
        raise
    _shared.replays.on_any_batch()
    for activity in watching:
        activity.batches += 1
        activity.used.add(known.name)
        activity.passes[its_pass] = known
    return batch


def _fetch(fetcher: Any, fetch: Callable[[], Any]) -> Any:
    known = vars(fetcher).get("_samestep_known")
    return known.fetch(fetch) if known else fetch()


class watched:  # a generator would cost more, for each batch
    """Goes around a fetch that a replacement repeats, with whatever it changes in the loaders."""

    def __enter__(self) -> LoaderActivity:
        self._iteration = _shared.iteration
        _activities.append(LoaderActivity())
        _shared.iteration = None
        return _activities[-1]

    def __exit__(self, *_: object) -> None:
        _activities.pop()
        _shared.iteration = self._iteration


def replays() -> Replays:
    return _shared.replays


def current_iteration() -> Iteration | None:
    return _shared.iteration


def enter_iteration(iteration: Iteration | None) -> None:
    _shared.iteration = iteration


def leave_to_owners(attached: Iterable[object]) -> None:
    """An attached data set or sampler is carried through its own `state_dict()`."""
    _shared.attached.update(map(id, attached))
    for known in list(_known.values()):
        known.contents.search()


def carry_script_data(by_path: dict[str, Any]) -> None:
    """Takes the data sets and samplers that the script's variables lead to."""
    _script_data[:] = [ScriptData(by_path, _shared)] if by_path else []


def _carried_script_data() -> ScriptData | None:
    return _script_data[0] if _script_data and not any(known.is_busy() for known in _live()) else None


def name_uncarried(text: str) -> None:
    _shared.name_uncarried(text)


def find_passes_under_way(iterable: object) -> list[tuple[Any, int]]:
    """The iterators of loaders that an object holds, and how far each one is."""
    held = (value for value in data_objects.attributes_of(iterable).values() if dataloader.is_linked(value))
    return [(iterator, dataloader.batches_yielded(iterator)) for iterator in held]


def known_of(loader: Any) -> KnownLoader | None:
    return _known.get(id(loader))


def latest_pass_of(site: str) -> tuple[Pass, KnownLoader] | None:
    return next(((each.latest_pass, each) for each in _live() if each.name == site and each.latest_pass), None)


def site_of(loader: Any) -> str:
    known = _known.get(id(loader))
    return known.name if known else ""


def is_pure(loader: Any) -> bool:
    """Whether each sample that the rank has loaded so far depended on its index alone."""
    known = _known.get(id(loader))
    return known is not None and known.is_pure


def _live() -> list[KnownLoader]:
    """Newest first, since a script that makes a loader every epoch uses the last."""
    return [known for known in reversed(list(_known.values())) if known.loader() is not None]


def _by_key() -> dict[str, KnownLoader]:
    live = _live()
    return dict(zip(_keys_of(*[known.long_name for known in live]), live, strict=True))


@functools.lru_cache(maxsize=8)
def _keys_of(*long_names: str) -> list[str]:
    return keys_of(long_names)


def capture() -> dict[str, Any]:
    states: dict[str, Any] = {key: known.capture() for key, known in _by_key().items()} if _known else {}
    if data := _carried_script_data():
        states[_SCRIPT_DATA] = data.capture()
    return states


def restore(states: dict[str, Any]) -> None:
    if _SCRIPT_DATA in states:
        states = dict(states)
        saved = states.pop(_SCRIPT_DATA)
        if data := _carried_script_data():
            data.contents.restore(saved)
    # A loader may be made only later, at the head of a loop.
    _shared.random_sites.update(name_in(key) for key, state in states.items() if state[2] is True)
    live = _live()
    keys = match(list(states), [known.identity for known in live], _shared.on_inexact)
    for key, known in reversed(list(zip(keys, live, strict=True))):
        if key is not None and isinstance(states[key][0], list):
            known.restore_released_format(*states[key])
        elif key is not None:
            known.restore(states[key])


def origin_of(iterator: object) -> bytes | None:
    """What `reopen` needs, for the iterator of a loader or of a wrapper around one."""
    if isinstance(iterator, GeneratorType):
        return _origin_of_wrapper(iterator)
    loader = dataloader.loader_of(iterator)
    for key, known in _by_key().items():
        if loader is not None and known.loader() is loader:
            return _describe_pass(key, known, "", iterator)
    return None


def _origin_of_wrapper(generator: "GeneratorType[Any, Any, Any]") -> bytes | None:
    frame = generator.gi_frame
    if frame is None or generator.__name__ != "__iter__":
        return None
    owner = frame.f_locals.get("self")
    for key, known in _by_key().items():
        for name, wrapper in known.wrappers.by_name().items():
            if wrapper is owner is not None:
                latest = known.latest_pass if generator.gi_suspended else None
                return _describe_pass(key, known, name, latest.iterator if latest else None)
    return None


def _describe_pass(key: str, known: KnownLoader, wrapper: str, inner: Any) -> bytes | None:
    if inner is None:  # the wrapper begins the pass at its first fetch
        return pickle.dumps((key, wrapper, None, None, None, 0), 5)
    if "_samestep_start" not in vars(inner):
        return None
    start, before = inner._samestep_start
    return pickle.dumps(
        (key, wrapper, start, before, inner._samestep_first_fetch, dataloader.batches_yielded(inner)), 5
    )


def reopen(origin: bytes) -> Iterator[Any] | None:
    """Begins the same pass again, and goes as far as it had. This changes the random states, and the loader's."""
    key, wrapper, start, before, first_fetch, count = pickle.loads(origin)
    live = _live()
    matched = match([key], [known.identity for known in live], _shared.on_inexact)
    known = live[matched.index(key)] if key in matched else None
    iterable = known.wrappers.by_name().get(wrapper) if known else None
    if known is None or iterable is None:
        return None
    if start:
        known.go_back_to(start, before)
    iterator: Iterator[Any] = iter(iterable)
    if first_fetch and dataloader.loader_of(iterator):
        known.set_pass_start(first_fetch)
    with watched() as activity, _shared.replays.of(count) as replay, suppress(StopIteration):
        while activity.batches < count:
            replay.on_done(activity.batches)
            next(iterator)
    return iterator
