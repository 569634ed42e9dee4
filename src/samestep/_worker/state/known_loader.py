"""One DataLoader's state: what it is made of, its position in a pass, and its persistent workers."""

import pickle
import threading
import time
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from samestep._compat import dataloader
from samestep._snapshots.serialization import deserialize
from samestep._worker.state import contents, fetcher_state, loader_workers, replays, rng, streams
from samestep._worker.state.contents import Contents
from samestep._worker.state.loader_sites import Identity
from samestep._worker.state.loader_workers import Inheritance, SharedStates, Watcher, WorkerBatch
from samestep._worker.state.loader_wrappers import Counters, LoaderWrappers
from samestep._worker.state.passes import Pass, PassPosition, find_obstacle
from samestep._worker.state.script_data import Shared, is_power_of_two, owns_state

MOST_PASSES_KEPT = 32

_WHOLE_PASS = -1
_ROOTS = ("dataset", "collate_fn", "generator", "sampler", "batch_sampler")
State = tuple[contents.State | None, Counters, bool, tuple[Any, ...]]  # the third says whether fetches were random


class _Workers(NamedTuple):
    """How to bring new persistent workers to where the old ones are."""

    passes: int = 0
    taken: int = 0  # batches of the latest pass
    first: bytes = b""  # the start of the first pass, which gave them their seed and their copy of the data set
    states: list[bytes] | None = None  # as they were before the passes in `since`
    since: tuple[tuple[bytes, int], ...] = ()  # each one's start, and the batches taken of the one before
    is_whole: bool = True  # False if there were too many passes to keep
    left_at: tuple[Any, ...] | None = None  # the position at which a loop broke out of the latest pass


class KnownLoader:
    """A loader that the script has made."""

    def __init__(self, loader: Any, identity: Identity, shared: Shared, on_freed: Callable[[Any], object]) -> None:
        self.loader = weakref.ref(loader, on_freed)
        self.identity = identity
        self.name = identity.name
        self.long_name = identity.long_name
        self._shared = shared
        self.replays = shared.replays
        self.is_stateful = is_stateful = hasattr(loader, "load_state_dict")
        self._has_position = isinstance(loader.dataset, IterableDataset) or hasattr(loader.dataset, "state_dict")
        self._has_own_sampler = any(_is_own(getattr(loader, name, None)) for name in ("sampler", "batch_sampler"))
        self.contents = Contents(self._roots(loader), lambda obj: owns_state(obj, is_stateful, shared.attached))
        self.wrappers = LoaderWrappers(self.loader, self.name, shared.unwrapped_sites)
        self._workers = _Workers()
        self._workers_here = (0, 0)  # the passes and batches that this process's workers have had
        self._inheritance = Inheritance()  # of the workers that start next
        self.latest_pass: Pass | None = None
        self._next_pass_at: PassPosition | None = None
        self._restoration: fetcher_state.Restoration | None = None
        self._random_before_sampler: rng.State | None = None
        self._shared_passes = 0
        self._awaits_states = False
        self._loading_thread: int | None = None

    @staticmethod
    def _roots(loader: Any) -> dict[str, Any]:
        return {name: getattr(loader, name, None) for name in _ROOTS}

    @property
    def is_pure(self) -> bool:
        """Whether every sample so far has depended on its index alone."""
        return not self._has_position and self.name not in self._shared.random_sites

    @property
    def can_skip_by_index(self) -> bool:
        return self.is_pure and not self.is_stateful and getattr(self.loader(), "in_order", True)

    # Its state.

    def capture(self) -> State:
        counters = self.wrappers.capture()
        is_random = self.name in self._shared.random_sites
        state = None if self.is_busy() else self.contents.capture(self._shared.iteration)
        return state, counters, is_random, tuple(self._workers)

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
        self.wrappers.restore(counters)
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

    def go_back_to(self, start: bytes, before: tuple[Counters, tuple[Any, ...]]) -> None:
        """To the moment before a pass began."""
        self.set_pass_start(start)
        self.wrappers.restore(before[0])
        self._workers = _Workers(*before[1])

    # Its position within a pass.

    def position_in(self, its_pass: Pass, is_checked: bool = True) -> PassPosition | None:
        """None if the pass has only just begun, or has an obstacle. With `is_checked`, it notes the next batch."""
        iterator = its_pass.iterator
        count = dataloader.batches_yielded(iterator) if iterator is not None else 0
        if its_pass.pending and (its_pass.pending.count != count or not its_pass.workers):
            return its_pass.pending
        if its_pass.obstacle or not count:
            return None
        states = its_pass.worker_states if its_pass.workers else self._own_state(iterator, its_pass)
        if states is None:
            return None
        if self.is_stateful:
            return its_pass.position(count, states, iterator.state_dict(), is_checked=False)
        return its_pass.position(count, states, None, is_checked and bool(its_pass.workers or its_pass.is_stream))

    def _own_state(self, iterator: Any, its_pass: Pass) -> tuple[bytes] | None:
        state = fetcher_state.capture(dataloader.fetcher_of(iterator), self.contents, None, self.is_stateful)
        if isinstance(state, str):
            its_pass.block(state)
            return None
        return (state,)

    def begin_next_pass_at(self, position: PassPosition | None) -> None:
        """For a loader that has workers, or is a StatefulDataLoader."""
        self._next_pass_at = position

    def move_fetcher(self, iterator: Any, position: PassPosition) -> None:
        """For a loader with no workers, whose sampler has been moved. It may draw from the global generators."""
        fetcher = dataloader.fetcher_of(iterator)
        is_stream = isinstance(fetcher.dataset, IterableDataset)
        restoration = fetcher_state.Restoration(position.states[0], fetcher.dataset, self.contents, None)
        self._restoration = restoration
        if is_stream:
            dataloader.set_stream(fetcher, None, has_ended=False)  # a generator's `finally` must not come after
        restoration.restore_dataset()
        if is_stream:
            dataloader.set_stream(fetcher, iter(fetcher.dataset), has_ended=False)
            dataloader.skip_stream_to(iterator, position.count, 0)
            restoration.restore_iterator(fetcher)

    def rewind(self, iterator: Any) -> None:
        """To the moment before the iterator's pass began."""
        if self._restoration and iterator._samestep_stream_start:
            fetcher = dataloader.fetcher_of(iterator)
            dataloader.set_stream(fetcher, None, has_ended=True)
            self._end_restoration()
            streams.rewind(fetcher.dataset, iterator._samestep_stream_start)
        self.go_back_to(*iterator._samestep_start)
        self._workers_here = (-1, 0)

    def _end_restoration(self) -> None:
        if self._restoration:
            self._restoration.end()
            self._restoration = None

    def leave(self, its_pass: Pass) -> None:
        """A loop has broken out of it. Persistent workers go into their next pass with the state that it leaves."""
        is_under_way = its_pass is self.latest_pass and its_pass.length is None
        if is_under_way and self._workers.since and not (self.is_pure or self.is_stateful):
            position = self.position_in(its_pass, is_checked=False)
            self._workers = self._workers._replace(left_at=position.as_stored() if position else None)

    # What it does.

    def begin_pass(self, loader: Any, begin: Callable[[], Any]) -> Any:
        position = self._next_pass_at
        self._next_pass_at = None
        self._loading_thread = threading.get_ident()
        self._end_restoration()
        self.contents.look(self._shared.iteration, self._roots(loader))
        self.contents.begin_serving()
        self._name_lost()
        start = self.pass_start()
        stream_start = None if loader.num_workers or self.is_stateful else streams.capture(loader.dataset)
        is_persistent = dataloader.has_persistent_workers(loader)
        has_other_workers = self._workers_here != (self._workers.passes, self._workers.taken)
        if is_persistent and has_other_workers and not (self.is_stateful or position):
            self._restart_workers(loader, begin)
            self.set_pass_start(start)
        before = self.wrappers.counters_at_rest, tuple(self._workers)
        its_pass = self._new_pass(loader)
        if position:
            its_pass.begin_at(position)
            iterator = self._begin_at(loader, begin, position, start, self._workers.passes)
        else:
            iterator = self._begin(begin)
        its_pass.on_begun(iterator)
        self.contents.look(None)
        if is_persistent:
            self._note_persistent_pass(start)
            self._awaits_states &= position is None  # these workers have not seen the start of the pass
        iterator._samestep_start = (start, before)
        iterator._samestep_stream_start = stream_start
        iterator._samestep_first_fetch = None
        return iterator

    def pass_under_way(self) -> Pass:
        """For an iterator that has none: a StatefulDataLoader takes batches while it makes one, and a subclass may
        make one without `__iter__`."""
        return self.latest_pass or self._new_pass(self.loader())

    def _new_pass(self, loader: Any) -> Pass:
        self.latest_pass = Pass(loader, self.name, self.is_stateful)
        return self.latest_pass

    def _begin(self, begin: Callable[[], Any]) -> Any:
        iterator = begin()
        self._shared_passes += 1
        self._read_shared(iterator)
        return iterator

    def _begin_at(
        self, loader: Any, begin: Callable[[], Any], position: PassPosition, start: bytes, passes: int
    ) -> Any:
        """With new workers, which take over the position's states. `passes` came before this one."""
        if self.is_stateful:
            return self._begin_stateful_at(loader, begin, position)
        dataloader.drop_persistent_workers(loader)
        self._inheritance = Inheritance(None, position.states, 2 if passes else 1)
        with dataloader.without_prefetch(loader):
            if passes:  # the first one gave the workers their seed, and their copy of the data set
                self.set_pass_start(self._workers.first)
                self._begin(begin)
            self.set_pass_start(start)
            iterator = self._begin(begin)
        self._inheritance = Inheritance()
        if isinstance(loader.dataset, IterableDataset):
            dataloader.skip_stream_to(iterator, position.count, position.next_worker)
        else:
            with self.replays.of(position.count) as replay:
                dataloader.skip_indices(iterator, position.count, replay.on_done)
        dataloader.prefetch(iterator)
        return iterator

    def _begin_stateful_at(self, loader: Any, begin: Callable[[], Any], position: PassPosition) -> Any:
        if position.loader_state:
            dataloader.drop_persistent_workers(loader)
            loader.next_iter_state = deserialize(position.loader_state)
        if loader.num_workers:
            self._inheritance = Inheritance(None, position.states, 1)
        elif position.states:
            self._restoration = fetcher_state.Restoration(position.states[0], loader.dataset, self.contents, None)
            self._restoration.restore_dataset()
        iterator = self._begin(begin)
        self._inheritance = Inheritance()
        return iterator

    def make_iterator(self, loader: Any, make: Callable[[], Any]) -> Any:
        self._shared_passes = 0
        shared = None
        init = loader.worker_init_fn
        if loader.num_workers:
            shared = SharedStates(loader.num_workers, loader.persistent_workers and not self.is_stateful)
            loader.worker_init_fn = Watcher(init, shared, self._inheritance, self.is_stateful, find_obstacle(loader))
        try:
            iterator = make()
        finally:
            loader.worker_init_fn = init
        iterator._samestep_shared = shared
        if fetcher := dataloader.fetcher_of(iterator):
            fetcher._samestep_known = self
        return iterator

    def next_batch(self, iterator: Any, its_pass: Pass, load: Callable[[], Any], is_repeated: bool) -> Any:
        """`is_repeated` says that the batch is for a loop or an iterator that a replacement must catch up with."""
        count = dataloader.batches_yielded(iterator)
        self._before_batch(iterator, its_pass, count)
        began = time.monotonic()
        try:
            loaded = load()
        except StopIteration:
            its_pass.on_end(count)
            self._end_pass(iterator)
            raise
        except Exception:
            its_pass.block(replays.NO_ORDER)
            raise
        finally:
            self._read_shared(iterator)
        batch = its_pass.on_batch(loaded, count + 1)
        if not count and its_pass.is_stream and is_repeated and not its_pass.workers:
            self._own_state(iterator, its_pass)  # to learn of an obstacle now
        if its_pass.obstacle and is_repeated and not self.can_skip_by_index:
            seconds = loaded.seconds / its_pass.workers if type(loaded) is WorkerBatch else time.monotonic() - began
            what = f"the DataLoader over `{type(self.loader().dataset).__name__}`"  # type: ignore[union-attr]
            self.replays.on_batch(what, its_pass.obstacle, seconds)
        self._after_batch(iterator, its_pass, count)
        return batch

    def _before_batch(self, iterator: Any, its_pass: Pass, count: int) -> None:
        self._loading_thread = threading.get_ident()
        if not count:
            iterator._samestep_first_fetch = self.pass_start()  # without workers, the shuffle is drawn only now
        elif self._has_own_sampler and self.contents.is_random and not its_pass.workers:
            self._random_before_sampler = rng.capture(with_cuda=False)
        if is_power_of_two(count):
            self.contents.look(self._shared.iteration)
        else:
            self.contents.refresh(self._shared.iteration)
        self._name_lost()

    def _after_batch(self, iterator: Any, its_pass: Pass, count: int) -> None:
        if is_power_of_two(count + 1):
            self.contents.look(None)
        else:
            self.contents.refresh(None)
        if not count:
            self._name_lasting_iterators(iterator)
        # Lightning knows the length, and so never asks for the end of the pass.
        if its_pass.workers and self._workers.since and not its_pass.is_stream and dataloader.has_yielded_all(iterator):
            self._take_final_states(iterator)

    def _name_lasting_iterators(self, iterator: Any) -> None:
        for name in self.contents.find_lasting_iterators(is_loading_here=dataloader.fetcher_of(iterator) is not None):
            self._shared.name_uncarried(
                f"the iterator `{name}` goes on from one pass of its DataLoader to the next, and can't be carried; "
                "make it in __iter__(), or give its object state_dict() and load_state_dict() and attach that"
            )

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        """In this process."""
        before = self._random_before_sampler
        self._random_before_sampler = None
        # With no samples loaded in between, such a sampler would draw other indices.
        if before and self.latest_pass and before != rng.capture(with_cuda=False):
            self.latest_pass.block(replays.DRAWING_SAMPLER)
        try:
            return self.contents.watch_fetch(fetch)
        finally:
            if self.contents.is_random:
                self._shared.random_sites.add(self.name)
            if self._restoration:
                self._restoration.after_fetch()

    def _name_lost(self) -> None:
        if lost := self.contents.find_lost():
            self._shared.name_lost(lost)

    def _read_shared(self, iterator: Any) -> None:
        shared: SharedStates | None = vars(iterator).get("_samestep_shared")
        if shared is None:
            return
        if self.name not in self._shared.random_sites and shared.has_drawn:
            self._shared.random_sites.add(self.name)
        if shared.holds_states and dataloader.batches_yielded(iterator):
            self._workers = self._workers._replace(taken=dataloader.batches_yielded(iterator))
            self._workers_here = (self._workers.passes, self._workers.taken)
            if self._awaits_states and shared.have_all_begun(self._shared_passes):
                self._take_states(shared.read(loader_workers.AT_START), self._workers.since[-1:])

    def _end_pass(self, iterator: Any) -> None:
        self._loading_thread = None
        self.contents.look(None)
        self._read_shared(iterator)
        self._take_final_states(iterator)

    def _take_final_states(self, iterator: Any) -> None:
        shared: SharedStates | None = vars(iterator).get("_samestep_shared")
        if shared and shared.holds_states and shared.have_all_begun(self._shared_passes):
            self._take_states(shared.read(loader_workers.AT_END), ())

    # Persistent workers. Only their first pass draws a seed, and their state then runs on from pass to pass.

    def _take_states(self, states: list[bytes] | None, since: tuple[tuple[bytes, int], ...]) -> None:
        self._awaits_states = False
        if self.is_pure:
            self._workers = self._workers._replace(states=None, since=since, is_whole=True)
        elif states is not None:
            self._workers = self._workers._replace(states=states, since=since, is_whole=True)
        elif not self._workers.is_whole:
            self._shared.name_uncarried(
                "a loader's persistent workers keep state from pass to pass that can't be carried, and have run "
                f"over {MOST_PASSES_KEPT} passes; set persistent_workers=False"
            )

    def _note_persistent_pass(self, start: bytes) -> None:
        workers = self._workers
        if self.is_stateful:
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
        self._awaits_states = False
        if workers.since and workers.left_at and PassPosition(*workers.left_at).count == workers.taken:
            self._begin_at(loader, begin, PassPosition(*workers.left_at), workers.since[-1][0], workers.passes - 1)
            self._workers = workers
            return
        if not workers.is_whole:
            self._shared.on_inexact(
                f"a loader's persistent workers may keep state, and had run over {MOST_PASSES_KEPT} passes"
            )
        since = workers.since if workers.is_whole else ()
        self._inheritance = Inheritance(workers.states)
        if workers.states or len(since) < workers.passes:
            self.set_pass_start(workers.first)
            self._begin(begin)
        counts = [*(taken for _, taken in since[1:]), workers.taken]
        for (start, _), count in zip(since, counts, strict=False):
            self.set_pass_start(start)
            iterator = self._begin(begin)
            self._new_pass(loader).on_begun(iterator)
            self._repeat_batches(iterator, count)
        self._inheritance = Inheritance()
        self._workers = workers

    def _repeat_batches(self, iterator: Any, count: int) -> None:
        with self.replays.of(count) as replay:
            skippable = dataloader.indices_to_skip(iterator, count) if self.is_pure else 0
            skipped = dataloader.skip_indices(iterator, skippable, replay.on_done)
            for done, _ in enumerate(islice(iterator, count - skipped if count != _WHOLE_PASS else None), skipped):
                replay.on_done(done)


def _is_own(sampler: object) -> bool:
    """Those of torch draw from the global generator only as a pass begins."""
    return sampler is not None and not type(sampler).__module__.startswith(("torch.", "torchdata."))
