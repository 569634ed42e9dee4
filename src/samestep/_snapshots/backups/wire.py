"""Requests to an agent's snapshot store server. Bulk bytes follow a request or its answer, unframed."""

from msgspec import Struct

CHUNK_BYTES = 4 << 20


class Request(Struct, tag=True):
    pass


class Open(Request):
    """The first request. From then on the server refuses writes of earlier generations."""

    generation: int


class Read(Request):
    rank: int
    file: int
    offset: int
    count: int


class Write(Request):
    rank: int
    file: int
    offset: int
    count: int


class Truncate(Request):
    rank: int
    file: int
    size: int


class Copy(Request):
    """All that one of a snapshot store's small files holds: a snapshot, a slot's label or the set-up log."""

    rank: int
    file: int
    version: tuple[int, int]  # the sender's generation, and a number that rises with each copy
    label: bytes
    count: int
    checksum: int


class Sync(Request):
    """Answered when the server has handled everything before it."""


class ListCopies(Request):
    rank: int


class ReadCopy(Request):
    rank: int
    file: int


AnyRequest = Open | Read | Write | Truncate | Copy | Sync | ListCopies | ReadCopy


class Answer(Struct):
    count: int = 0  # of the bytes that follow
    size: int = 0  # of the file that was read
    error: str = ""
    copies: list[Copy] = []
