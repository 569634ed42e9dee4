"""The pipes between a sandbox and its worker. Nothing else leads out of the process tree. CRIU rejoins them."""

import os
import threading
from contextlib import suppress
from typing import Any

import msgspec

from samestep._transport import frames

_CHUNK_BYTES = 1 << 16


class Duplex:
    def __init__(self, reader: int, writer: int, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = msgspec.msgpack.Decoder(incoming)
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        with self._send_lock, suppress(BrokenPipeError):
            _write_all(self._writer, frames.encode(message))

    def receive(self) -> Any:
        return self._decoder.decode(self._read(frames.body_length(self._read(frames.LENGTH.size))))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            more = os.read(self._reader, count - len(data))
            if not more:
                raise EOFError
            data += more
        return data


def relay(source: int, destination: int) -> None:
    """Until its end. If the destination fails, the script's next write does."""
    with suppress(OSError):
        while data := os.read(source, _CHUNK_BYTES):
            _write_all(destination, data)
    os.close(source)


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
