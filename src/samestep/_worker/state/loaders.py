"""The hidden state of DataLoaders: their generators, and what persistent workers carry from pass to pass."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from samestep._compat import dataloader
from samestep._import_hooks import after_import
from samestep._snapshots.serialization import serialize
from samestep._worker.state import rng
from samestep._worker.state.loader_sites import Site, keys_of, match_keys

MOST_PASSES_KEPT = 32
_PROBED_SAMPLES = 4
_ALWAYS_LOADED = 8  # below this many batches, loading them is quicker than finding out whether we must


@dataclass
class _Known:
    """A loader that the script has made."""

    loader: weakref.ref[Any]
    site: Site
    passes: int = 0  # that the rank has begun
    passes_here: int = 0  # that this process's persistent workers have begun
    history: list[tuple[Any, ...]] = field(default_factory=list)  # how each pass began, and where the last one ended

    def restore(self, passes: int, history: list[tuple[Any, ...]]) -> None:
        self.passes = passes
        self.history = history

    def begin_persistent_pass(self, loader: Any, begin_pass: Callable[[Any], Any]) -> None:
        """Only the first pass draws a seed for the workers, and their generators then run on from pass to pass."""
        now = _pass_start(loader)
        if self.passes_here != self.passes:
            self._repeat_passes(loader, begin_pass)
            _set_pass_start(loader, now)
        if len(self.history) == self.passes < MOST_PASSES_KEPT:
            self.history = [*self.history, (now, dataloader.batches_of_last_pass(loader))]
        self.passes += 1
        self.passes_here = self.passes

    def _repeat_passes(self, loader: Any, begin_pass: Callable[[Any], Any]) -> None:
        dataloader.drop_persistent_workers(loader)
        draws = self.passes > 0 and not is_pure(loader)
        if draws and self.passes > len(self.history):
            _on_inexact(
                f"a loader's persistent workers draw random numbers, and had run over {MOST_PASSES_KEPT} passes"
            )
        for number, (start, _) in enumerate(self.history if draws else self.history[:1]):
            _set_pass_start(loader, start)
            taken = self.history[number + 1][1] if number + 1 < len(self.history) else None
            for _ in islice(begin_pass(loader), taken if draws else 0):
                pass


_known: list[_Known] = []
_on_inexact: Callable[[str], None] = print


def track(on_inexact: Callable[[str], None]) -> None:
    """Finds every loader as it is made, since scripts don't attach theirs."""
    global _on_inexact
    _on_inexact = on_inexact
    dataloader.link_iterators_to_loaders()
    dataloader.after_creation(DataLoader, _remember)
    dataloader.before_each_pass(_before_pass)
    dataloader.in_each_worker(_shield_from_sigterm)
    after_import(
        "torchdata.stateful_dataloader.stateful_dataloader",
        lambda module: dataloader.after_creation(module.StatefulDataLoader, _remember),
    )


def _remember(loader: Any, caller: FrameType) -> None:
    _known[:] = [known for known in _known if known.loader() not in (None, loader)]
    _known.append(_Known(weakref.ref(loader), Site.of(caller)))


def _before_pass(loader: Any, begin_pass: Callable[[Any], Any]) -> None:
    if loader.persistent_workers and loader.num_workers:
        for known in _known:
            if known.loader() is loader:
                known.begin_persistent_pass(loader, begin_pass)


def _shield_from_sigterm() -> None:
    """A scheduler signals every process at once, and a loader worker that dies first takes its rank down unsaved."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    parent = os.getppid()

    def obey_parent_only() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    # Threads that were started before the mask would still run torch's handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=obey_parent_only, daemon=True).start()


def _live() -> list[tuple[_Known, Any]]:
    """Newest first, since a script that makes a loader every epoch uses the last."""
    pairs = ((known, known.loader()) for known in reversed(_known))
    return [(known, loader) for known, loader in pairs if loader is not None]


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Accelerate shards the user's
    return [loader.sampler, loader.batch_sampler, getattr(batches, "sampler", None)]


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in [loader, *_samplers(loader)])
    return list({id(generator): generator for generator in found if isinstance(generator, torch.Generator)}.values())


def capture() -> dict[str, Any]:
    if not _known:
        return {}
    live = _live()
    keys = keys_of(known.site.name for known, _ in live)
    return {
        key: ([generator.get_state() for generator in _generators(loader)], known.passes, known.history)
        for key, (known, loader) in zip(keys, live, strict=True)
    }


def restore(states: dict[str, Any]) -> None:
    live = _live()
    keys = match_keys(list(states), [known.site for known, _ in live], _on_inexact)
    for key, (known, loader) in zip(keys, live, strict=True):
        if key is not None:
            saved, passes, history = states[key]
            known.restore(passes, history)
            for generator, state in zip(_generators(loader), saved, strict=False):
                generator.set_state(state)


def _pass_start(loader: Any) -> tuple[Any, ...]:
    epochs = [getattr(sampler, "epoch", None) for sampler in _samplers(loader)]
    return torch.get_rng_state(), [generator.get_state() for generator in _generators(loader)], epochs


def _set_pass_start(loader: Any, start: tuple[Any, ...]) -> None:
    torch.set_rng_state(start[0])
    for generator, state in zip(_generators(loader), start[1], strict=True):
        generator.set_state(state)
    for sampler, epoch in zip(_samplers(loader), start[2], strict=True):
        if epoch is not None:
            sampler.epoch = epoch


def is_pure(loader: Any) -> bool:
    """Whether a sample depends on its index alone. Tried in a child process, so that trying changes nothing."""
    if isinstance(loader.dataset, IterableDataset) or hasattr(loader.dataset, "state_dict"):
        return False
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(30)
            torch.set_num_threads(1)
            count = len(loader.dataset)
            indices = range(0, count, max(1, count // _PROBED_SAMPLES))

            def load() -> tuple[bytes, bytes]:
                samples = [loader.dataset[index] for index in indices]
                batch = loader.collate_fn(samples) if loader.batch_sampler is not None else samples
                return serialize(batch), serialize(rng.capture(with_cuda=False))

            if loader.worker_init_fn:
                loader.worker_init_fn(0)
            status = int(load() != load())
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def skip(iterator: Any, count: int) -> int:
    """Passes over batches, without loading them where that changes nothing. Returns how many there were."""
    loader = dataloader.loader_of(iterator)
    prefetched = dataloader.batches_requested(iterator)
    skipped = 0
    is_worth_it = loader is not None and count > prefetched + _ALWAYS_LOADED
    if is_worth_it and not dataloader.batches_yielded(iterator) and _can_skip_by_index(loader):
        skipped = dataloader.skip_indices(iterator, count - prefetched)
        count = prefetched
    return skipped + sum(1 for _ in islice(iterator, count))


def _can_skip_by_index(loader: Any) -> bool:
    return getattr(loader, "in_order", True) and not hasattr(loader, "state_dict") and is_pure(loader)


def skip_through(iterator: Iterator[Any], count: int, prepare: Callable[[int], None]) -> int:
    """As `skip`, for an iterator that may have loaders inside it.

    Until the last few items, a loader whose samples depend on their index alone moves its sampler on, and gives its
    last batch again. Those last items flush what its workers had loaded ahead.
    """
    last_batches = weakref.WeakKeyDictionary[Any, Any]()
    can_skip = weakref.WeakKeyDictionary[Any, bool]()
    left = count

    def next_batch(inner: Any, load: Callable[[Any], Any]) -> Any:
        loader = dataloader.loader_of(inner)
        if loader is None or left <= loader.num_workers * (loader.prefetch_factor or 0) + _ALWAYS_LOADED:
            return load(inner)
        if loader not in can_skip:
            can_skip[loader] = _can_skip_by_index(loader)
        if inner in last_batches and dataloader.skip_indices(inner, 1):
            return last_batches[inner]
        batch = load(inner)
        if can_skip[loader]:
            last_batches[inner] = batch
        return batch

    with dataloader.around_each_batch(next_batch), suppress(StopIteration):
        while left:
            prepare(left)
            next(iterator)
            left -= 1
    return count - left
