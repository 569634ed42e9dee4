"""The event log: one JSON object a line, only ever appended to."""

import codecs
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from samestep._protocol.errors import SamestepError
from samestep._protocol.events import FORMAT_VERSION, AnyEvent, RunStarted

_decoder: msgspec.json.Decoder[AnyEvent] = msgspec.json.Decoder(AnyEvent, strict=False)  # other tools write 7.0


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)

    def append(self, event: AnyEvent) -> None:
        line = msgspec.json.encode(msgspec.structs.replace(event, time=event.time or time.time())) + b"\n"
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":
            line = b"\n" + line  # a crash or a full disk tore the last line: keep this one apart from it
        os.write(self._fd, line)

    def close(self) -> None:
        os.close(self._fd)


class EventReader:
    """Follows a log. Torn lines and kinds of event that this version doesn't know are passed over."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.torn_lines = 0

    def read(self, is_growing: bool = False) -> Iterator[AnyEvent]:
        """The events since the last call. In a log that is growing, a line without its end is left for the next."""
        with self._path.open("rb") as file:
            lines: Iterable[bytes] = file
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                lines = self._path.read_text("utf-16", errors="replace").encode().splitlines(keepends=True)
            file.seek(self._offset)
            for chunk in lines:
                if is_growing and not chunk.endswith(b"\n"):
                    return
                self._offset += len(chunk)
                yield from filter(None, map(self._decode, chunk.removeprefix(codecs.BOM_UTF8).splitlines()))

    def _decode(self, line: bytes) -> AnyEvent | None:
        try:
            event = _decoder.decode(line := line.strip(b"\0\x1a \t"))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.torn_lines += bool(line) and not isinstance(error, msgspec.ValidationError)
            return None
        if isinstance(event, RunStarted) and event.format > FORMAT_VERSION:
            raise SamestepError(f"{self._path} has format {event.format}, from a newer samestep; upgrade to read it")
        return event


def read_events(path: Path) -> list[AnyEvent]:
    return list(EventReader(path).read())
