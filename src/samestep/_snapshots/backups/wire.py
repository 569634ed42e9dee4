"""Requests to an agent's snapshot store server. Bulk bytes follow a request or its answer, unframed."""

from msgspec import Struct

from samestep._protocol.points import Point

CHUNK_BYTES = 4 << 20
SETUP_LOG = -1  # in place of a snapshot's index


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
    """A whole snapshot or set-up log."""

    rank: int
    index: int
    point: Point
    label: bytes
    count: int
    checksum: int


class Share(Request):
    """One rank's part in one parity block: a segment of a slot."""

    rank: int
    local_rank: int  # parity never mixes ranks of one node
    index: int
    point: Point
    label: bytes
    offset: int
    count: int
    applied: int = 0  # how many of its bytes the holder has put into the parity


class Sync(Request):
    """Answered when the server has handled everything before it."""


class ListBackups(Request):
    """Asks which copies and parity blocks the server holds for a rank."""

    rank: int


class ReadCopy(Request):
    rank: int
    index: int


class ReadParity(Request):
    block: int
    offset: int
    count: int


AnyRequest = Open | Read | Write | Truncate | Copy | Share | Sync | ListBackups | ReadCopy | ReadParity


class Block(Struct):
    """Describes a parity block: the XOR of its shares."""

    number: int
    generation: int
    shares: list[Share]


class Answer(Struct):
    count: int = 0  # of the bytes that follow
    size: int = 0  # of the file that was read
    error: str = ""
    copies: list[Copy] = []
    blocks: list[Block] = []
