"""The messages on a channel's own connection. The chunks that they announce travel through gloo or NCCL."""

from msgspec import Struct

from samestep._protocol.cluster import Address
from samestep._snapshots.store import SlotLabel


class TransferMessage(Struct, tag=True):
    pass


class OpenTransfer(TransferMessage):
    """The client's first message."""

    uses_nccl: bool
    backs_up_in: int | None = None  # its generation, if it will write a backup


class Opened(TransferMessage):
    """The server's answer: how both ends build their group of two."""

    uses_nccl: bool
    name: str
    generation: int
    exchange: Address
    store: Address
    epoch: int | None = None  # of the held arena, for a backup


class Reserve(TransferMessage):
    """Asks for room in the held arena. It is answered with `Done`."""

    total_bytes: int


class Trim(TransferMessage):
    """Says that the held arena is not needed past this offset. It is answered with `Done`."""

    end: int


class WriteChunk(TransferMessage):
    """A chunk for the held arena follows."""

    offset: int
    nbytes: int


class Flush(TransferMessage):
    """Answered with `Done` once all chunks are in the held arena."""


class Done(TransferMessage):
    no_room: str = ""  # why the server could not keep the chunks


class ReadChunk(TransferMessage):
    """Asks for a chunk of the held arena."""

    offset: int
    nbytes: int


class Describe(TransferMessage):
    """Asks for the server's live units. It is answered with `Described`."""

    units: list[tuple[str, bool]]  # with its optimizer state? Under ZeRO only the owner of a parameter has that


class Described(TransferMessage):
    label: SlotLabel  # its chunks have no checksums yet


class ReadLive(TransferMessage):
    """Asks for a chunk of the described units. It is answered with `Checksum`, and the chunk."""

    number: int


class Checksum(TransferMessage):
    value: int


Request = OpenTransfer | Reserve | Trim | WriteChunk | Flush | ReadChunk | Describe | ReadLive
Answer = Opened | Done | Described | Checksum
