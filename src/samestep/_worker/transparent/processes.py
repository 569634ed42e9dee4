"""What /proc says of the processes in a sandbox."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from samestep._transport.addresses import name_address


def list_all() -> list[int]:
    """But for the sandbox's first process."""
    return [pid for pid in psutil.pids() if pid != 1]


def name_program(pid: int) -> str:
    with suppress(psutil.Error):
        return os.path.basename(psutil.Process(pid).exe())
    return ""


def open_files(pid: int) -> dict[int, str]:
    """With sockets, devices and deleted files, which psutil leaves out."""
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


def deleted_names_under(pid: int, folder: Path) -> set[str]:
    """Of the files there that it has mapped or open, although they have been deleted."""
    paths = list(open_files(pid).values())
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
        paths += [line.split(maxsplit=5)[-1] for line in lines]
    deleted = [path.removesuffix(" (deleted)") for path in paths if path.endswith(" (deleted)")]
    return {path.removeprefix(f"{folder}/") for path in deleted if path.startswith(f"{folder}/")}


def name_peers(pids: list[int]) -> list[str]:
    """Of their TCP connections."""
    connections = [each for each in psutil.net_connections("tcp") if each.pid in pids]
    return sorted(
        {name_address(each.raddr) for each in connections if each.raddr and each.status == psutil.CONN_ESTABLISHED}
    )
