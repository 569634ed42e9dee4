"""A benchmark's worker notes its steps here, and waits for its arm's turn."""

import fcntl
import functools
import hashlib
import json
import os
import socket
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks import stages, uncaptured

OUT = Path(os.environ["OUT"])
ARM = os.environ["ARM"]
TURN_STEPS = int(os.environ["TURN_STEPS"])
RANK = int(os.environ.get("FIRST_RANK", 0)) + int(os.environ["RANK"])
_AGE_S = time.clock_gettime(time.CLOCK_BOOTTIME) - int(Path("/proc/self/stat").read_text().split()[-31]) / 100

_notes = open(OUT / f"notes-{RANK}", "a", buffering=1)  # noqa: SIM115
_phases_s = Counter(imports=_AGE_S)
_first = {"born": time.time() - _AGE_S, "host": socket.gethostname(), "phases_s": _phases_s}
_noted_by = None  # a process id, since a replacement gets the lost worker's variables


if os.environ.get("STAGES"):
    stages.install(OUT)
if ARM == "uncaptured":
    uncaptured.install()
if ARM in ("restart", "torchft"):
    # torchrun crashes if it reads this file before a worker has finished writing its exception there.
    os.environ.pop("TORCHELASTIC_ERROR_FILE", None)


def timing(owner, name, phase):
    """Counts the time in that method, up to this process's first step."""
    native = getattr(owner, name)

    @functools.wraps(native)
    def timed(*args, **kwargs):
        started = time.monotonic()
        try:
            return native(*args, **kwargs)
        finally:
            _phases_s[phase] += time.monotonic() - started

    setattr(owner, name, timed)


def time_torchft():
    from torchft import Manager
    from torchft.checkpointing import HTTPTransport

    timing(Manager, "_async_quorum", "regroup and copy")
    timing(HTTPTransport, "recv_checkpoint", "copy")


def step_done(step):
    global _noted_by
    first = {} if _noted_by == os.getpid() else _first
    print(json.dumps({"step": step, "at": time.time(), "pid": os.getpid(), **first}), file=_notes)
    _noted_by = os.getpid()
    if step % TURN_STEPS == 0 and (OUT / f"gate-{step}").exists():
        with open(OUT / f"gate-{step}") as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)


def save_digest(models, optimizers):
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    for optimizer in optimizers:
        states = [optimizer.state.get(param, {}) for group in optimizer.param_groups for param in group["params"]]
        tensors += [state[key] for state in states for key in sorted(state)]
    digest = hashlib.sha256()
    for tensor in tensors:
        here = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().cpu()
        digest.update(here.contiguous().reshape(-1).view(torch.uint8).numpy())
    (OUT / f"digest-{RANK}").write_text(digest.hexdigest())
