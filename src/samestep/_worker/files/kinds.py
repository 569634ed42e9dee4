"""Tells what a file is for. Paths here are absolute, with their links resolved."""

import os
from collections.abc import Iterator
from contextlib import suppress

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_CACHE_VARIABLES = (
    "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)  # fmt: skip
_CACHE_FOLDERS = ("/.cache/huggingface/", "/.cache/torch", "/torchinductor_", "/.triton/", "/__pycache__/")
_LOCKS = (".lock", ".lck", "/lock")
_CHECKPOINT_PARTS = (".safetensors", ".distcp", "/.metadata")


def is_shared_by_processes(path: str) -> bool:
    """Devices, locks and the libraries' caches. They only work if all processes see the same."""
    if path.startswith(_OF_THE_SYSTEM) and not path.startswith("/dev/shm/"):
        return True
    if path.endswith(_LOCKS) or any(folder in path for folder in _CACHE_FOLDERS):
        return True
    caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return any(path.startswith(os.path.realpath(cache) + os.sep) for cache in caches)


def holds_tensors(path: str) -> bool:
    """Whether it is from torch.save, safetensors or a distributed checkpoint."""
    try:
        with open(path, "rb") as file:
            head = file.read(512)
    except OSError:
        return False
    return bool(head) and (path.endswith(_CHECKPOINT_PARTS) or (head.startswith(b"PK") and b"/data.pkl" in head))


def is_start_of(path: str, whole: str) -> bool:
    if os.path.getsize(path) > os.path.getsize(whole):
        return False
    with open(path, "rb") as first, open(whole, "rb") as second:
        while block := first.read(1 << 20):
            if block != second.read(len(block)):
                return False
    return True


def lineage(path: str) -> Iterator[str]:
    """The path, and each folder above it but the root."""
    while path not in ("", os.sep):
        yield path
        path = path.rpartition(os.sep)[0]


def open_files() -> dict[int, str]:
    """This process's, by descriptor."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found
