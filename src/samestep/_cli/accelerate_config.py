"""`--accelerate-config`: gives the workers the variables that `accelerate launch` would, and fills in open flags."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Set
from pathlib import Path

import msgspec

from samestep import _text
from samestep._cli import run_settings
from samestep._protocol.errors import UsageError

_MEETING_FLAGS = frozenset({"rdzv_backend", "rdzv_endpoint", "master_addr", "master_port", "standalone"})
_SETTINGS = ("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_")  # the rest may differ between nodes


class _AccelerateLaunch(msgspec.Struct):
    """The answer of `_integrations/accelerate_launch.py`."""

    error: str = ""
    variables: dict[str, str] = {}
    nodes: int = 1
    workers: int = 0  # on each node; 0 if the file does not say
    starts_one: bool = False  # whatever num_processes says, as for MULTI_CPU with no mpirun
    node_rank: int = 0
    host: str = ""
    port: int = 0
    backend: str = ""


def apply(options: Namespace, given: Set[str]) -> dict[str, str]:
    """`given` names the options that the user has set, which win over the file. Returns Accelerate's own settings."""
    launch = _ask_accelerate(options, given)
    os.environ.update({name: value for name, value in launch.variables.items() if not name.startswith("MASTER_")})
    _take_counts(options, given, launch)
    if launch.nodes > 1 and options.nnodes not in ("1", "1:1"):
        _take_meeting_place(options, given, launch)
    return {name: value for name, value in launch.variables.items() if name.startswith(_SETTINGS)}


def _take_meeting_place(options: Namespace, given: Set[str], launch: _AccelerateLaunch) -> None:
    if launch.host and not given & _MEETING_FLAGS:
        host = f"[{launch.host}]" if ":" in launch.host else launch.host
        options.rdzv_endpoint = f"{host}:{launch.port}"
        options.rdzv_backend = launch.backend
    has_node_ranks = options.rdzv_backend == "static" and (options.rdzv_endpoint or given & _MEETING_FLAGS)
    if has_node_ranks and "node_rank" not in given:
        options.node_rank = launch.node_rank


def _ask_accelerate(options: Namespace, given: Set[str]) -> _AccelerateLaunch:
    path = options.accelerate_config
    try:
        text = _text.decode(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"--accelerate-config: can't read {path!r} ({error.strerror}); check its path") from None
    nodes = options.nnodes.rpartition(":")[2] if "nnodes" in given else "0"
    workers = options.nproc_per_node.strip() if "nproc_per_node" in given else "0"
    # Accelerate needs the counts only to share out the CPUs' threads. Bad ones are refused later.
    counts = [count if count.isdecimal() else str(os.cpu_count()) for count in (nodes, workers)]
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        copy = Path(folder, f"config{Path(path).suffix}")  # Accelerate reads only UTF-8
        copy.write_text(text, "utf-8")
        answer_file = Path(folder, "answer")
        answer_file.touch()
        command = [python, "-P", "-m", "samestep._integrations.accelerate_launch", str(copy), str(answer_file), *counts]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        answer = answer_file.read_bytes()
    if not answer:
        last_line = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UsageError(f"--accelerate-config {path}: Accelerate failed on it ({last_line})")
    try:
        launch = msgspec.json.decode(answer, type=_AccelerateLaunch)
    except msgspec.ValidationError as error:
        raise UsageError(f"--accelerate-config {path}: a value has the wrong type ({error})") from None
    if launch.error:
        raise UsageError(f"--accelerate-config {path}: {launch.error.replace(str(copy), path)}")
    return launch


def _take_counts(options: Namespace, given: Set[str], launch: _AccelerateLaunch) -> None:
    path = options.accelerate_config
    if "nnodes" not in given:
        options.nnodes = str(launch.nodes)
    elif set(options.nnodes.split(":")) != {str(launch.nodes)}:
        _say(f"--nnodes {options.nnodes} overrides num_machines: {launch.nodes} in {path}")
    if "nproc_per_node" in given:
        options.nproc_per_node = str(run_settings.count_workers(options.nproc_per_node))
        if launch.workers not in (0, int(options.nproc_per_node)):
            _say(f"--nproc-per-node {options.nproc_per_node} overrides the {launch.workers} on each node in {path}")
    elif launch.starts_one and launch.workers > 1:
        options.nproc_per_node = "1"
        _say(
            f"with the distributed_type in {path}, `accelerate launch` starts one process on each node, and so does "
            f"this job; for more, give --nproc-per-node {launch.workers}"
        )
    else:
        options.nproc_per_node = str(launch.workers)


def _say(text: str) -> None:
    print(f"samestep: {text}", file=sys.stderr)
