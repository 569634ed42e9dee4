"""The hidden state of DataLoaders: their generators, and what persistent workers carry from pass to pass."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

from samestep._snapshots.serialization import serialize
from samestep._worker.state import rng
from samestep._worker.state.loader_sites import Site, keys_of, match_keys

MOST_PASSES_KEPT = 32
_PROBED_SAMPLES = 4
_ALWAYS_LOADED = 8  # below this many batches, loading them is quicker than finding out whether we must


@dataclass
class _Known:
    loader: weakref.ref[Any]
    site: Site
    passes: int = 0  # that the rank has begun
    passes_here: int = 0  # that this process's persistent workers have begun
    history: list[tuple[Any, ...]] = field(default_factory=list)


_known: list[_Known] = []
on_inexact: Callable[[str], None] = print


def track() -> None:
    make_loader, make_iterator, begin_pass = DataLoader.__init__, _BaseDataLoaderIter.__init__, DataLoader.__iter__
    set_handlers = signal_handling._set_worker_signal_handlers

    def loader_init(self: Any, *args: Any, **kwargs: Any) -> None:
        make_loader(self, *args, **kwargs)
        _remember(self)

    def iterator_init(self: Any, loader: Any) -> None:
        make_iterator(self, loader)
        self._samestep_loader = weakref.ref(loader)

    def loader_iter(self: Any) -> Any:
        if self.persistent_workers and self.num_workers:
            for known in _known:
                if known.loader() is self:
                    _begin_persistent_pass(self, known, begin_pass)
        return begin_pass(self)

    def worker_signals() -> None:
        set_handlers()
        _shield_from_sigterm()

    loader_init.__wrapped__ = make_loader  # type: ignore[attr-defined]
    DataLoader.__init__, DataLoader.__iter__ = loader_init, loader_iter  # type: ignore[method-assign]
    _BaseDataLoaderIter.__init__ = iterator_init  # type: ignore[method-assign]
    signal_handling._set_worker_signal_handlers = worker_signals


def track_stateful(module: Any) -> None:
    native = module.StatefulDataLoader.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)
        _remember(self)

    init.__wrapped__ = native  # type: ignore[attr-defined]
    module.StatefulDataLoader.__init__ = init


def _remember(loader: Any) -> None:
    caller = sys._getframe(2)
    _known[:] = [known for known in _known if known.loader() not in (None, loader)]
    _known.append(_Known(weakref.ref(loader), Site.of(caller)))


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
    keys = match_keys(list(states), [known.site for known, _ in live], on_inexact)
    for key, (known, loader) in zip(keys, live, strict=True):
        if key is not None:
            saved, known.passes, known.history = states[key]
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


def _begin_persistent_pass(loader: Any, known: _Known, begin_pass: Callable[[Any], Any]) -> None:
    """Only the first pass draws a seed for the workers, and their generators then run on from pass to pass."""
    now = _pass_start(loader)
    if known.passes_here != known.passes:
        loader._iterator = None
        draws = known.passes > 0 and not is_pure(loader)
        if draws and known.passes > len(known.history):
            on_inexact(f"a loader's persistent workers draw random numbers, and had run over {MOST_PASSES_KEPT} passes")
        for number, (start, _) in enumerate(known.history if draws else known.history[:1]):
            _set_pass_start(loader, start)
            taken = known.history[number + 1][1] if number + 1 < len(known.history) else None
            for _ in islice(begin_pass(loader), taken if draws else 0):
                pass
        _set_pass_start(loader, now)
    if len(known.history) == known.passes < MOST_PASSES_KEPT:
        known.history = [*known.history, (now, loader._iterator._num_yielded if loader._iterator else 0)]
    known.passes = known.passes_here = known.passes + 1


def loader_of(iterator: object) -> Any:
    reference = getattr(iterator, "_samestep_loader", None)
    return reference() if reference else None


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
    loader, skipped = loader_of(iterator), 0
    prefetched = getattr(iterator, "_send_idx", 0)
    if loader is not None and not hasattr(loader, "state_dict") and count > prefetched + _ALWAYS_LOADED:
        in_order = getattr(loader, "in_order", True)
        if in_order and not iterator._num_yielded and is_pure(loader):
            skipped = sum(1 for _ in islice(iterator._sampler_iter, count - prefetched))
            iterator._num_yielded, count = skipped, prefetched
    return skipped + sum(1 for _ in islice(iterator, count))


def skip_through(iterator: Iterator[Any], count: int, prepare: Callable[[int], None]) -> int:
    """As `skip`, for an iterator that may have loaders inside it.

    Until the last few items, a loader whose samples depend on their index alone moves its sampler on, and gives its
    last batch again. Those last items flush what its workers had loaded ahead.
    """
    native, last_batches = _BaseDataLoaderIter.__next__, weakref.WeakKeyDictionary[Any, Any]()
    purity = weakref.WeakKeyDictionary[Any, bool]()
    left = count

    def next_batch(self: Any) -> Any:
        loader = loader_of(self)
        if loader is None or left <= self._num_workers * (loader.prefetch_factor or 0) + _ALWAYS_LOADED:
            return native(self)
        if loader not in purity:
            purity[loader] = getattr(loader, "in_order", True) and not hasattr(loader, "state_dict") and is_pure(loader)
        if self in last_batches and next(self._sampler_iter, None) is not None:
            self._num_yielded += 1
            return last_batches[self]
        batch = native(self)
        if purity[loader]:
            last_batches[self] = batch
        return batch

    _BaseDataLoaderIter.__next__ = next_batch  # type: ignore[method-assign]
    try:
        with suppress(StopIteration):
            while left:
                prepare(left)
                next(iterator)
                left -= 1
    finally:
        _BaseDataLoaderIter.__next__ = native  # type: ignore[method-assign]
    return count - left
