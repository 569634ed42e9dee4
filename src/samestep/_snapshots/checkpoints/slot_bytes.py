"""The only two functions through which checkpoints touch the bytes of a slot."""

from collections.abc import Iterable, Iterator

import xxhash
from msgspec import structs

from samestep._protocol.points import Point
from samestep._snapshots import slots
from samestep._snapshots.files import BODY_START
from samestep._snapshots.slots import Corrupt, Slot
from samestep._snapshots.store import SlotLabel, TensorRecord

_PIECE_BYTES = 4 << 20

Pieces = Iterable[bytes | memoryview]  # a tensor's bytes in row-major order


def read_record(slot: Slot, record: TensorRecord) -> Iterator[memoryview]:
    """Yields the record's bytes in bounded pieces. Raises Corrupt, at the latest after the last one."""
    checksum = xxhash.xxh3_64()
    for start in range(0, record.nbytes, _PIECE_BYTES):
        piece = memoryview(bytearray(min(_PIECE_BYTES, record.nbytes - start)))
        slot.file.read_into(piece, record.offset + start)
        checksum.update(piece)
        yield piece
    if checksum.intdigest() != record.checksum:
        raise Corrupt(f"the copy of {record.name} does not match its checksum")


def fill_slot(
    slot: Slot, contents: list[tuple[TensorRecord, Pieces]], extras: dict[str, bytes], point: Point, whole_after: int
) -> None:
    """Fills an empty slot, and seals it. Each record comes with the xxh3 of its bytes."""
    records = []
    offset = BODY_START
    for record, pieces in contents:
        records.append(structs.replace(record, offset=offset))
        for piece in pieces:
            slot.file.write(piece, offset)
            offset += len(piece)
    slots.seal(slot, SlotLabel(point, whole_after, records, extras))
