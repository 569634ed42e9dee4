"""Pins host memory that torch did not allocate."""

from contextlib import suppress
from importlib import import_module

import torch


def pin_memory(tensor: torch.Tensor) -> bool:
    """Returns whether it worked. Some drivers and virtual machines can't pin shared memory."""
    try:
        import_module("torch.cuda._pin_memory_utils").pin_memory(tensor.data_ptr(), tensor.nbytes)
    except (RuntimeError, AttributeError, ImportError):
        with suppress(RuntimeError):  # CUDA reports the failure once more, at this thread's next kernel launch
            torch.zeros(1, device="cuda")
        return False
    return True


def unpin_memory(tensor: torch.Tensor) -> None:
    import_module("torch.cuda._pin_memory_utils").unpin_memory(tensor.data_ptr())
