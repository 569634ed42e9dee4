"""The random number generators that every script shares."""

import ctypes
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import tensors

_HEAD_BYTES = object.__basicsize__  # the count of references, which says nothing
State = tuple[bytes, bytes | None, bytes, bytes]


class _Pickled:
    """Asking Python or NumPy for its state takes longer than all the rest of a snapshot, and few steps draw from them.

    Their generators keep the state within the object, so it is asked for only when that memory has changed.
    """

    def __init__(self, get_state: Callable[[], Any]) -> None:
        self._get_state = get_state
        self._holders: tuple[object, ...] = ()  # keeps their memory alive
        self._memories: list[Any] = []
        self._seen: tuple[bytes, object] = b"", None
        self._pickled = b""

    def take(self, *holders: object, rest: object = None) -> bytes:
        if holders != self._holders:
            self._memories = [_memory_of(holder) for holder in holders]
            self._holders = holders
        seen = b"".join(self._memories), rest
        if seen != self._seen:
            self._seen = seen
            self._pickled = pickle.dumps(self._get_state(), protocol=5)
        return self._pickled


def _memory_of(holder: object) -> Any:
    return (ctypes.c_char * (type(holder).__basicsize__ - _HEAD_BYTES)).from_address(id(holder) + _HEAD_BYTES)


_python: Any = vars(random)["_inst"]
_numpy: Any = vars(np.random.mtrand)["_rand"]
_python_state = _Pickled(_python.getstate)
_numpy_state = _Pickled(lambda: _numpy.get_state(legacy=False))


def is_global(generator: object) -> bool:
    return any(generator is each for each in (torch.default_generator, _python, _numpy, _numpy._bit_generator))


def capture(with_cuda: bool = True) -> State:
    cuda = None
    if with_cuda and torch.cuda.is_initialized():
        cuda = tensors.host_bytes(torch.cuda.get_rng_state(accelerator.device()))
    return (
        tensors.host_bytes(torch.default_generator.get_state()),
        cuda,
        _python_state.take(_python, rest=_python.gauss_next),
        _numpy_state.take(_numpy, _numpy._bit_generator),
    )


def restore(state: State) -> None:
    cpu, cuda, python, numpy = state
    torch.set_rng_state(tensors.from_bytes(cpu, "uint8", (len(cpu),)))
    if cuda is not None:
        torch.cuda.init()
        torch.cuda.set_rng_state(tensors.from_bytes(cuda, "uint8", (len(cuda),)), accelerator.device())
    random.setstate(pickle.loads(python))
    np.random.set_state(pickle.loads(numpy))
