"""Named semaphores and shared memory. CRIU expects to find their files in /dev/shm, which no two hosts share."""

import fcntl
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path

from msgspec import Struct

from samestep._agent.criu.criu import IMAGES
from samestep._protocol.errors import SamestepError
from samestep._worker.transparent import processes

_SHM = Path("/dev/shm")
_REMAP = "link_remap."  # CRIU's link to a file that was opened under a name that is gone, as each new semaphore was
# The prefixes used by glibc, torch, multiprocessing and OpenMP.
# Any other file there may be another program's too, and stays.
_PRIVATE_PREFIXES = ("sem.", "torch_", "psm_", "__KMP_REGISTERED_LIB_")


class Files(Struct):
    filesystem: str  # tells one /dev/shm from another
    names: dict[int, list[str]]  # by inode
    remaps: dict[int, list[str]] = {}
    deleted: set[str] = set()  # the names of files that are still in use


def _filesystem_id() -> str:
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()}{_SHM.stat().st_dev}"


def _find(prefixes: str | tuple[str, ...]) -> dict[int, list[str]]:
    used = {inode for pid in processes.list_all() for inode in processes.inodes_under(pid, _SHM)}
    found = defaultdict(list)
    for entry in os.scandir(_SHM):
        if entry.name.startswith(prefixes) and entry.inode() in used:
            found[entry.inode()].append(entry.name)
    return found


@contextmanager
def _host_lock() -> Iterator[None]:
    """Two runs of CRIU on one host would choose the same names for their links."""
    folder = os.open(_SHM, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _unlink(names: dict[int, list[str]]) -> None:
    for name in chain.from_iterable(names.values()):
        (_SHM / name).unlink(missing_ok=True)


@contextmanager
def packing() -> Iterator[Files]:
    """Wraps a dump, and adds the tree's files to the images."""
    if "torch_shm_manager" in map(processes.name_program, processes.list_all()):
        # A batch on its way is then a file that no process has open, and can't be told from another rank's.
        raise SamestepError("it shares tensors by torch's file_system strategy; use the default, file_descriptor")
    files = Files(_filesystem_id(), {})
    with _host_lock() if _find("sem.") else nullcontext():
        try:
            yield files
        finally:
            files.remaps = _find(_REMAP)
            files.names = _find(_PRIVATE_PREFIXES)
            _unlink(files.remaps)
    files.deleted = {name for pid in processes.list_all() for name in processes.deleted_names_under(pid, _SHM)}
    for inode, (name, *_) in files.names.items():
        shutil.copy(_SHM / name, IMAGES / f"shm-{inode}")


@contextmanager
def unpacking(files: Files) -> Iterator[None]:
    """Wraps a restore, and first creates the files that CRIU expects."""
    with _host_lock() if files.remaps else nullcontext():
        try:
            if files.filesystem != _filesystem_id():
                _unlink(files.names)  # left from when the rank last ran on this host
                for inode, (name, *others) in files.names.items():
                    with open(_SHM / name, "xb", opener=_open_private) as file:
                        file.write((IMAGES / f"shm-{inode}").read_bytes())
                    for other in others:
                        os.link(_SHM / name, _SHM / other)
            _unlink(files.remaps)
            _remove_ghosts(files.deleted)
            for inode in files.remaps.keys() & files.names.keys():
                for remap in files.remaps[inode]:
                    os.link(_SHM / files.names[inode][0], _SHM / remap)
            yield
        finally:
            _unlink(files.remaps)


def _remove_ghosts(deleted: set[str]) -> None:
    """CRIU makes each deleted file again as NAME.cr.ID.ghost, and fails if a restore that was killed has left that."""
    for path in _SHM.glob("*.cr.*.ghost"):
        if path.name.rpartition(".cr.")[0] in deleted:
            path.unlink(missing_ok=True)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
