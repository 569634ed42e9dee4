"""NCCL communicators that a failure elsewhere won't take down.

While a communicator connects, torch holds a lock that `abort()` needs, so a peer that dies then would block its caller
for good. Hence each backend has one communicator alone, which is connected in a thread that can be left behind. A
backend gets real work only after that, and can then always be aborted.
"""

import copy
import os
import threading
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from samestep import _accelerator as accelerator
from samestep._compat import c10d
from samestep._protocol.nccl_variables import DEFAULTS, FORCED

_BACKGROUND_THREAD_BLOCKS = 4
_CONFIG_FIELDS = ("min_ctas", "max_ctas", "cga_cluster_size")


@cache
def checks_every_result() -> bool:
    """torch's own blocking wait would abort without our knowledge, so we do its waiting."""
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "0").lower() in ("1", "y", "yes", "t", "true")


def runs_communicators_side_by_side() -> bool:
    """These settings put all kernels in one order. A transfer's place in it differs by rank, and so could deadlock."""
    has_one_queue = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
    return not has_one_queue and os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "0") == "0"


def background_options() -> Any:
    """For a communicator whose kernels must fit on the GPU beside the script's."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = 1
    options.config.max_ctas = _BACKGROUND_THREAD_BLOCKS
    return options


def describe_options(options: Any) -> dict[str, int] | None:
    """torch's object can't be pickled."""
    if not isinstance(options, dist.ProcessGroupNCCL.Options):
        return None
    config = {name: getattr(options.config, name) for name in _CONFIG_FIELDS if hasattr(options.config, name)}
    return {"is_high_priority_stream": options.is_high_priority_stream, **config}


def make_options(described: dict[str, int]) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    for name, value in described.items():
        setattr(options.config if name in _CONFIG_FIELDS else options, name, value)
    return options


def prepare_environment() -> None:
    checks_every_result()  # before its variable is overwritten
    os.environ.update(FORCED)
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:  # at which the watchdog ends the process after an error
        dist.set_debug_level(dist.DebugLevel.INFO)


def make_backend(
    store: dist.Store, rank: int, ranks: tuple[int, ...], name: str, given: Any, timeout: timedelta
) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = copy.copy(given) if isinstance(given, nccl.Options) else nccl.Options()
    c10d.set_nccl_timeout(options, timeout)
    options.global_ranks_in_group = list(ranks)
    options.group_name = name
    options.config.blocking = 0  # NCCL can't abort a blocking communicator while a call is under way
    return nccl(store, rank, len(ranks), options)


class Communicator:
    """Once abandoned, a communicator is aborted exactly once: by `abort`, or by `connect` as that ends."""

    def __init__(self, backend: Any) -> None:
        self.settled = threading.Event()  # it has connected, failed or been abandoned
        self.error: RuntimeError | None = None
        self.is_connecting = False
        self.is_connected = False
        self._backend = backend
        self._lock = threading.Lock()
        self._is_requested = False
        self._is_abandoned = False

    def request(self) -> bool:
        """Returns whether the caller is the first to want it, and so must have it connected."""
        with self._lock:
            is_first = not self._is_requested
            self._is_requested = True
        return is_first

    def connect(self, device: torch.device) -> None:
        with self._lock:
            if self._is_abandoned:
                return
            self.is_connecting = True
        try:
            torch.accelerator.set_device_index(device)
            # NCCL launches no kernel for an empty tensor, so many communicators can connect at once, in any order.
            self._backend.allreduce([torch.empty(0, device=device)])
        except RuntimeError as error:
            self.error = dist.DistNetworkError(f"NCCL could not connect: {error}")
        with self._lock:
            self.is_connecting = False
            self.is_connected = self.error is None
            orphan = self._take_backend() if self._is_abandoned else None
        self.settled.set()
        if orphan:
            orphan.abort()

    def fail(self, error: RuntimeError) -> None:
        self.error = error
        self.settled.set()

    def has_failed(self) -> bool:
        """Whether torch's watchdog has seen an error, such as a lost connection. The kernels spin on after one."""
        backend = self._backend
        return backend is not None and backend.get_error().name != "SUCCESS"

    @property
    def is_live(self) -> bool:
        """Whether it may have kernels that only an abort can end."""
        return self._backend is not None and self._is_requested and not self.is_connecting

    def abandon(self) -> None:
        with self._lock:
            self._is_abandoned = True
        self.settled.set()

    def abort(self) -> threading.Thread | None:
        """In a thread of its own: one communicator's abort can wait for another's, and any of them can hang."""
        self.abandon()
        with self._lock:
            backend = None if self.is_connecting else self._take_backend()
        if backend is None:
            return None
        thread = threading.Thread(target=_abort, args=(backend,), name="samestep-abort", daemon=True)
        thread.start()
        return thread

    def _take_backend(self) -> Any:
        backend = self._backend
        self._backend = None
        return backend


def _abort(backend: Any) -> None:
    accelerator.use_in_this_thread()
    backend.abort()
