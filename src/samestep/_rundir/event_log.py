"""The event log: one JSON object a line, only ever appended to."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path

import msgspec

from samestep._protocol.errors import SamestepError
from samestep._protocol.events import FORMAT_VERSION, AnyEvent, ExactnessChanged, Inexact, RunStarted
from samestep._protocol.exactness import ExactnessRecord
from samestep._text import piecewise_decoder

_decoder: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent, strict=False)  # other tools write 7.0


_BLOCK_BYTES = 1 << 16
_PADDING = b"\0\x1a \t"  # what a crash or a copy leaves around a line


class EventWriter:
    """Appends each event with one write, so that a reader sees whole lines or one unfinished last line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None
        with suppress(OSError):  # each `append` tries again, and raises
            self._open()

    def _open(self) -> int:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        return self._fd

    def append(self, event: AnyEvent) -> None:
        fd = self._open()
        line = msgspec.json.encode(msgspec.structs.replace(event, time=event.time or time.time())) + b"\n"
        size = os.fstat(fd).st_size
        if size and os.pread(fd, 1, size - 1) != b"\n":
            line = b"\n" + line  # a crash or a full disk tore the last line: keep this one apart from it
        os.write(fd, line)

    def close(self) -> None:
        if self._fd is not None:
            with suppress(OSError):  # NFS reports a full disk here too
                os.close(self._fd)
            self._fd = None


class EventReader:
    """Follows a log, in bounded memory however long the log is.

    Torn lines are counted and skipped. Events of a kind that this version doesn't know are skipped.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._text_decoder = piecewise_decoder()
        self._unfinished_line = b""
        self.torn_lines = 0

    def read(self, is_growing: bool = False) -> Iterator[AnyEvent]:
        """The events since the last call. In a log that is growing, a line without its end is left for the next."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while lines := file.readlines(_BLOCK_BYTES):
                # An unfinished line is read from the file again, because NFS may show it as zeros at first.
                # A single byte is taken, because it can be the second half of a newline in UTF-16.
                is_unfinished = is_growing and len(lines[-1]) > 1 and not lines[-1].endswith(b"\n")
                yield from self._parse_block(b"".join(lines[:-1] if is_unfinished else lines))
                if is_unfinished:
                    return
        if not is_growing:
            yield from self._parse_block(b"", is_last=True)

    def _parse_block(self, block: bytes, is_last: bool = False) -> Iterator[AnyEvent]:
        self._offset += len(block)
        text: str = self._text_decoder.decode(block, is_last)
        text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff")  # logs that were joined each have a BOM
        data = self._unfinished_line + text.encode()
        end = len(data) if is_last else data.rfind(b"\n") + 1
        self._unfinished_line = data[end:]
        return filter(None, map(self._parse_line, data[:end].splitlines()))

    def _parse_line(self, line: bytes) -> AnyEvent | None:
        line = line.strip(_PADDING)
        try:
            event = _decoder.decode(line)
        except msgspec.DecodeError as error:
            if line and not isinstance(error, msgspec.ValidationError):
                self.torn_lines += 1
            return None
        if isinstance(event, RunStarted) and event.format > FORMAT_VERSION:
            raise SamestepError(f"{self._path} has format {event.format}, from a newer samestep; upgrade to read it")
        return event


def fold_exactness(record: ExactnessRecord, event: AnyEvent) -> ExactnessRecord:
    """What is known after one more event. The logs of older releases have only `Inexact` events."""
    if isinstance(event, ExactnessChanged):
        return event.record
    if isinstance(event, Inexact) and not record.inexact:
        return msgspec.structs.replace(record, inexact=(event.text,))
    return record


def exactness_of(events: Iterable[AnyEvent]) -> ExactnessRecord:
    return reduce(fold_exactness, events, ExactnessRecord())


def read_events(path: Path) -> list[AnyEvent]:
    return list(EventReader(path).read())
