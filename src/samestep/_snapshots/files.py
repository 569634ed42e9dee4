"""A memory file that is either whole or empty, whenever its writer is killed."""

import os
import struct
import weakref
from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import msgspec
import xxhash

Label = TypeVar("Label")

_SEAL = struct.Struct("<QQQ")  # where the label is, its length, its checksum
_NO_SEAL = bytes(_SEAL.size)
_FRAME = struct.Struct("<I")
BODY_START = 64


class Shrunk(OSError):
    """The file ended before a read was complete: its writer has emptied it."""


class Seal(NamedTuple):
    """What a complete file says of itself: the size of its body, and its encoded label."""

    body_bytes: int
    label: bytes


class File(Protocol):
    """A memory file on this node or on another."""

    def size(self) -> int: ...
    def read_into(self, view: memoryview, offset: int) -> None: ...
    def write(self, data: bytes | memoryview, offset: int) -> None: ...
    def truncate(self, size: int) -> None: ...


class MemoryFile:
    """A memfd. It closes with its last reference, so a thread that still copies it never meets a reused descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read_into(self, view: memoryview, offset: int) -> None:
        while len(view):
            count = os.preadv(self.fd, [view], offset)
            if not count:
                raise Shrunk("the memory file is shorter than its label says")
            view = view[count:]
            offset += count

    def write(self, data: bytes | memoryview, offset: int) -> None:
        written = os.pwrite(self.fd, data, offset) if len(data) else 0
        if written == len(data):
            return
        view = memoryview(data)[written:]
        offset += written
        while len(view):
            written = os.pwrite(self.fd, view, offset)
            view = view[written:]
            offset += written

    def truncate(self, size: int) -> None:
        os.ftruncate(self.fd, size)


def read(file: File, count: int, offset: int = 0) -> bytes:
    data = bytearray(count)
    file.read_into(memoryview(data), offset)
    return bytes(data)


def frame(body: bytes) -> bytes:
    return _FRAME.pack(len(body)) + body


def unframe(data: bytes) -> Iterator[bytes]:
    """The whole frames in `data`; a torn last one is left out."""
    offset = 0
    while offset + _FRAME.size <= len(data):
        end = offset + _FRAME.size + _FRAME.unpack_from(data, offset)[0]
        if end > len(data):
            return
        yield data[offset + _FRAME.size : end]
        offset = end


class SealedFile(Generic[Label]):
    """A file with a header (the seal), a body, and a label that describes the body.

    The header holds the label's position and checksum. A writer erases it first and writes it last, so the file reads
    as empty if the writer is killed in between.
    """

    def __init__(self, file: File, label_type: type[Label]) -> None:
        self.file = file
        self._label_type = label_type

    def unseal(self) -> None:
        self.file.write(_NO_SEAL, 0)

    def seal(self, label: Label, body_bytes: int, body_end: bytes = b"") -> None:
        """`body_end` is the part of the body that has yet to be written."""
        self._finish(label, body_bytes - len(body_end), [body_end])

    def rewrite(self, label: Label, kept_bytes: int, body_end: list[bytes]) -> None:
        """Replaces all but the start of the body."""
        self.unseal()
        self._finish(label, kept_bytes, body_end)

    def _finish(self, label: Label, kept_bytes: int, body_end: list[bytes]) -> None:
        encoded = msgspec.msgpack.encode(label)
        data = b"".join([*body_end, encoded])
        self.file.write(data, BODY_START + kept_bytes)
        label_at = BODY_START + kept_bytes + len(data) - len(encoded)
        self.file.write(_SEAL.pack(label_at, len(encoded), xxhash.xxh3_64_intdigest(encoded)), 0)

    def relabel(self, label: Label) -> None:
        """For a file with no body. The old label stays valid until the new one is."""
        old = self.sealed()
        if old is None or len(msgspec.msgpack.encode(label)) <= old.body_bytes:
            self.seal(label, 0)
        else:
            self.seal(label, old.body_bytes + len(old.label))

    def sealed(self) -> Seal | None:
        size = self.size()
        if size < BODY_START:
            return None
        try:
            offset, length, checksum = _SEAL.unpack(read(self.file, _SEAL.size))
            if not length or offset + length > size:
                return None
            encoded = read(self.file, length, offset)
        except Shrunk:
            return None
        return Seal(offset - BODY_START, encoded) if xxhash.xxh3_64_intdigest(encoded) == checksum else None

    def label(self) -> Label | None:
        seal = self.sealed()
        return msgspec.msgpack.decode(seal.label, type=self._label_type) if seal else None

    def body(self) -> bytes:
        return read(self.file, _SEAL.unpack(read(self.file, _SEAL.size))[0] - BODY_START, BODY_START)

    def size(self) -> int:
        return self.file.size()

    def clear(self) -> None:
        self.file.truncate(0)
