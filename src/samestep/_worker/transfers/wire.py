"""The messages on a channel's own connection. The chunks that they announce travel through gloo or NCCL."""

from msgspec import Struct

from samestep._protocol.cluster import Address
from samestep._snapshots.store import SlotLabel


class Message(Struct, tag=True):
    pass


class Open(Message):
    """The client's first message."""

    uses_nccl: bool
    backs_up_in: int | None = None  # its generation, if it will write a backup


class Opened(Message):
    """The server's answer: how both ends build their group of two."""

    uses_nccl: bool
    name: str
    generation: int
    exchange: Address
    store: Address
    epoch: int | None = None  # of the held arena, for a backup


class Reserve(Message):
    """Asks for room in the held arena. It is answered with `Done`."""

    total_bytes: int


class Write(Message):
    """A chunk for the held arena follows."""

    offset: int
    nbytes: int


class Flush(Message):
    """Answered with `Done` once all chunks are in the held arena."""


class Done(Message):
    no_room: str = ""  # why the server could not keep the chunks


class Read(Message):
    """Asks for a chunk of the held arena."""

    offset: int
    nbytes: int


class Describe(Message):
    """Asks for the server's live units. It is answered with `Described`."""

    units: list[tuple[str, bool]]  # with its optimizer state? Under ZeRO only the owner of a parameter has that


class Described(Message):
    label: SlotLabel  # its chunks have no checksums yet


class ReadLive(Message):
    """Asks for a chunk of the described units. It is answered with `Checksum`, and the chunk."""

    number: int


class Checksum(Message):
    value: int


Request = Open | Reserve | Write | Flush | Read | Describe | ReadLive
Answer = Opened | Done | Described | Checksum
