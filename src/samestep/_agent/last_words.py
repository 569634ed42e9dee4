"""What a replacement leaves behind that says why it died."""

import os
from contextlib import suppress
from pathlib import Path

from samestep._linux import memfd_create

_MOST_BYTES = 4000
_MOST_LINES = 30


def count_oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, in this cgroup if that can be read."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError, KeyError, ValueError):
            return int(dict(map(str.split, Path(path).read_text().splitlines()))["oom_kill"])
    return 0


class LastWords:
    """A file in memory, where the worker writes its stack when it crashes or stalls."""

    def __init__(self) -> None:
        self._fd = memfd_create("samestep-last-words")
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def take(self, output_path: str | None) -> str:
        """Once the worker has exited: the end of its output, if that went to a file, and then its stack."""
        stack = os.pread(self._fd, _MOST_BYTES, 0).decode(errors="replace").partition("Extension modules:")[0].strip()
        os.close(self._fd)
        return "\n".join(filter(None, (output_path and _end_of(output_path), stack)))


def _end_of(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_BYTES))
        return "\n".join(file.read(_MOST_BYTES).decode(errors="replace").strip().splitlines()[-_MOST_LINES:])
    return ""
