"""Xid and SXid lines, from /dev/kmsg or from what dmesg or journalctl wrote."""

import os
import re
import stat

from samestep._agent.health.readings import SourceUnavailable, XidEntry

FALLEN_OFF_THE_BUS = 79
_LONGEST_LINE = 1 << 16
_LONGEST_TEXT = 400
# The driver writes only ASCII, so all else is dropped. A log is read in pieces, and often from its middle, where no
# decoder could tell its encoding; this reads UTF-16 there too.
_STRAY = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\t\r\n\x1b"))
_ESCAPES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x1b|\\x[0-9a-f]{2}")  # colours, and stray bytes as /dev/kmsg shows them
_ADDRESS = r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})"
_XID = re.compile(r"(?:NVRM: ?|nvidia-nvswitch\d+: ?)?\b(S?)Xid ?\(([^)]*)\) ?: ?(\d{1,9})\b.*", re.IGNORECASE)
_PID = re.compile(r"\bpid=(\d{1,9})\b")
_FALLEN = re.compile(r"NVRM:.*fallen off the bus.*", re.IGNORECASE)


def pci_address(text: str) -> str:
    found = re.search(_ADDRESS, text.lower())
    return f"{int(found[1], 16):04x}:{found[2]}:{found[3]}" if found else ""


def parse(data: bytes) -> list[XidEntry]:
    text = data.replace(b"\xc2\xa0", b" ").translate(None, _STRAY).decode("ascii")
    entries = []
    for raw in text.splitlines():
        line = " ".join(_ESCAPES.sub("", raw).split())
        xid = _XID.search(line)
        fallen = _FALLEN.search(line)
        if xid:
            entries.append(_entry(bool(xid[1]), int(xid[3]), pci_address(xid[2]), xid[0]))
        elif fallen:
            entries.append(_entry(False, FALLEN_OFF_THE_BUS, pci_address(fallen[0]), fallen[0]))
    return entries


def _entry(is_switch: bool, code: int, address: str, line: str) -> XidEntry:
    text = line[:_LONGEST_TEXT]
    return XidEntry(is_switch, code, address, text, tuple(map(int, _PID.findall(text))))


class KernelLog:
    """Each `read` returns the entries since the last. It survives rotation and lines that are half written."""

    def __init__(self, path: str, is_following: bool) -> None:
        """To follow a log is to skip what it holds now, and to wait for each line's end."""
        self._path = path
        self._is_following = is_following
        self._fd: int | None = None
        self._rest = b""
        self._has_looked = False

    def _open(self) -> int:
        is_first = not self._has_looked
        self._has_looked = True
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        mode = os.fstat(fd).st_mode
        if not self._is_following:
            os.set_blocking(fd, not stat.S_ISCHR(mode))  # a pipe from dmesg is read to its end
        elif not stat.S_ISFIFO(mode) and (is_first or stat.S_ISCHR(mode)):
            os.lseek(fd, 0, os.SEEK_END)
        return fd

    def read(self) -> list[XidEntry]:
        try:
            if self._fd is None:
                self._fd = self._open()
            entries = self._drain(self._fd)
            if self._is_following and self._is_rotated(self._fd):
                os.close(self._fd)
                self._fd = None
                self._rest = b""
            return entries
        except OSError as error:
            if self._fd is None and not isinstance(error, FileNotFoundError):
                self._has_looked = False  # the log exists, so its past is still to be skipped once it can be opened
            raise SourceUnavailable(f"the kernel log ({self._path}: {error.strerror})") from None

    def _drain(self, fd: int) -> list[XidEntry]:
        entries = []
        while True:
            try:
                block = os.read(fd, _LONGEST_LINE)
            except BrokenPipeError:  # /dev/kmsg has overwritten records that we had yet to read
                continue
            except BlockingIOError:
                block = b""
            data = self._rest + block
            end = len(data)
            if block or self._is_following:  # the last line may be unfinished
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            entries += parse(data[:end])
            self._rest = data[end:][-_LONGEST_LINE:]
            if not block:
                return entries

    def _is_rotated(self, fd: int) -> bool:
        ours = os.fstat(fd)
        if not (stat.S_ISREG(ours.st_mode) and os.path.exists(self._path)):
            return False
        return os.stat(self._path).st_ino != ours.st_ino or ours.st_size < os.lseek(fd, 0, os.SEEK_CUR)
