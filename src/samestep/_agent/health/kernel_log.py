"""Xid and SXid lines, from /dev/kmsg or from what dmesg or journalctl wrote."""

import os
import re
import stat

from samestep._agent.health.readings import LogEntry, Unreadable

FALLEN_OFF_THE_BUS = 79
_LONGEST_LINE = 1 << 16
_LONGEST_TEXT = 400
# Dropping these also reads UTF-16 and skips a byte order mark: the driver writes only ASCII.
_STRAY = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\t\r\n\x1b"))
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x1b|\\x[0-9a-f]{2}")  # colours, and stray bytes as /dev/kmsg shows them
_ADDRESS = r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})"
_XID = re.compile(r"(?:NVRM: ?|nvidia-nvswitch\d+: ?)?\b(S?)Xid ?\(([^)]*)\) ?: ?(\d{1,9})\b.*", re.IGNORECASE)
_FALLEN = re.compile(r"NVRM:.*fallen off the bus.*", re.IGNORECASE)


def pci_address(text: str) -> str:
    found = re.search(_ADDRESS, text.lower())
    return f"{int(found[1], 16):04x}:{found[2]}:{found[3]}" if found else ""


def parse(data: bytes) -> list[LogEntry]:
    text = data.replace(b"\xc2\xa0", b" ").translate(None, _STRAY).decode("ascii")
    entries = []
    for raw in text.splitlines():
        line = " ".join(_ESCAPES.sub("", raw).split())
        if found := _XID.search(line):
            entries.append(LogEntry(bool(found[1]), int(found[3]), pci_address(found[2]), found[0][:_LONGEST_TEXT]))
        elif found := _FALLEN.search(line):
            entries.append(LogEntry(False, FALLEN_OFF_THE_BUS, pci_address(found[0]), found[0][:_LONGEST_TEXT]))
    return entries


class KernelLog:
    def __init__(self, path: str, is_following: bool) -> None:
        """To follow a log is to skip what it holds now, and to wait for each line's end."""
        self._path, self._is_following = path, is_following
        self._fd: int | None = None
        self._rest = b""
        self._has_looked = False

    def _open(self) -> int:
        is_first, self._has_looked = not self._has_looked, True
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        mode = os.fstat(fd).st_mode
        if not self._is_following:
            os.set_blocking(fd, not stat.S_ISCHR(mode))  # a pipe from dmesg is read to its end
        elif not stat.S_ISFIFO(mode) and (is_first or stat.S_ISCHR(mode)):
            os.lseek(fd, 0, os.SEEK_END)
        return fd

    def read(self) -> list[LogEntry]:
        try:
            self._fd = self._open() if self._fd is None else self._fd
            entries = self._drain(self._fd)
            if self._is_following and self._is_rotated(self._fd):
                os.close(self._fd)
                self._fd, self._rest = None, b""
            return entries
        except OSError as error:
            self._has_looked &= self._fd is not None or isinstance(error, FileNotFoundError)
            raise Unreadable(f"the kernel log ({self._path}: {error.strerror})") from None

    def _drain(self, fd: int) -> list[LogEntry]:
        entries = []
        while True:
            try:
                block = os.read(fd, _LONGEST_LINE)
            except BrokenPipeError:  # /dev/kmsg has overwritten records that we had yet to read
                continue
            except BlockingIOError:
                block = b""
            data = self._rest + block
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if block or self._is_following else len(data)
            entries += parse(data[:end])
            self._rest = data[end:][-_LONGEST_LINE:]
            if not block:
                return entries

    def _is_rotated(self, fd: int) -> bool:
        ours = os.fstat(fd)
        if not (stat.S_ISREG(ours.st_mode) and os.path.exists(self._path)):
            return False
        return os.stat(self._path).st_ino != ours.st_ino or ours.st_size < os.lseek(fd, 0, os.SEEK_CUR)
