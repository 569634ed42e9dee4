"""Puts saved values back into the objects that the script still holds."""

import random
from collections import deque
from enum import Enum
from typing import Any

import numpy as np
import torch

from samestep._snapshots import tensors

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_LEAVES = (bool, int, float, complex, str, bytes, type(None), np.generic, np.ndarray, Enum, torch.dtype, *GENERATORS)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        return generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return getattr(generator, "bit_generator", generator).state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def is_data(value: object) -> bool:
    """Whether it is made of numbers, strings, generators, and tensors that are not parameters."""
    if isinstance(value, dict):
        return all(map(is_data, value)) and all(map(is_data, value.values()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(is_data, value))
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return isinstance(value, _LEAVES) and not isinstance(value, random.SystemRandom)


def data_fields(obj: object) -> dict[str, Any]:
    """The attributes and slots that are data."""
    slots = [name for kind in type(obj).__mro__ for name in _slots_of(kind) if hasattr(obj, name)]
    fields = getattr(obj, "__dict__", {}) | {name: getattr(obj, name) for name in slots}
    return {name: value for name, value in fields.items() if is_data(value)}


def _slots_of(kind: type) -> list[str]:
    slots = vars(kind).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if not name.startswith("__")]


def restore_fields(obj: object, fields: dict[str, Any]) -> None:
    for name, saved in fields.items():
        current = getattr(obj, name, obj)
        value = merged(current, saved)
        if value is not current:
            setattr(obj, name, value)


def restore_items(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    for key in target.keys() - state.keys():
        del target[key]
    for key, value in state.items():
        target[key] = merged(target.get(key), value)


def merged(current: Any, saved: Any) -> Any:
    """`current` with the contents of `saved`, for whoever else holds it. If it can't take them, `saved` itself."""
    if current is saved:
        return current
    if _fits(current, saved):
        tensors.assign(current, saved)
    elif type(current) is not type(saved):
        return saved
    elif isinstance(current, dict):
        restore_items(current, saved)
    elif isinstance(current, list):
        current[:] = saved
    elif isinstance(current, GENERATORS):
        set_generator_state(current, generator_state(saved))
    else:
        return saved
    return current


def _fits(target: object, value: object) -> bool:
    return (
        isinstance(target, torch.Tensor)
        and isinstance(value, torch.Tensor)
        and (target.shape, target.dtype, target.device.type) == (value.shape, value.dtype, value.device.type)
    )
