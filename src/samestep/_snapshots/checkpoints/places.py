"""The places where a job's checkpoints may be, in the order in which a final save tries them."""

import hashlib
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from samestep._protocol.urls import scrub
from samestep._snapshots.checkpoints.directory import CheckpointDirectory, open_directory, order_of


def list_places(checkpoint_dir: str | None, in_run_directory: Path) -> tuple[str, ...]:
    """The last is on this node's own disk. Its name follows from the others, so that the same command finds it."""
    places = tuple(dict.fromkeys([checkpoint_dir or str(in_run_directory), str(in_run_directory)]))
    name = hashlib.sha256(os.fsencode("\0".join(places))).hexdigest()[:16]
    temporary = Path(os.environ.get("TMPDIR") or "/var/tmp").absolute()
    return (*places, str(temporary / f"samestep-{os.getuid()}" / name))


def _is_private(folder: Path) -> bool:
    """A resume unpickles what it finds, so no other user may be able to put a checkpoint there."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022


def open_for_saving(places: Sequence[str], place: int) -> CheckpointDirectory:
    if place == len(places) - 1:
        parent = Path(places[place]).parent
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(parent):
            raise PermissionError(f"other users can write to {parent}")
    return open_directory(places[place])


def find_checkpoints(places: Sequence[str]) -> list[tuple[int, str]]:
    """The place and name of each, the newest first."""
    trusted = places if _is_private(Path(places[-1]).parent) else places[:-1]
    found = [(place, name) for place, location in enumerate(trusted) for name in open_directory(location).checkpoints()]
    return sorted(found, key=lambda pair: -order_of(pair[1])[0])


def newest_step(places: Sequence[str]) -> int | None:
    return next((order_of(name)[0] for _, name in find_checkpoints(places)), None)


def clear_last_place(places: Sequence[str]) -> None:
    """Once it is out of date. A new run with the same command would otherwise resume from it."""
    if _is_private(Path(places[-1]).parent):
        shutil.rmtree(places[-1], ignore_errors=True)


def describe_error(error: BaseException, places: Sequence[str]) -> str:
    text = str(error) if isinstance(error, OSError) and str(error) else f"{type(error).__name__}: {error}"
    return scrub(text, places[0]).partition("\n")[0]
