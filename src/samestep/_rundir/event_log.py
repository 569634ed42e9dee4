"""The event log: one JSON object a line, only ever appended to."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from samestep._protocol.errors import SamestepError
from samestep._protocol.events import FORMAT_VERSION, AnyEvent, ExactnessChanged, Inexact, LogSummary, RunStarted
from samestep._protocol.exactness import ExactnessRecord
from samestep._rundir.latest_progress import LatestProgress, read_latest_progress
from samestep._rundir.thinning import thin_lines
from samestep._text import piecewise_decoder

_decoder: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent, strict=False)  # other tools write 7.0


_BLOCK_BYTES = 1 << 16
_THINNED_FROM_BYTES = 1 << 20
_THINNED_PROGRESS_EVENTS = 4000  # about so many are left, besides those next to other events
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

    def size(self) -> int:
        return os.fstat(self._open()).st_size

    def append(self, event: AnyEvent) -> None:
        fd = self._open()
        line = msgspec.json.encode(msgspec.structs.replace(event, time=event.time or time.time())) + b"\n"
        size = self.size()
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

    Torn lines are counted and skipped. Events of a kind that this version doesn't know are skipped. With
    `thins_progress`, so are those `progress` events of a long log on which no figure of a report depends.
    """

    def __init__(self, path: Path, start: int = 0, thins_progress: bool = False) -> None:
        self._path = path
        self._offset = start
        self._thins_progress = thins_progress
        self._spacing_bytes = 0  # between the progress events that are kept; 0 for all
        self._latest_given: LatestProgress | None = None
        self._text_decoder = piecewise_decoder()
        self._unfinished_line = b""
        self.torn_lines = 0

    def read(self, is_growing: bool = False) -> Iterator[AnyEvent]:
        """The events since the last call. In a log that is growing, a line without its end is left for the next."""
        latest = read_latest_progress(self._path)  # first, so that a log which has outdated it has something newer
        for event in self._read_log(is_growing):
            if not (self._latest_given and event == self._latest_given.event):
                yield event
        if latest and latest.log_bytes == self._offset and latest != self._latest_given:
            self._latest_given = latest
            yield latest.event

    def _read_log(self, is_growing: bool) -> Iterator[AnyEvent]:
        with self._path.open("rb") as file:
            unread_bytes = os.fstat(file.fileno()).st_size - self._offset
            is_thinned = self._thins_progress and unread_bytes > _THINNED_FROM_BYTES
            self._spacing_bytes = unread_bytes // _THINNED_PROGRESS_EVENTS if is_thinned else 0
            file.seek(self._offset)
            while block := file.read(_BLOCK_BYTES) + file.readline():
                # An unfinished line is read from the file again, because NFS may show it as zeros at first.
                # A single byte is taken, because it can be the second half of a newline in UTF-16.
                finished_bytes = block.rfind(b"\n") + 1
                is_unfinished = is_growing and len(block) - finished_bytes > 1
                yield from self._parse_block(block[:finished_bytes] if is_unfinished else block)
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
        lines = thin_lines(data[:end], self._spacing_bytes) if self._spacing_bytes else data[:end].splitlines()
        return filter(None, map(self._parse_line, lines))

    def _parse_line(self, line: bytes) -> AnyEvent | None:
        line = line.strip(_PADDING)
        try:
            event = _decoder.decode(line)
        except msgspec.DecodeError as error:
            if line and not isinstance(error, msgspec.ValidationError):
                self.torn_lines += 1
            return None
        if isinstance(event, RunStarted | LogSummary) and event.format > FORMAT_VERSION:
            raise SamestepError(f"{self._path} has format {event.format}, from a newer samestep; upgrade to read it")
        return event


def fold_exactness(record: ExactnessRecord, event: AnyEvent) -> ExactnessRecord:
    """What is known after one more event. The logs of older releases have only `Inexact` events."""
    if isinstance(event, ExactnessChanged):
        return event.record
    if isinstance(event, LogSummary):  # it may have come from the lease, and be in no line of this node's log
        return event.exactness
    if isinstance(event, Inexact) and not record.inexact:
        return msgspec.structs.replace(record, inexact=(event.text,))
    return record


def read_events(path: Path) -> list[AnyEvent]:
    return list(EventReader(path).read())
