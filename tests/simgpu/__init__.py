"""A simulated CUDA device and NCCL for a CPU build of torch. docs/gpus.md says what it models.

`environment()` gives the variables that put it into a process and its children.
"""

import fcntl
import os
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent


@cache
def build():
    """Compiles what is out of date, and returns the folder that holds the libraries."""
    out = HERE / "build" / f"{sys.implementation.cache_tag}-torch-{version('torch')}"
    out.mkdir(parents=True, exist_ok=True)
    with open(out / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = ["make", "--silent", "--jobs", "2", f"PYTHON={sys.executable}", f"OUT={out}"]
        subprocess.run(command, cwd=HERE / "native", check=True)
    return out


def environment(gpus=1):
    folders = [HERE / "site", build(), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
    }
