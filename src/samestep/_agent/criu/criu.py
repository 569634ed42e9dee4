"""Dumps and restores a process tree. CRIU runs inside the sandbox, where it sees no namespace but that of time."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from samestep._protocol.errors import SamestepError
from samestep._worker.transparent.namespaces import PRIVATE

IMAGES = PRIVATE / "images"
LONGEST_RUN_S = 600.0
_LOG = PRIVATE / "criu.log"
_ERROR = re.compile(r"Error \([^)]*\): (?!rlimit: )(.*)")  # it goes on after failing to raise its own limits


class Failed(SamestepError):
    def __init__(self, action: str, status: int, criu_error: str) -> None:
        super().__init__(f"criu {action} failed: {criu_error or f'status {status}'}")
        self.criu_error = criu_error  # in CRIU's own words


def find() -> str | None:
    found = shutil.which(os.environ.get("SAMESTEP_CRIU") or "criu")
    return found and os.path.abspath(found)


def clear_images() -> None:
    shutil.rmtree(IMAGES, ignore_errors=True)
    IMAGES.mkdir()


def dump(pid: int) -> None:
    """Leaves the tree stopped, or running if it fails."""
    clear_images()
    # What is deleted but still open goes into the image: a DataLoader's batches and semaphores.
    _run("dump", ["--tree", str(pid), "--ghost-limit", "1024G", "--link-remap"])


def restore(pipes: Mapping[int, int]) -> None:
    """Leaves the tree stopped. `pipes` gives a descriptor for the inode of each pipe that led out of it."""
    inherited = [f"--inherit-fd=fd[{fd}]:pipe:[{inode}]" for inode, fd in pipes.items()]
    _run("restore", ["--restore-detached", "--skip-file-rwx-check", *inherited], list(pipes.values()))
    clear_images()


def _run(action: str, options: list[str], fds: Sequence[int] = ()) -> None:
    command = [find() or "criu", action, *options, "--images-dir", str(IMAGES), "--log-file", str(_LOG)]
    # No plugins, since we drive cuda-checkpoint ourselves. The cgroups are the new node's to choose.
    command += ["--libdir", str(IMAGES), "--manage-cgroups=ignore", "--cpu-cap=fpu,ins", "--leave-stopped"]
    _LOG.write_text("")
    with _LOG.open("a") as log:
        try:
            status = subprocess.call(command, stdout=log, stderr=log, pass_fds=fds, timeout=LONGEST_RUN_S)
        except subprocess.TimeoutExpired:
            raise SamestepError(f"criu {action} took more than {LONGEST_RUN_S:g} s") from None
    if status:
        raise Failed(action, status, _explain(_LOG))


def _explain(log: Path) -> str:
    text = log.read_text(errors="replace")
    # The first error names the cause, and the rest what failed because of it.
    return "".join(_ERROR.findall(text)[:1] or text.strip().splitlines()[-1:]).strip().rstrip(".")
