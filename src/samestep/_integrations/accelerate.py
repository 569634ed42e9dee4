"""Checks Accelerate's release and its config when the script makes an `Accelerator`. `attach` carries its state."""

import functools
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from samestep._integrations import host
from samestep._integrations.seams import Seams
from samestep._protocol.errors import SamestepError

SEAMS = Seams(
    "accelerate",
    tested=("1.16.0",),
    names={
        "accelerate.accelerator:Accelerator": "step sync_gradients scaler state",
        "accelerate.optimizer:AcceleratedOptimizer": "optimizer",
        "accelerate.state:AcceleratorState": "fsdp_plugin",
    },
    mentions={"accelerate.accelerator:Accelerator._do_sync": "step"},
)


def why_refused() -> str:
    package = sys.modules.get("accelerate")
    return SEAMS.why_refused(package.__version__) if package else ""


def patch_accelerator(module: Any) -> None:
    native = module.Accelerator.__init__
    # Every config file sets this. It is read now, because a trainer may set it later.
    has_config = "ACCELERATE_MIXED_PRECISION" in os.environ

    @functools.wraps(native)
    def init(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if not has_config and host.assignment().rank == 0:
            _warn_of_unused_config()
        if sys.modules["accelerate"].__version__ not in SEAMS.tested and host.is_script_marked() and why_refused():
            raise SamestepError(why_refused())
        native(accelerator, *args, **kwargs)

    module.Accelerator.__init__ = init


def _warn_of_unused_config() -> None:
    with suppress(ImportError, AttributeError):
        path = import_module("accelerate.commands.config.config_args").default_config_file
        if os.path.isfile(path):
            host.warn(
                f"`accelerate launch` would apply {path}, but this job does not; "
                f"to apply it, add --accelerate-config {path}"
            )
