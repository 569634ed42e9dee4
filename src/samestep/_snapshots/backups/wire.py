"""Requests to an agent's snapshot store server. Bulk bytes follow a request or its answer, unframed."""

from msgspec import Struct

from samestep._protocol.points import Point

CHUNK_BYTES = 4 << 20
SETUP_LOG = -1  # in place of a mark's index


class Request(Struct, tag=True):
    pass


class Open(Request):
    """Comes first. From then on the server takes no write of an earlier generation."""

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
    """A whole mark or set-up log."""

    rank: int
    index: int
    point: Point
    label: bytes
    count: int
    checksum: int


class Share(Request):
    """One rank's part in one parity block: a segment of a slot."""

    rank: int
    lane: int  # its local rank: parity never mixes ranks of one node
    index: int
    point: Point
    label: bytes
    offset: int
    count: int
    applied: int = 0


class Sync(Request):
    pass


class Survey(Request):
    rank: int


class ReadCopy(Request):
    rank: int
    index: int


class ReadParity(Request):
    block: int
    offset: int
    count: int


AnyRequest = Open | Read | Write | Truncate | Copy | Share | Sync | Survey | ReadCopy | ReadParity


class Block(Struct):
    number: int
    generation: int
    shares: list[Share]


class Answer(Struct):
    count: int = 0  # of the bytes that follow
    size: int = 0
    error: str = ""
    copies: list[Copy] = []
    blocks: list[Block] = []
