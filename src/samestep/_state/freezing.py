"""Pickles a rank's own objects for its replacement. They travel only between processes of one job."""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import torch

from samestep import _accelerator as accelerator
from samestep._state import tensors

_SIZES = struct.Struct("<QQ")

Refer = Callable[[Any], object | None]


class TooLarge(Exception):
    pass


def _tensor(*_: object) -> None:
    """Stands in pickles for `_Thawer._tensor`. Checkpoints hold this name."""


def _reference(*_: object) -> None:
    """Stands in pickles for the caller's `resolve`. Checkpoints hold this name."""


def _dtensor(local: torch.Tensor, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)


class _Unknown(dict[Any, Any]):
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Unknown":
        return self

    append = extend = __call__


class _Freezer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Refer | None, limit_bytes: float) -> None:
        super().__init__(file, protocol=5)
        self._refer, self._limit_bytes = refer, limit_bytes
        self.packs: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])  # on the host, and on a device
        self.sizes = [0, 0]

    def reducer_override(self, obj: Any) -> Any:
        if self._refer and (key := self._refer(obj)) is not None:
            return _reference, (key,)
        if not isinstance(obj, torch.Tensor) or obj.layout != torch.strided:
            return NotImplemented
        if tensors.is_dtensor(obj):
            whole: Any = obj
            return _dtensor, (tensors.local(obj), whole.device_mesh, whole.placements, obj.shape, obj.stride())
        data, pack = tensors.local(obj), int(not obj.is_cpu)
        offset = self.sizes[pack]
        self.sizes[pack] += data.nbytes
        if sum(self.sizes) > self._limit_bytes:
            raise TooLarge
        self.packs[pack].append(data)
        return _tensor, (pack, offset, data.nbytes, tensors.dtype_name(data.dtype), tuple(data.shape))


class _Thawer(pickle.Unpickler):
    def __init__(self, blob: bytes, resolve: Callable[[Any], Any] | None, only_tensors: bool) -> None:
        skeleton_bytes, host_bytes = _SIZES.unpack_from(blob)
        body = memoryview(blob)[_SIZES.size :]
        super().__init__(io.BytesIO(body[:skeleton_bytes]))
        self._packs = body[skeleton_bytes:], body[skeleton_bytes + host_bytes :]
        self._resolve, self._only_tensors = resolve, only_tensors

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == "_tensor":
            return _unpacker(self._packs, to_device=not self._only_tensors)
        if module == __name__ and name == "_reference":
            return self._resolve
        return _Unknown if self._only_tensors else super().find_class(module, name)


def _unpacker(packs: tuple[memoryview, memoryview], to_device: bool) -> Callable[..., torch.Tensor]:
    def unpack(pack: int, offset: int, nbytes: int, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = tensors.from_bytes(packs[pack][offset : offset + nbytes], dtype, shape)
        return tensor.to(accelerator.device()) if pack and to_device else tensor

    return unpack


def freeze(value: object, refer: Refer | None = None, limit_bytes: float = float("inf")) -> bytes:
    """`refer` may give a key for an object, which is then left out; `thaw` asks for it by that key."""
    file = io.BytesIO()
    freezer = _Freezer(file, refer, limit_bytes)
    freezer.dump(value)
    if file.tell() > limit_bytes:
        raise TooLarge
    packs = [tensors.to_bytes(pack) for pack in freezer.packs if pack]
    return b"".join([_SIZES.pack(file.tell(), freezer.sizes[0]), file.getbuffer(), *packs])


class _NotPlain(Exception):
    pass


class _PlainFreezer(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:  # pickle asks about all but its own basic types
        raise _NotPlain


def freeze_if_plain(value: object) -> bytes | None:
    """As `freeze`, but quicker, for what is made of numbers, strings, lists and dicts alone."""
    file = io.BytesIO()
    try:
        _PlainFreezer(file, 5).dump(value)
    except _NotPlain:
        return None
    return _SIZES.pack(file.tell(), 0) + file.getvalue()


def try_freeze(value: object, limit_bytes: float, refer: Refer | None = None) -> bytes | None:
    try:
        return freeze(value, refer, limit_bytes)
    except Exception:  # a user's __reduce__ can raise anything
        return None


def thaw(blob: bytes, resolve: Callable[[Any], Any] | None = None, only_tensors: bool = False) -> Any:
    """With `only_tensors`, tensors stay on the host and no other class is imported or built."""
    return _Thawer(blob, resolve, only_tensors).load()
