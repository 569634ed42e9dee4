"""Which nodes Slurm is draining: from `sinfo`, or in a container from the copy that the batch script keeps."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from samestep._agent.schedulers.slurm.commands import call

# deploy/slurm/train.sbatch runs the same command.
_SINFO = ("sinfo", "--all", "--noheader", "--Node", "--states=drain,fail", "--format=%N %T %E")
_COPY_STALE_S = 120.0  # NFS may take a minute to show a new file


@dataclass(frozen=True)
class NodeDrain:
    is_failing: bool  # in the state FAIL: the node is expected to fail soon
    reason: str


def has_slurm_commands() -> bool:
    return shutil.which("sinfo") is not None


def ask_sinfo() -> dict[str, NodeDrain]:
    return _parse(call(*_SINFO))


def _parse(listing: str) -> dict[str, NodeDrain]:
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    return {row[0]: NodeDrain(row[1].startswith("fail"), "".join(row[2:]).strip()) for row in rows if len(row) > 1}


class SinfoCopy:
    """Its age is judged by this node's own clock, which may differ from the file server's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written_ns: int | None = None
        self._changed_at = 0.0

    def read(self) -> dict[str, NodeDrain]:
        try:
            listing = self._path.read_text(errors="replace")
            written_ns = self._path.stat().st_mtime_ns
        except FileNotFoundError:
            raise OSError(f"there is no sinfo here, and no batch script writes its output to {self._path}") from None
        if written_ns != self._written_ns:
            self._written_ns = written_ns
            self._changed_at = time.monotonic()
        elif time.monotonic() - self._changed_at > _COPY_STALE_S:
            raise OSError(f"the batch script no longer updates {self._path}")
        return _parse(listing)
