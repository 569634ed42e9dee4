"""Describes an object that was made after set-up, so that a replacement, which skips that code, can make it too."""

import marshal
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch

from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize, serialize
from samestep._snapshots.tensor_records import allocate, blank_record

_MOST_BYTES = 16 << 20


def draw(obj: object, name_of: Callable[[object], object | None], left_blank: list[torch.Tensor]) -> bytes:
    """Raises if pickle does. Lambdas and nested functions are stored by value.

    `name_of` names the objects that the replacement has already. The tensors in `left_blank` are stored without their
    contents, which the object's state brings.
    """
    blank = {tensors.local(tensor).data_ptr() for tensor in left_blank}

    def refer(part: Any) -> object | None:
        name = None if part is obj else name_of(part)
        if name is not None:
            return "known", name
        if isinstance(part, torch.Tensor) and tensors.is_dtensor(part):
            raise TypeError("it is sharded")
        if isinstance(part, torch.Tensor) and (part.data_ptr() in blank or isinstance(part, torch.nn.Parameter)):
            return _describe_tensor(part, is_blank=part.data_ptr() in blank)
        if isinstance(part, FunctionType) and "<" in part.__qualname__:
            cells = [cell.cell_contents for cell in part.__closure__ or ()]
            module = part.__globals__["__name__"]
            return "function", marshal.dumps(part.__code__), module, part.__defaults__, part.__kwdefaults__, cells
        return None

    return serialize(obj, refer, _MOST_BYTES)


def _describe_tensor(tensor: torch.Tensor, is_blank: bool) -> tuple[Any, ...]:
    strides = None if tensor.is_contiguous() else tensor.stride()
    layout = tensors.dtype_name(tensor.dtype), tuple(tensor.shape), not tensor.is_cpu
    contents = None if is_blank else tensor.detach()
    return "tensor", layout, strides, contents, isinstance(tensor, torch.nn.Parameter), tensor.requires_grad


def build(blueprint: bytes, find: Callable[[Any], object]) -> Any:
    """`find` gives the object for a name from `name_of`."""
    makers: dict[str, Callable[..., object]] = {"known": find, "tensor": _make_tensor, "function": _make_function}
    return deserialize(blueprint, lambda key: makers[key[0]](*key[1:]))


def _make_tensor(
    layout: tuple[Any, ...], strides: Any, contents: torch.Tensor | None, is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = allocate(blank_record(*layout)) if contents is None else contents
    if strides:
        tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _make_function(code: bytes, module: str, defaults: Any, keyword_defaults: Any, cells: list[Any]) -> FunctionType:
    closure = tuple(map(CellType, cells))
    function = FunctionType(marshal.loads(code), vars(sys.modules[module]), None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function
