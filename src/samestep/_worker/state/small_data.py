"""Random generators and small plain data as bytes that can be compared, and put back in place."""

import io
import pickle
import random
from collections import deque
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from samestep._snapshots import tensors
from samestep._worker.state import rng

MOST_ELEMENTS = 4096
MOST_BYTES = 64 << 10

SCALARS = (int, float, str, bytes, type(None), np.generic, range, PurePath)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)


def is_generator(value: object) -> bool:
    """One of its own: the global ones are carried in any case, and the system's has no state."""
    kind = type(value)
    return issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom) and not rng.is_global(value)


def is_scalar(value: object) -> bool:
    return issubclass(type(value), SCALARS)


def _is_small(value: Any) -> bool:
    found = [value]
    for each in found:
        if issubclass(type(each), _CONTAINERS):
            if len(found) + len(each) > MOST_ELEMENTS or getattr(each, "default_factory", None) not in (
                None,
                int,
                list,
            ):
                return False
            found += [*each, *each.values()] if isinstance(each, dict) else each
        elif not is_scalar(each) or (isinstance(each, str | bytes) and len(each) > MOST_BYTES):
            return False
    return True


def _describe(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if is_generator(value):
        if isinstance(value, torch.Generator):
            return "torch", value.get_state().numpy().tobytes(), value.device.type
        if isinstance(value, random.Random):
            return "python", value.getstate()
        if isinstance(value, np.random.RandomState):
            return "legacy", value.get_state(legacy=False)
        return ("numpy", value.bit_generator.state) if isinstance(value, np.random.Generator) else ("bits", value.state)
    if kind is torch.Tensor:
        if not value.is_cpu or value.layout != torch.strided or value.nbytes > MOST_BYTES:
            return None
        return "tensor", bytes(tensors.to_bytes([value.detach()])), tensors.dtype_name(value.dtype), tuple(value.shape)
    if kind is np.ndarray:
        return None if value.dtype.hasobject or value.nbytes > MOST_BYTES else ("plain", value)
    return ("plain", value) if _is_small(value) else None


def encode(value: object) -> bytes | None:
    """None for anything else. Equal values give equal bytes."""
    description = _describe(value)
    if description is None:
        return None
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # no references, which depend on the identity of equal parts
    try:
        pickler.dump(description)
    except Exception:  # a subclass that is local to a function
        return None
    return file.getvalue() if file.tell() <= MOST_BYTES + 1024 else None


def decode(blob: bytes, into: Any = None) -> Any:
    """Fills `into` and returns it if it is of the same kind, and makes a new value if it is not."""
    kind, state, *details = pickle.loads(blob)
    if kind == "plain":
        return _fill(into, state)
    if kind == "tensor":
        return _fill(into, tensors.from_bytes(state, details[0], details[1]).clone())
    return _set_generator(into if is_generator(into) else None, kind, state, details)


def _set_generator(generator: Any, kind: str, state: Any, details: list[Any]) -> Any:
    if kind == "torch":
        generator = generator if isinstance(generator, torch.Generator) else torch.Generator(details[0])
        return generator.set_state(tensors.from_bytes(state, "uint8", (len(state),)))
    if kind == "python":
        generator = generator if isinstance(generator, random.Random) else random.Random()
        generator.setstate(state)
        return generator
    if kind == "legacy":
        generator = generator if isinstance(generator, np.random.RandomState) else np.random.RandomState()
        generator.set_state(state)
        return generator
    bits = getattr(generator, "bit_generator", generator)
    if type(bits).__name__ != state["bit_generator"]:
        bits = getattr(np.random, state["bit_generator"])()
        generator = np.random.Generator(bits) if kind == "numpy" else bits
    bits.state = state
    return generator


def _fill(old: Any, new: Any) -> Any:
    if type(old) is not type(new):
        return new
    if isinstance(old, torch.Tensor | np.ndarray):
        is_writable = not old.requires_grad if isinstance(old, torch.Tensor) else old.flags.writeable
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not is_writable:
            return new
        old[...] = new
    elif isinstance(old, list | deque):
        old.clear()
        old.extend(new)
    elif isinstance(old, dict | set):
        old.clear()
        old.update(new)
    else:
        return new
    return old
