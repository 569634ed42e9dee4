"""Pickles a rank's own objects for its replacement. They travel only between processes of one job.

The result is two sizes, a pickle, the bytes of the host tensors, and those of the device tensors. Checkpoints hold it,
so this layout must not change.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import format1, stored_names, tensors
from samestep._snapshots.device_reads import DeviceReads, Later

_SIZES = struct.Struct("<QQ")

Refer = Callable[[Any], object | None]


class TooLarge(Exception):
    """The value needs more than `limit_bytes`."""


class _Placeholder(dict[Any, Any]):
    """Stands for any class when only tensors are wanted. It accepts whatever pickle does to it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Placeholder":
        return self

    append = extend = __call__


class _Serializer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Refer | None, limit_bytes: float) -> None:
        super().__init__(file, protocol=5)
        self._refer = refer
        self._limit_bytes = limit_bytes
        self.packs: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])  # on the host, and on a device
        self.sizes = [0, 0]

    def reducer_override(self, obj: Any) -> Any:
        key = self._refer(obj) if self._refer else None
        if key is not None:
            return stored_names.reference, (key,)
        if not isinstance(obj, torch.Tensor) or obj.layout != torch.strided:
            return NotImplemented
        if tensors.is_dtensor(obj):
            whole: Any = obj
            return stored_names.dtensor, (
                tensors.local(obj),
                whole.device_mesh,
                whole.placements,
                obj.shape,
                obj.stride(),
            )
        data = tensors.local(obj)
        pack = int(not obj.is_cpu)
        offset = self.sizes[pack]
        self.sizes[pack] += data.nbytes
        if sum(self.sizes) > self._limit_bytes:
            raise TooLarge
        self.packs[pack].append(data)
        return stored_names.tensor, (pack, offset, data.nbytes, tensors.dtype_name(data.dtype), tuple(data.shape))


class _Deserializer(pickle.Unpickler):
    def __init__(self, blob: bytes, resolve: Callable[[Any], Any] | None, only_tensors: bool) -> None:
        pickle_bytes, host_bytes = _SIZES.unpack_from(blob)
        body = memoryview(blob)[_SIZES.size :]
        super().__init__(io.BytesIO(body[:pickle_bytes]))
        self._packs = body[pickle_bytes:], body[pickle_bytes + host_bytes :]
        self._resolve = resolve
        self._only_tensors = only_tensors

    def find_class(self, module: str, name: str) -> Any:
        module, name = format1.pickled_name(module, name)
        if module == stored_names.__name__ and name == "tensor":
            return _unpacker(self._packs, to_device=not self._only_tensors)
        if module == stored_names.__name__ and name == "reference":
            return self._resolve
        return _Placeholder if self._only_tensors else super().find_class(module, name)


def _unpacker(packs: tuple[memoryview, memoryview], to_device: bool) -> Callable[..., torch.Tensor]:
    def unpack(pack: int, offset: int, nbytes: int, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = tensors.from_bytes(packs[pack][offset : offset + nbytes], dtype, shape)
        return tensor.to(accelerator.device()) if pack and to_device else tensor

    return unpack


def serialize(value: object, refer: Refer | None = None, limit_bytes: float = float("inf")) -> bytes:
    """`refer` may give a key for an object, which is then left out; `deserialize` asks for it by that key."""
    return serialize_later(value, DeviceReads(), refer, limit_bytes)()


def serialize_later(
    value: object, reads: DeviceReads, refer: Refer | None = None, limit_bytes: float = float("inf")
) -> Later[bytes]:
    """Takes the value as it is now, but leaves the wait for its device tensors to `reads`."""
    pickled, on_host, on_device = take_apart(value, refer, limit_bytes)
    head = pickled + tensors.to_bytes(on_host) if on_host else pickled
    if not on_device:
        return lambda: head
    tail = reads.add(on_device)
    return lambda: head + tail()


def take_apart(
    value: object, refer: Refer | None, limit_bytes: float = float("inf")
) -> tuple[bytes, list[torch.Tensor], list[torch.Tensor]]:
    """The sizes with the pickle, and the tensors whose bytes must follow: those on the host, and those on a device."""
    file = io.BytesIO()
    serializer = _Serializer(file, refer, limit_bytes)
    serializer.dump(value)
    if file.tell() > limit_bytes:
        raise TooLarge
    return _SIZES.pack(file.tell(), serializer.sizes[0]) + file.getvalue(), *serializer.packs


class _NeedsFullSerializer(Exception):
    """The value holds more than pickle's basic types."""


class _PlainSerializer(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:  # pickle asks about all but its own basic types
        raise _NeedsFullSerializer


def serialize_if_plain(value: object) -> bytes | None:
    """As `serialize`, but quicker, for what is made of numbers, strings, lists and dicts alone."""
    file = io.BytesIO()
    try:
        _PlainSerializer(file, 5).dump(value)
    except _NeedsFullSerializer:
        return None
    return _SIZES.pack(file.tell(), 0) + file.getvalue()


def try_serialize(value: object, limit_bytes: float, refer: Refer | None = None) -> bytes | None:
    try:
        return serialize(value, refer, limit_bytes)
    except Exception:  # a user's __reduce__ can raise anything
        return None


def try_serialize_later(
    value: object, reads: DeviceReads, limit_bytes: float, refer: Refer | None = None
) -> Later[bytes] | None:
    try:
        return serialize_later(value, reads, refer, limit_bytes)
    except Exception:
        return None


def deserialize(blob: bytes, resolve: Callable[[Any], Any] | None = None, only_tensors: bool = False) -> Any:
    """With `only_tensors`, tensors stay on the host and no other class is imported or built."""
    return _Deserializer(blob, resolve, only_tensors).load()
