"""Passes over most `progress` lines of a long log without parsing them. Earlier releases wrote one each second.

Of the `progress` lines in a row, a report's figures depend on the first, the last, and the latest time. The others
only draw its curve.
"""

from collections.abc import Iterator

import msgspec

from samestep._protocol.events import Progress

# Every other event has one of these in its name, and a search for one byte is the fastest. A miss only costs time.
_OTHER_LETTERS = (b"a", b"c", b"d")
_NUMBER_CHARACTERS = b"0123456789."
_FEWEST_BYTES = 512  # a shorter row is parsed sooner than it is thinned

_decoder = msgspec.json.Decoder(Progress, strict=False)


def thin_lines(data: bytes, spacing_bytes: int) -> Iterator[bytes]:
    """The lines of `data`. Of `progress` lines in a row: the first, the last, and one in each `spacing_bytes`."""
    start = 0
    while found := [at for at in (data.find(letter, start) for letter in _OTHER_LETTERS) if at >= 0]:
        row_end = max(start, data.rfind(b"\n", start, min(found)) + 1)
        line_end = data.find(b"\n", row_end) + 1 or len(data)
        yield from _thin_row(data[start:row_end], spacing_bytes)
        yield from data[row_end:line_end].splitlines()
        start = line_end
    yield from _thin_row(data[start:], spacing_bytes)


def _thin_row(row: bytes, spacing_bytes: int) -> list[bytes]:
    return _sample(row, spacing_bytes) or row.splitlines()


def _sample(row: bytes, spacing_bytes: int) -> list[bytes] | None:
    """None if all lines must be parsed, because one is torn or no progress, or the clock was set back."""
    if len(row) < _FEWEST_BYTES or not row.endswith(b"\n") or not _differ_only_in_numbers(row):
        return None
    starts = [row.rfind(b"\n", 0, offset) + 1 for offset in (*range(0, len(row), spacing_bytes), len(row) - 1)]
    lines = [row[start : row.index(b"\n", start)] for start in dict.fromkeys(starts)]
    try:
        times = [_decoder.decode(line).time for line in lines]
    except msgspec.DecodeError:
        return None
    return lines if times == sorted(times) else None


def _differ_only_in_numbers(lines: bytes) -> bool:
    forms = lines.translate(None, _NUMBER_CHARACTERS)
    first = forms[: forms.index(b"\n") + 1]
    return forms == first * (len(forms) // len(first))
