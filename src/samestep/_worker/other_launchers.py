"""Tells the user of a marked script that another launcher has started it, so that nothing protects it."""

import os
import sys

import torch.distributed as dist

_is_settled = False


def warn_if_unprotected() -> None:
    """Once, on rank 0 of several. `mp.spawn` sets no variables, so the rank may be known only once there is a group."""
    global _is_settled
    if _is_settled:
        return
    is_first_of_several = os.environ.get("RANK") == "0" and os.environ.get("WORLD_SIZE", "1") != "1"
    if dist.is_available() and dist.is_initialized():
        _is_settled = True
        is_first_of_several = dist.get_rank() == 0 and dist.get_world_size() > 1
    if is_first_of_several and "SAMESTEP_DIGESTS" not in os.environ:  # a drill's plain run is meant to be unprotected
        _is_settled = True
        sys.stderr.write(
            "samestep: this job is not protected, because another launcher has started its ranks; "
            "let `samestep run` start the script\n"
        )
