"""Keeps a PyTorch training job running through failures: same step, same bits."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep._worker.api import Job, attach, is_replacement
    from samestep._worker.once import once

__all__ = ["Job", "attach", "is_replacement", "once"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line never pays for importing torch.
    if name not in __all__:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    if name == "once":
        from samestep._worker.once import once

        return once
    from samestep._worker import api

    return getattr(api, name)
