"""Takes a process's CUDA state into its own memory and out again, with NVIDIA's cuda-checkpoint.

This has never run on a GPU.
"""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from samestep._agent.criu.criu import LONGEST_RUN_S
from samestep._protocol.errors import SamestepError
from samestep._worker.transparent import processes

TOOL = "cuda-checkpoint"
_LOCK_TIMEOUT_MS = 60_000


def find_users(pids: Sequence[int]) -> list[int]:
    if shutil.which(TOOL):
        return [pid for pid in pids if _state(pid)]
    if any(path.startswith("/dev/nvidia") for pid in pids for path in processes.open_files(pid).values()):
        raise SamestepError(f"it uses a GPU, and {TOOL} is not on the PATH")
    return []


def suspend(pids: Sequence[int]) -> None:
    # All are locked first, since one may wait for another's work.
    for pid in pids:
        _act("lock", pid, "--timeout", str(_LOCK_TIMEOUT_MS))
    for pid in pids:
        _act("checkpoint", pid)


def resume(pids: Sequence[int], old_gpus: Sequence[str] = (), new_gpus: Sequence[str] = ()) -> None:
    """Undoes as much as `suspend` has done, which may have failed halfway."""
    if len(old_gpus) > len(new_gpus):
        raise SamestepError(f"its node has {len(old_gpus)} GPUs, and the spare only {len(new_gpus)}")
    pairs = list(zip(old_gpus, new_gpus, strict=False))
    mapping = ["--device-map", ",".join(map("=".join, pairs))] if any(old != new for old, new in pairs) else []
    for pid in pids:
        if _state(pid) == "checkpointed":
            _act("restore", pid, *mapping)
    for pid in pids:
        if _state(pid) != "running":
            _act("unlock", pid)


def list_gpus(visible: str | None) -> list[str]:
    """The UUIDs of all the node's GPUs, as a device map needs: first those of CUDA_VISIBLE_DEVICES, in its order."""
    listing = _run("nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader")
    uuids = dict(line.replace(" ", "").split(",", 1) for line in listing.splitlines() if "," in line)
    names = [name.strip() for name in (visible or "").split(",") if name.strip()]
    first = [uuid for name in names for index, uuid in uuids.items() if name == index or uuid.startswith(name)]
    return list(dict.fromkeys([*first, *uuids.values()]))


def _state(pid: int) -> str:
    with suppress(SamestepError):  # it has never started CUDA
        return _run(TOOL, "--get-state", "--pid", str(pid)).strip()
    return ""


def _act(action: str, pid: int, *options: str) -> None:
    _run(TOOL, "--action", action, "--pid", str(pid), *options)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=LONGEST_RUN_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SamestepError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise SamestepError(f"{' '.join(command[:3])} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
