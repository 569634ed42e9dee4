"""What /proc says of the processes in a cell."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from samestep._protocol.cluster import Address
from samestep._transport.addresses import name_address

_TCP_ESTABLISHED = "01"


def list_all() -> list[int]:
    """But for the cell's first process."""
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")


def name_program(pid: int) -> str:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return ""


def open_files(pid: int) -> dict[int, str]:
    found = {}
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found[int(fd)] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return found


def inodes_under(pid: int, folder: Path) -> set[int]:
    """Of the files there that it has mapped or open."""
    inodes: set[int] = set()
    with suppress(OSError):
        rows = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()]
        inodes.update(int(row[4]) for row in rows if row[-1].startswith(f"{folder}/"))
    for fd, path in open_files(pid).items():
        with suppress(OSError):
            inodes.update([os.stat(f"/proc/{pid}/fd/{fd}").st_ino] if path.startswith(f"{folder}/") else [])
    return inodes


def name_peers(pids: list[int]) -> list[str]:
    """Of their TCP connections."""
    theirs = {path for pid in pids for path in open_files(pid).values()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    peers = [row[2] for row in rows if row[3] == _TCP_ESTABLISHED and f"socket:[{row[9]}]" in theirs]
    return sorted({name_address(_parse_address(peer)) for peer in peers})


def _parse_address(text: str) -> Address:
    host, port = text.split(":")
    packed = b"".join(struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed), int(port, 16)
