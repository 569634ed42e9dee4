"""Watches a loader's worker processes from the inside, and lets the main process read what they saw."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from samestep._compat import dataloader
from samestep._worker.state import fetcher_state, rng, streams
from samestep._worker.state.contents import Contents, forget_holders

AT_START = 0
AT_END = 1

_STATE_BYTES = 128 << 10
_UNKNOWN = -1


class SharedStates:
    """Memory that the workers of one iterator write, and the main process reads.

    Each worker says whether it has drawn random numbers. A persistent one also posts its state as it was when the
    pass began, and as it was after its latest fetch.
    """

    def __init__(self, workers: int, holds_states: bool) -> None:
        self.holds_states = holds_states
        # For each worker: the sizes of its two states, the passes that it has begun, and whether it has drawn.
        self._numbers = torch.zeros(workers, 4, dtype=torch.int64, device="cpu").share_memory_()
        if holds_states:
            self._states = torch.zeros(workers, 2, _STATE_BYTES, dtype=torch.uint8, device="cpu").share_memory_()

    @property
    def has_drawn(self) -> bool:
        return any(self._numbers.numpy()[:, 3].tolist())

    def note_draw(self, worker: int) -> None:
        self._numbers.numpy()[worker, 3] = 1

    def post(self, worker: int, slot: int, state: bytes | None) -> None:
        if state is not None and len(state) <= _STATE_BYTES:
            self._states.numpy()[worker, slot, : len(state)] = np.frombuffer(state, np.uint8)
            self._numbers.numpy()[worker, slot] = len(state)
        else:
            self._numbers.numpy()[worker, slot] = _UNKNOWN

    def note_pass(self, worker: int) -> None:
        self._numbers.numpy()[worker, 2] += 1

    def have_all_begun(self, passes: int) -> bool:
        return bool((self._numbers.numpy()[:, 2] == passes).all())

    def read(self, slot: int) -> list[bytes] | None:
        sizes = self._numbers[:, slot].tolist()
        if _UNKNOWN in sizes:
            return None
        return [self._states.numpy()[worker, slot, :size].tobytes() for worker, size in enumerate(sizes)]


class WorkerBatch(NamedTuple):
    """What a worker sends in place of a batch, if its next batch depends on more than the indices.

    It is a named tuple, so that torch pins the batch inside it.
    """

    batch: Any
    worker: int
    state: bytes | str  # after this batch, or else the reason why there is none
    seconds: float  # that the batch took


class Inheritance(NamedTuple):
    """What new workers take over from those of another process. Passes are counted from 1."""

    between_passes: list[bytes] | None = None  # for the start of their second pass
    within_pass: tuple[bytes, ...] = ()
    pass_number: int = 0  # the pass that `within_pass` is for


class Watcher:
    """Takes the place of a loader's `worker_init_fn`, which reaches a worker however that is started."""

    def __init__(
        self,
        init: Callable[[int], None] | None,
        shared: SharedStates,
        inheritance: Inheritance,
        is_stateful: bool,
        obstacle: str,
    ) -> None:
        self._init = init
        self._shared = shared
        self._inheritance = inheritance
        self._is_stateful = is_stateful
        self._obstacle = obstacle
        self._contents: Contents | None = None
        self._passes = 0
        self._posted: bytes | None = b""
        self._restoration: fetcher_state.Restoration | None = None
        self._is_restored = True

    def __call__(self, worker: int) -> None:
        forget_holders()
        info = get_worker_info()
        assert info
        self._worker = worker
        self._dataset = info.dataset
        self._is_stream = isinstance(self._dataset, IterableDataset)
        if self._init:
            self._init(worker)
        self._first_random = rng.capture(with_cuda=False)
        dataloader.around_each_new_fetcher(self._begin_pass)
        dataloader.around_each_fetch(self._fetch)

    def _owns_state(self, obj: object) -> bool:
        return type(obj).__module__.startswith("datasets.") or (self._is_stateful and streams.has_state(obj))

    def _begin_pass(self, fetcher: Any, make: Callable[[], None]) -> None:
        make()
        if fetcher.dataset is not self._dataset:  # the data set has a loader inside
            return
        roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
        contents = self._contents or Contents(roots, self._owns_state)
        self._contents = contents
        self._passes += 1
        if self._restoration:
            self._restoration.end()
            self._restoration = None
        self._inherit(contents)
        if self._shared.holds_states:
            self._posted = self._capture(contents, looks=True)
            self._shared.post(self._worker, AT_START, self._posted)
            self._shared.post(self._worker, AT_END, self._posted)
            self._shared.note_pass(self._worker)

    def _inherit(self, contents: Contents) -> None:
        between_passes, within_pass, pass_number = self._inheritance
        if between_passes and self._passes == 2:
            random_states, state = pickle.loads(between_passes[self._worker])
            contents.restore(state)
            rng.restore(random_states)
            contents.assume_random()
        if self._passes == pass_number and within_pass[self._worker]:
            own = within_pass[self._worker]
            self._restoration = fetcher_state.Restoration(own, self._dataset, contents, self._first_random)
            self._is_restored = False
            self._restoration.restore_dataset()
            self._restoration.restore_generators()
            contents.assume_random()

    def _finish_restoring(self, fetcher: Any, fetch: Callable[[], Any]) -> None:
        restoration = self._restoration
        assert restoration and self._contents
        self._is_restored = True
        if restoration.lacks_parts and not self._is_stream:
            self._contents.watch_fetch(fetch)  # the data set makes them for its first sample
            restoration.restore_dataset()
        restoration.restore_generators()  # a stream may have drawn as it made its iterator
        restoration.restore_iterator(fetcher)

    def _capture(self, contents: Contents, looks: bool) -> bytes | None:
        if looks:
            contents.look(None)
        state = contents.capture()
        return None if contents.holds_position else pickle.dumps((rng.capture(with_cuda=False), state))

    def _fetch(self, fetcher: Any, fetch: Callable[[], Any]) -> Any:
        contents = self._contents
        if not contents or fetcher.dataset is not self._dataset:
            return fetch()
        if self._restoration and not self._is_restored:
            self._finish_restoring(fetcher, fetch)
        began = time.monotonic()
        batch = self._watch(contents, fetch)
        seconds = time.monotonic() - began
        if not (contents.is_random or self._is_stream or streams.has_state(self._dataset)):
            return batch
        state = self._obstacle or fetcher_state.capture(fetcher, contents, self._first_random, self._is_stateful)
        if isinstance(state, str):
            self._obstacle = state
        return WorkerBatch(batch, self._worker, state, seconds)

    def _watch(self, contents: Contents, fetch: Callable[[], Any]) -> Any:
        has_ended = True
        try:
            batch = contents.watch_fetch(fetch)
            has_ended = False
            return batch
        finally:
            if self._restoration:
                self._restoration.after_fetch()
            if contents.is_random:
                self._shared.note_draw(self._worker)
            if self._shared.holds_states and (contents.is_random or self._is_stream):
                self._post_latest(self._capture(contents, looks=has_ended))

    def _post_latest(self, state: bytes | None) -> None:
        if state != self._posted:
            self._posted = state
            self._shared.post(self._worker, AT_END, state)


def shield_from_sigterm() -> None:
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
