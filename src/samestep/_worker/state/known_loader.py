"""One DataLoader's state: what it is made of, the counters of its wrappers, and its persistent workers."""

import pickle
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from samestep._compat import dataloader
from samestep._worker.state import contents, data_objects, loader_workers, rng
from samestep._worker.state.contents import Contents, Iteration
from samestep._worker.state.loader_sites import Identity
from samestep._worker.state.loader_workers import SharedStates, Watcher

MOST_PASSES_KEPT = 32

_WHOLE_PASS = -1
_ROOTS = ("dataset", "collate_fn", "generator", "sampler", "batch_sampler")
_Counters = dict[str, dict[str, int | float]]  # by wrapper and name
State = tuple[contents.State | None, _Counters, bool, tuple[Any, ...]]  # the third says whether fetches were random


@dataclass
class Shared:
    """What all the loaders of a process have in common."""

    on_inexact: Callable[[str], None] = print
    on_uncarried: Callable[[str], None] = print
    on_progress: Callable[[], None] = lambda: None
    iteration: Iteration | None = None  # of the innermost loop; None where a replacement repeats all code
    attached: set[int] = field(default_factory=set)
    random_sites: set[str] = field(default_factory=set)  # never forgets, so that an earlier state can't hide a draw
    unwrapped_sites: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)

    def name_uncarried(self, text: str) -> None:
        if text not in self.named:
            self.named.add(text)
            self.on_uncarried(text)

    def name_lost(self, names: Iterable[str]) -> None:
        for name in names:
            self.name_uncarried(
                f"`{name}` changes during training, and is too large or too complex to be carried with its data "
                "set; set it afresh at the start of each epoch, or give its object state_dict() and "
                "load_state_dict() and attach that"
            )


class ScriptData:
    """The data sets and samplers in the script's variables. They may outlive their loaders, or have none."""

    def __init__(self, roots: dict[str, Any], shared: Shared) -> None:
        self._shared = shared
        self.contents = Contents(roots, lambda obj: _owns_state(obj, False, shared.attached))
        self._captures = 0
        self._lost: dict[str, Iteration] = {}

    def capture(self) -> contents.State:
        self._captures += 1
        if _is_power_of_two(self._captures):
            self.contents.look(self._shared.iteration)
            before = self._lost
            self._lost = self.contents.find_lost(without_loader=True)
            # A single look may fall between the end of an epoch and the code that sets the attribute afresh.
            self._shared.name_lost(name for name, iteration in self._lost.items() if before.get(name) is iteration)
        return self.contents.capture(self._shared.iteration)


@dataclass(frozen=True)
class _Workers:
    """How to bring new persistent workers to where the old ones are."""

    passes: int = 0
    taken: int = 0  # batches of the latest pass
    first: bytes = b""  # the start of the first pass, which gave them their seed and their copy of the data set
    states: list[bytes] | None = None  # as they were before the passes in `since`
    since: tuple[tuple[bytes, int], ...] = ()  # each one's start, and the batches taken of the one before
    is_whole: bool = True  # False if there were too many passes to keep


class KnownLoader:
    """A loader that the script has made."""

    def __init__(self, loader: Any, identity: Identity, shared: Shared, on_freed: Callable[[Any], object]) -> None:
        self.loader = weakref.ref(loader, on_freed)
        self.identity = identity
        self.name = identity.name
        self._shared = shared
        self._is_stateful = is_stateful = hasattr(loader, "load_state_dict")
        self.contents = Contents(self._roots(loader), lambda obj: _owns_state(obj, is_stateful, shared.attached))
        self._wrappers: dict[str, weakref.ref[Any]] | None = None
        self._first_counters: _Counters = {}
        self.counters_at_rest: _Counters = {}  # as of the last capture, before a wrapper began its next pass
        self._workers = _Workers()
        self._workers_here = (0, 0)  # the passes and batches that this process's workers have had
        self._states_to_give: list[bytes] | None = None
        self._shared_passes = 0
        self._awaits_states = False
        self._loading_thread: int | None = None

    @staticmethod
    def _roots(loader: Any) -> dict[str, Any]:
        return {name: getattr(loader, name, None) for name in _ROOTS}

    @property
    def is_pure(self) -> bool:
        """Whether every sample so far has depended on its index alone."""
        dataset = getattr(self.loader(), "dataset", None)
        has_position = isinstance(dataset, IterableDataset) or hasattr(dataset, "state_dict")
        return not has_position and self.name not in self._shared.random_sites

    # Its state.

    def wrappers(self) -> dict[str, Any]:
        """A subclass may count passes too, so the loader is among them."""
        if self._wrappers is None:
            is_unwrapped = self.name in self._shared.unwrapped_sites
            found = {} if is_unwrapped else data_objects.find_wrappers(self.loader())
            if not found:
                self._shared.unwrapped_sites.add(self.name)
            self._wrappers = {name: weakref.ref(wrapper) for name, wrapper in found.items()} | {"": self.loader}
            self._first_counters = {name: _numbers_in(wrapper()) for name, wrapper in self._wrappers.items()}
        return {name: wrapper() for name, wrapper in self._wrappers.items()}

    def _changed_counters(self) -> _Counters:
        changed = {
            name: dict(sorted(_numbers_in(wrapper).items() - self._first_counters[name].items()))
            for name, wrapper in self.wrappers().items()
        }
        return {name: counters for name, counters in changed.items() if counters}

    def set_counters(self, counters: _Counters) -> None:
        changed = self._changed_counters()
        for name, wrapper in self.wrappers().items():
            first = {key: value for key, value in self._first_counters[name].items() if key in changed.get(name, ())}
            data_objects.attributes_of(wrapper).update(first | counters.get(name, {}))
        self.counters_at_rest = counters

    def capture(self) -> State:
        self.counters_at_rest = self._changed_counters()
        is_random = self.name in self._shared.random_sites
        state = None if self.is_busy() else self.contents.capture(self._shared.iteration)
        return state, self.counters_at_rest, is_random, tuple(vars(self._workers).values())

    def is_busy(self) -> bool:
        """Another thread loads ahead of the script, and must not be disturbed."""
        thread = self._loading_thread
        return thread not in (None, threading.get_ident()) and any(t.ident == thread for t in threading.enumerate())

    def restore(self, state: State) -> None:
        saved, counters, is_random, workers = state
        if is_random:
            self._shared.random_sites.add(self.name)
        if saved is None or self.is_busy():
            return
        self.contents.restore(saved)
        self.set_counters(counters)
        self._workers = _Workers(*workers)

    def restore_released_format(self, generators: list[Any], passes: int, history: list[Any]) -> None:
        """As checkpoints of formats 1 and 2 hold it. They don't say whether the data set is random."""
        loader: Any = self.loader()
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        samplers = [loader.sampler, loader.batch_sampler, getattr(batches, "sampler", None)]
        found = (getattr(owner, "generator", None) for owner in [loader, *samplers])
        own = list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

        def set_generators(states: list[Any]) -> None:
            for generator, state in zip(own, states, strict=False):
                generator.set_state(state)

        here = self.pass_start()
        since = []
        for (random_state, states, epochs), taken in history:
            torch.set_rng_state(random_state)
            set_generators(states)
            for sampler, epoch in zip(samplers, epochs, strict=True):
                if sampler is not None and epoch is not None:
                    sampler.epoch = epoch
            since.append((self.pass_start(), taken))
        self.set_pass_start(here)
        set_generators(generators)
        self._shared.random_sites.add(self.name)
        if since:
            self._workers = _Workers(passes, _WHOLE_PASS, since[0][0], None, tuple(since), passes == len(since))

    def pass_start(self) -> bytes:
        return pickle.dumps((rng.capture(with_cuda=False), self.contents.capture(self._shared.iteration)), 5)

    def set_pass_start(self, start: bytes) -> None:
        random_states, state = pickle.loads(start)
        self.contents.restore(state)
        rng.restore(random_states)

    def go_back_to(self, start: bytes, before: tuple[_Counters, tuple[Any, ...]]) -> None:
        """To the moment before a pass began."""
        self.set_pass_start(start)
        self.set_counters(before[0])
        self._workers = _Workers(*before[1])

    # What it does.

    def begin_pass(self, loader: Any, begin: Callable[[], Any]) -> Any:
        self._loading_thread = threading.get_ident()
        self.contents.look(self._shared.iteration, self._roots(loader))
        self.contents.begin_serving()
        self._name_lost()
        start = self.pass_start()
        is_persistent = dataloader.has_persistent_workers(loader)
        if (
            is_persistent
            and not self._is_stateful
            and self._workers_here != (self._workers.passes, self._workers.taken)
        ):
            self._restart_workers(loader, begin)
            self.set_pass_start(start)
        before = self.counters_at_rest, tuple(vars(self._workers).values())
        iterator = self._begin(begin)
        self.contents.look(None)
        if is_persistent:
            self._note_persistent_pass(start)
        iterator._samestep_start = (start, before)
        iterator._samestep_first_fetch = None
        return iterator

    def _begin(self, begin: Callable[[], Any]) -> Any:
        iterator = begin()
        self._shared_passes += 1
        self._read_shared(iterator)
        return iterator

    def make_iterator(self, loader: Any, make: Callable[[], Any]) -> Any:
        self._shared_passes = 0
        shared = None
        init = loader.worker_init_fn
        if loader.num_workers and (self.is_pure or loader.persistent_workers):
            shared = SharedStates(loader.num_workers, loader.persistent_workers and not self._is_stateful)
            loader.worker_init_fn = Watcher(init, shared, self._states_to_give)
        try:
            iterator = make()
        finally:
            loader.worker_init_fn = init
        iterator._samestep_shared = shared
        if fetcher := dataloader.fetcher_of(iterator):
            fetcher._samestep_known = self
        return iterator

    def next_batch(self, iterator: Any, load: Callable[[], Any]) -> Any:
        count = dataloader.batches_yielded(iterator)
        self._loading_thread = threading.get_ident()
        if not count:
            iterator._samestep_first_fetch = self.pass_start()  # without workers, the shuffle is drawn only now
        if _is_power_of_two(count):
            self.contents.look(self._shared.iteration)
        else:
            self.contents.refresh(self._shared.iteration)
        self._name_lost()
        try:
            batch = load()
        except StopIteration:
            self._end_pass(iterator)
            raise
        finally:
            self._read_shared(iterator)
        if _is_power_of_two(count + 1):
            self.contents.look(None)
        else:
            self.contents.refresh(None)
        if not count:
            self._name_lasting_iterators(iterator)
        return batch

    def _name_lasting_iterators(self, iterator: Any) -> None:
        for name in self.contents.find_lasting_iterators(is_loading_here=dataloader.fetcher_of(iterator) is not None):
            self._shared.name_uncarried(
                f"the iterator `{name}` goes on from one pass of its DataLoader to the next, and can't be carried; "
                "make it in __iter__(), or give its object state_dict() and load_state_dict() and attach that"
            )

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        """In this process."""
        try:
            return self.contents.watch_fetch(fetch)
        finally:
            if self.contents.is_random:
                self._shared.random_sites.add(self.name)

    def _name_lost(self) -> None:
        self._shared.name_lost(self.contents.find_lost())

    def _read_shared(self, iterator: Any) -> None:
        shared: SharedStates | None = vars(iterator).get("_samestep_shared")
        if shared is None:
            return
        if shared.has_drawn:
            self._shared.random_sites.add(self.name)
        if shared.holds_states and dataloader.batches_yielded(iterator):
            self._workers = replace(self._workers, taken=dataloader.batches_yielded(iterator))
            self._workers_here = (self._workers.passes, self._workers.taken)
            if self._awaits_states and shared.have_all_begun(self._shared_passes):
                self._take_states(shared.read(loader_workers.AT_START), self._workers.since[-1:])

    def _end_pass(self, iterator: Any) -> None:
        self._loading_thread = None
        self.contents.look(None)
        self._read_shared(iterator)
        shared: SharedStates | None = vars(iterator).get("_samestep_shared")
        if shared and shared.holds_states and shared.have_all_begun(self._shared_passes):
            self._take_states(shared.read(loader_workers.AT_END), ())

    # Persistent workers. Only their first pass draws a seed, and their state then runs on from pass to pass.

    def _take_states(self, states: list[bytes] | None, since: tuple[tuple[bytes, int], ...]) -> None:
        self._awaits_states = False
        if self.is_pure:
            self._workers = replace(self._workers, states=None, since=since, is_whole=True)
        elif states is not None:
            self._workers = replace(self._workers, states=states, since=since, is_whole=True)
        elif not self._workers.is_whole:
            self._shared.name_uncarried(
                "a loader's persistent workers keep state from pass to pass that can't be carried, and have run "
                f"over {MOST_PASSES_KEPT} passes; set persistent_workers=False"
            )

    def _note_persistent_pass(self, start: bytes) -> None:
        workers = self._workers
        if self._is_stateful:
            if workers.passes and self.name in self._shared.random_sites:
                self._shared.name_uncarried(
                    "the persistent workers of a StatefulDataLoader draw random numbers, whose state its state_dict() "
                    "leaves out; set persistent_workers=False, or use a plain DataLoader"
                )
            self._workers = _Workers(workers.passes + 1)
            return
        since = (*workers.since, (start, workers.taken))
        is_whole = workers.is_whole and len(since) <= MOST_PASSES_KEPT
        since = since if is_whole else since[-1:]
        self._workers = _Workers(workers.passes + 1, 0, workers.first or start, workers.states, since, is_whole)
        self._workers_here = (self._workers.passes, 0)
        self._awaits_states = True

    def _restart_workers(self, loader: Any, begin: Callable[[], Any]) -> None:
        workers = self._workers
        dataloader.drop_persistent_workers(loader)
        if not workers.passes:
            return
        if not workers.is_whole:
            self._shared.on_inexact(
                f"a loader's persistent workers may keep state, and had run over {MOST_PASSES_KEPT} passes"
            )
        since = workers.since if workers.is_whole else ()
        self._awaits_states = False
        self._states_to_give = workers.states
        if workers.states or len(since) < workers.passes:
            self.set_pass_start(workers.first)
            self._begin(begin)
        counts = [*(taken for _, taken in since[1:]), workers.taken]
        for (start, _), count in zip(since, counts, strict=False):
            self.set_pass_start(start)
            iterator = self._begin(begin)
            skipped = dataloader.skip_indices_before(iterator, count) if self.is_pure else 0
            for _ in islice(iterator, count - skipped if count != _WHOLE_PASS else None):
                self._shared.on_progress()
        self._states_to_give = None
        self._workers = workers


def _owns_state(obj: object, is_in_stateful_loader: bool, attached: set[int]) -> bool:
    """Whether the object's own `state_dict()` answers for its attributes."""
    if type(obj).__module__.startswith("datasets."):  # Hugging Face's begin afresh with each pass
        return True
    return id(obj) in attached or (is_in_stateful_loader and hasattr(type(obj), "load_state_dict"))


def _numbers_in(wrapper: object) -> dict[str, int | float]:
    return {name: value for name, value in data_objects.attributes_of(wrapper).items() if type(value) in (int, float)}


def _is_power_of_two(count: int) -> bool:
    return count > 0 and not count & (count - 1)
