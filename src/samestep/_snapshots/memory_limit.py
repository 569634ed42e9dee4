"""How much more memory this process may take before the machine, or one of its cgroups, runs out."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_NO_LIMIT = 1 << 62  # cgroup v1 shows the largest multiple of the page size that fits in 63 bits


def available_memory() -> int:
    """In bytes. Swap does not count."""
    free: int = psutil.virtual_memory().available
    room = room_in_cgroups(Path("/"))
    return free if room is None else min(free, room)


def room_in_cgroups(root: Path) -> int | None:
    """The least that this process's cgroup or any of its parents has left, or None if none has a limit.

    A parent's limit is shared with its other children, so each limit is compared with the usage at its own level.
    Page cache counts as free. Shared memory, which holds the snapshot stores, does not: the kernel keeps it on the
    lists of anonymous pages, and can't drop it.
    """
    rooms = [_room_v2(folder) for folder in _own_and_parents(root, is_v2=True)]
    for level, folder in enumerate(_own_and_parents(root, is_v2=False)):
        if level and _number(folder / "memory.use_hierarchy") == 0:  # on old kernels, a parent may ignore its children
            break
        rooms.append(_room_v1(folder))
    return min((max(0, room) for room in rooms if room is not None), default=None)


def _room_v2(folder: Path) -> int | None:
    # Above memory.high nothing is killed, but every allocation is throttled, which stalls training.
    limit = _lowest(_number(folder / "memory.max"), _number(folder / "memory.high"))
    if limit is None:
        return None
    stat = _statistics(folder)
    reclaimable = sum(stat.get(key, 0) for key in ("active_file", "inactive_file", "slab_reclaimable"))
    return limit - max(0, (_number(folder / "memory.current") or 0) - reclaimable)


def _room_v1(folder: Path) -> int | None:
    stat = _statistics(folder)
    # The second also covers the parents that a container can't see.
    limit = _lowest(_number(folder / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit"))
    if limit is None:
        return None
    reclaimable = sum(stat.get(key, 0) for key in ("total_active_file", "total_inactive_file"))
    return limit - max(0, (_number(folder / "memory.usage_in_bytes") or 0) - reclaimable)


def _lowest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None and limit < _NO_LIMIT), default=None)


def _own_and_parents(root: Path, is_v2: bool) -> list[Path]:
    """The folders of this process's cgroup and of the parents that are mounted, innermost first."""
    own = _membership(root, is_v2)
    if own is None:
        return []
    found: list[Path] = []
    for mounted, mount_point in _mounts(root, is_v2):
        # A container's mount may begin at its own cgroup. Paths outside a cgroup namespace begin with "/..".
        if own.is_relative_to(mounted) and ".." not in (inner := own.relative_to(mounted)).parts:
            folders = [mount_point / path for path in (inner, *inner.parents)]
            if folders[0].exists() and len(folders) > len(found):  # a later mount can hide an earlier one
                found = folders
    return found


def _membership(root: Path, is_v2: bool) -> PurePosixPath | None:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if ("" if is_v2 else "memory") in controllers.split(","):
            return PurePosixPath(path)
    return None


def _mounts(root: Path, is_v2: bool) -> Iterator[tuple[str, Path]]:
    """For each mount of the hierarchy: the cgroup at its top, and where it is mounted."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ") if filesystem else ("", "")
        has_memory_v1 = kind == "cgroup" and "memory" in options.split(",")
        if kind == "cgroup2" if is_v2 else has_memory_v1:
            mounted, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield mounted, root / mount_point.lstrip("/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _statistics(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read(folder / "memory.stat").splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdigit()}


def _number(file: Path) -> int | None:
    """None if the file says "max", or is missing because the memory controller is not enabled there."""
    text = _read(file).strip()
    return int(text) if text.isdigit() else None


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
