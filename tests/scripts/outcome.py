"""What a test script leaves for the test to compare. It shares no code with samestep's own digests."""

import atexit
import hashlib
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from faults import OUT, RANK


def is_gloo_at_work():
    for path in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            if "(pt_gloo_runloop) R" in path.read_text():
                return True
    return False


@atexit.register
def await_gloo():
    """Under plain torchrun, a gloo thread that frees its last tensors while Python exits aborts the process."""
    while is_gloo_at_work():
        time.sleep(0.001)


def describe(value):
    if isinstance(value, torch.Tensor):
        value = value.to_local() if hasattr(value, "to_local") else value
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return f"{value.dtype}{list(value.shape)}:{hashlib.sha256(data).hexdigest()[:16]}"
    if isinstance(value, torch.nn.Module):
        getattr(value, "reshard", lambda: None)()  # an evaluation leaves FSDP's root gathered
        return describe({**dict(value.named_parameters()), **dict(value.named_buffers())})
    if isinstance(value, torch.optim.Optimizer):
        return describe(getattr(value, "optim", value).state_dict())
    if hasattr(value, "state_dict"):
        return describe(value.state_dict())
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return repr(value)


def log(key, *values):
    with open(OUT / f"log-{RANK}.jsonl", "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "key": str(key), "values": describe(values)}) + "\n")


def measured(name):
    """A dict that stays this process's own. One that a script's variable holds would be carried and rolled back."""
    return vars(sys).setdefault(f"measured {name}", {})


def announce():
    (OUT / f"pid-{RANK}.new").write_text(str(os.getpid()))
    (OUT / f"pid-{RANK}.new").replace(OUT / f"pid-{RANK}")


def save(**state):
    (OUT / f"final-{RANK}.json").write_text(json.dumps(describe(state)))
    if simulator := sys.modules.get("_simgpu"):
        contexts = [index for index in range(torch.cuda.device_count()) if simulator.has_context(index)]
        (OUT / f"simulator-{RANK}.json").write_text(json.dumps({"contexts": contexts, **simulator.counters()}))
