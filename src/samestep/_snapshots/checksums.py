"""A checksum that a GPU can take at the speed of its memory, and that a CPU can check.

The bytes are read as a table of 64-bit words. Only the sums of its rows and of its columns reach the host, where they
are hashed. A change to one word changes a row's sum and a column's, and so does an exchange of two different words.
"""

import torch
import xxhash

# A prime, so that a tensor's own rows don't line up with the table's, and equal changes to a row's words never cancel.
_ROW_WORDS = 2039
ROW_BYTES = 8 * _ROW_WORDS


def padded(nbytes: int) -> int:
    """The size of the buffer that `sums` needs for that many bytes."""
    return -(-nbytes // ROW_BYTES) * ROW_BYTES


def sums(buffer: torch.Tensor, nbytes: int) -> torch.Tensor:
    """Reduces the first `nbytes` of a byte tensor on its own device, with no wait. It overwrites the padding."""
    end = padded(nbytes)
    buffer[nbytes:end].zero_()
    table = buffer[:end].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([table.sum(0), table.sum(1)]).view(torch.uint8)


def finish(sums_on_host: bytes | memoryview, nbytes: int) -> int:
    return xxhash.xxh3_64_intdigest(sums_on_host, seed=nbytes)
