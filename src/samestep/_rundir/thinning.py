"""Passes over most `progress` lines of a long log without parsing them. Earlier releases wrote one each second.

Of the `progress` lines in a row, a report's figures depend on the first, the last, and the latest time. The others
only draw its curve.
"""

import re
from collections.abc import Iterator

import msgspec

from samestep._protocol.events import Progress

_BEFORE_ANOTHER_EVENT = re.compile(rb'\n(?!\{"event": ?"progress",)')
_NUMBER_CHARACTERS = b"0123456789."
_FEWEST_BYTES = 512  # a shorter row is parsed sooner than it is thinned

_decoder = msgspec.json.Decoder(Progress, strict=False)


def thin_lines(data: bytes, spacing_bytes: int) -> Iterator[bytes]:
    """The lines of `data`. Of `progress` lines in a row: the first, the last, and one in each `spacing_bytes`."""
    start = 0
    for match in _BEFORE_ANOTHER_EVENT.finditer(data):
        # One line of any kind, and then only lines that begin like progress.
        row_start = data.index(b"\n", start) + 1
        yield from data[start:row_start].splitlines()
        row = data[row_start : match.end()]
        yield from _sample(row, spacing_bytes) or row.splitlines()
        start = match.end()
    yield from data[start:].splitlines()


def _sample(row: bytes, spacing_bytes: int) -> list[bytes] | None:
    """None if all lines must be parsed, because one is torn or the clock was set back among them."""
    if len(row) < _FEWEST_BYTES or not _differ_only_in_numbers(row):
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
