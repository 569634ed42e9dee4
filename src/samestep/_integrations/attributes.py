"""The state of an object that has no `state_dict()`: a framework's loop, a callback, a trainer."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from samestep._integrations import host

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_SEQUENCES = frozenset({list, tuple, set, deque})
_MAPPINGS = frozenset({dict, OrderedDict, defaultdict})
_MOST_VALUES_AT_FIRST = 4096  # more is a data set, which set-up makes again
_MOST_VALUES = 100_000


class _NotData(Exception):
    """The value holds something other than numbers, strings and tensors."""


class _TooLarge(Exception):
    pass


class Attributes:
    """Those attributes that are made of numbers, strings and tensors.

    Large tensors are carried `with_large`, left to the owner's belongings with `skips_large`, and else named as lost.
    """

    def __init__(
        self, owner: object, leave_out: Iterable[str] = (), with_large: bool = False, skips_large: bool = False
    ) -> None:
        self._skips_large = skips_large
        self._owner = owner
        self._with_large = with_large
        self._left_out = set(leave_out)
        for name, value in vars(owner).items():
            try:
                self._spend(value, _MOST_VALUES_AT_FIRST)
            except _TooLarge:
                self._left_out.add(name)
            except _NotData:
                pass

    def _spend(self, value: Any, budget: int) -> int:
        """Takes one off `budget` for each value within `value`, and returns the rest."""
        kind = type(value)
        if kind in _SEQUENCES or kind in _MAPPINGS:
            if kind is defaultdict and not isinstance(value.default_factory, type | None):
                raise _NotData
            for item in (*value, *value.values()) if kind in _MAPPINGS else value:
                budget = self._spend(item, budget)
        elif isinstance(value, torch.Tensor | np.ndarray):
            if isinstance(value, torch.nn.Parameter) or getattr(value, "is_meta", False):
                raise _NotData
            if value.nbytes > host.INLINE_BYTES and not self._with_large:
                raise _NotData if self._skips_large and torch.is_tensor(value) else _TooLarge
        elif kind not in _SCALARS and not isinstance(value, np.generic | Enum | PurePath):
            raise _NotData
        if not budget:
            raise _TooLarge
        return budget - 1

    def _is_plain(self, name: str, value: Any) -> bool:
        if name in self._left_out:
            return False
        try:
            return type(value) in _SCALARS or self._spend(value, _MOST_VALUES) >= 0
        except _TooLarge:
            self._left_out.add(name)
            _warn_of_loss(f"{type(self._owner).__name__}.{name} has grown too large to carry")
        except _NotData:
            pass
        return False

    def covered(self) -> Iterable[object]:
        return [self._owner]

    def state_dict(self) -> tuple[dict[str, Any], list[str]]:
        everything = vars(self._owner)
        plain = {name: value for name, value in everything.items() if self._is_plain(name, value)}
        return plain, [name for name in everything if name not in plain and name not in self._left_out]

    def load_state_dict(self, state: tuple[dict[str, Any], list[str]]) -> None:
        (plain, others) = state
        here = vars(self._owner)
        for name in [name for name in here.keys() - plain.keys() - set(others) if self._is_plain(name, here[name])]:
            del here[name]
        for name in plain:
            value: Any = plain[name]
            current: Any = here.get(name)
            if not self._is_plain(name, current):
                continue  # a progress bar, say, where the other had none yet
            if type(value) is type(current) and isinstance(current, list | dict):
                current.clear()  # in place, for whoever else holds it
                if isinstance(current, list):
                    current.extend(value)
                else:
                    current.update(value)
            else:
                here[name] = value


class CallbackState:
    """A callback's plain attributes, and what its `state_dict()` has. Its models are among the trainer's belongings."""

    def __init__(self, callback: Any, framework: str) -> None:
        self._callback = callback
        is_stock = type(callback).__module__.startswith(framework)
        # The framework's own keep readings of a clock that another node does not share.
        clocks = [name for name in vars(callback) if is_stock and "_time" in name]
        self._attributes = Attributes(callback, clocks, with_large=True)
        method = getattr(type(callback), "state_dict", None)
        self._has_own = bool(method and not method.__module__.startswith(framework))

    def covered(self) -> Iterable[object]:
        return [self._callback]

    def state_dict(self) -> tuple[Any, ...]:
        return self._callback.state_dict() if self._has_own else None, self._attributes.state_dict(), {}

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        own, attributes, weights = state
        if self._has_own:
            self._callback.load_state_dict(own)
        self._attributes.load_state_dict(attributes)
        for name, saved in weights.items():  # only checkpoints from before belongings have any
            model = getattr(self._callback, name, None)
            if isinstance(model, torch.nn.Module):
                model.load_state_dict(saved)
            else:
                _warn_of_loss(f"{type(self._callback).__name__}.{name} is a model that was made after training began")


def _by_class(callbacks: Iterable[Any], framework: str) -> dict[str, Any]:
    """Resuming from a checkpoint may change their order."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        if type(callback).__module__.startswith(framework) and "Progress" in name:
            continue  # a replacement's bar is a new one
        seen[name] += 1
        named[f"{name}{seen[name]}"] = callback
    return dict(sorted(named.items()))


def callback_states(callbacks: Iterable[Any], framework: str) -> dict[str, CallbackState]:
    return {name: CallbackState(callback, framework) for name, callback in _by_class(callbacks, framework).items()}


def callback_owners(callbacks: Iterable[Any], framework: str) -> dict[str, host.Owner]:
    return {name: host.Owner(callback) for name, callback in _by_class(callbacks, framework).items()}


def _warn_of_loss(what: str) -> None:
    host.warn(f"{what}, so a replacement goes on without it; keep it in a state_dict()")
