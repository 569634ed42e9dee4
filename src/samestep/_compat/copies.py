"""Sees the copies that `copy.deepcopy` makes of a model's parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Parameter


@contextmanager
def watching_copies(on_copy: Callable[[Parameter, Parameter], None]) -> Iterator[None]:
    """`on_copy` gets the original and its copy."""
    native: Any = Parameter.__deepcopy__

    def deepcopy(self: Parameter, memo: Any) -> Any:
        copy = native(self, memo)
        on_copy(self, copy)
        return copy

    Parameter.__deepcopy__ = deepcopy  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        Parameter.__deepcopy__ = native  # type: ignore[method-assign]
