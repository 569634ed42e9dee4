"""The functions that pickles in a checkpoint refer to.

This module's path and its three names are part of the checkpoint format. Never move or rename them.
"""

from typing import Any


def tensor(*_: object) -> None:
    """Marks a tensor whose bytes follow the pickle. `deserialize` substitutes the function that reads them."""
    raise RuntimeError("read this pickle with samestep's deserialize()")


def reference(*_: object) -> None:
    """Marks an object that was left out. `deserialize` substitutes its caller's `resolve`."""
    raise RuntimeError("read this pickle with samestep's deserialize()")


def dtensor(local: Any, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)
