"""The GPU that this rank trains on.

The current device is no guide to that. It belongs to a thread, so ours start on GPU 0, and a script that names its
device on every tensor never sets it. ROCm's GPUs are `cuda` devices too, and need nothing of their own.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from samestep._protocol.errors import SamestepError

_PROTECTED_TYPES = ("cpu", "cuda", "meta")
_PINNED_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable

_claimed: torch.device | None = None


def check(device: torch.device) -> None:
    if device.type not in _PROTECTED_TYPES:
        raise SamestepError(f"samestep can't protect the {device.type!r} accelerator; use CUDA, ROCm or the CPU")


def claim(device: torch.device) -> None:
    """The first GPU that is seen in a group or a collective is the rank's, until `claim_for` knows better."""
    global _claimed
    check(device)
    if _claimed is None and device.type == "cuda":
        _claimed = device


def claim_for(state: Iterable[torch.Tensor]) -> list[torch.device]:
    """Takes the GPU that holds the attached state. Returns all that hold some of it."""
    global _claimed
    devices = dict.fromkeys(tensor.device for tensor in state)
    for device in devices:
        check(device)
    gpus = [device for device in devices if device.type == "cuda"]
    if gpus and _claimed not in gpus:
        _claimed = gpus[0]
    return gpus


def is_in_use() -> bool:
    return _claimed is not None


def device() -> torch.device:
    return _claimed or torch.device("cuda", torch.accelerator.current_device_index())


def device_for_barrier() -> torch.device:
    """A barrier has no tensor, and may come before the script has shown its GPU. torch then goes by the rank too."""
    if _claimed or torch.accelerator.current_device_index():
        return device()
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())


def current_stream() -> torch.Stream:
    return torch.accelerator.current_stream(device())


def await_stream(stream: torch.Stream) -> None:
    stream.record_event().synchronize()  # the stream's own synchronize() keeps the GIL, and so keeps off an abort


def stamp(stream: torch.Stream) -> torch.Event:
    """Notes the time at which the stream gets here."""
    return stream.record_event(torch.Event(stream.device, enable_timing=True))


def synchronize() -> None:
    """Waits for every stream. A step that meets no failure never does this."""
    if _claimed:
        torch.accelerator.synchronize(_claimed)


def pin(memory: torch.Tensor) -> bool:
    """For host memory that torch did not allocate. Returns False where the driver can't pin shared memory."""
    with _runtime() as runtime:
        if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PINNED_FOR_ALL_GPUS)) == 0:
            return True
    with suppress(RuntimeError):  # CUDA reports the failure once more, at this thread's next kernel launch
        torch.ones(1, device=device())
    return False


def unpin(memory: torch.Tensor) -> None:
    """It may wait for every stream."""
    with _runtime() as runtime:
        torch.cuda.check_error(runtime.cudaHostUnregister(memory.data_ptr()))


@contextmanager
def _runtime() -> Iterator[Any]:
    """A call to CUDA's runtime makes a context on the current device, so that must be the rank's own."""
    cudart: Callable[[], Any] = torch.cuda.cudart
    with torch.accelerator.device_index(device().index):
        yield cudart()


def use_in_this_thread(stream: torch.Stream | None = None) -> None:
    """For our own threads, before they touch a tensor. Otherwise every rank would make a context on GPU 0."""
    if _claimed:
        torch.accelerator.set_device_index(_claimed)
    if stream:
        torch.accelerator.set_stream(stream)


def thread_initializer() -> Callable[[], None]:
    """Puts a new thread on the caller's stream, so that their work is ordered."""
    stream = current_stream() if _claimed else None
    return lambda: use_in_this_thread(stream)
