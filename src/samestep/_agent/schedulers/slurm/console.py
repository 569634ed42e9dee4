"""A task's output goes through srun, so it is lost with srun's host, and then blocks. Ours goes to files first."""

import atexit
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

_POLL_S = 0.1
_FLUSH_TIMEOUT_S = 3.0
_CHUNK_BYTES = 1 << 16


def redirect_to_files(folder: Path, node: str) -> None:
    """Sends the output of this process and its children to files, which threads copy to the console."""
    folder.mkdir(exist_ok=True)
    is_ending = threading.Event()
    echoes = []
    for fd, suffix in ((1, "out"), (2, "err")):
        path = folder / f"{node}.{suffix}"
        writer = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        reader = os.open(path, os.O_RDONLY)
        os.lseek(reader, 0, os.SEEK_END)
        echoes.append(threading.Thread(target=_echo, args=(reader, os.dup(fd), is_ending), daemon=True))
        os.dup2(writer, fd)
        os.close(writer)
        echoes[-1].start()

    @atexit.register
    def finish() -> None:
        is_ending.set()
        deadline = time.monotonic() + _FLUSH_TIMEOUT_S
        for echo in echoes:
            echo.join(max(0.0, deadline - time.monotonic()))


def _echo(reader: int, console: int, is_ending: threading.Event) -> None:
    with suppress(OSError):
        while True:
            is_last = is_ending.wait(_POLL_S)
            while data := os.read(reader, _CHUNK_BYTES):
                while data:
                    data = data[os.write(console, data) :]
            if is_last:
                return
