"""The integrations, and when each is loaded. None is imported before its framework, which would import torch."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from samestep._import_hooks import after_import, wants_integrations


@dataclass(frozen=True)
class Integration:
    """Each dict maps a module of the framework to a function of ours, which is called with that module."""

    module: str
    in_workers: dict[str, str]  # once it has been imported, before the script goes on
    in_spares: dict[str, str] = field(default_factory=dict)  # if the spare has imported it; there is no rank yet
    in_plain_runs: dict[str, str] = field(default_factory=dict)  # of a drill, to attach the result for comparison

    def function(self, name: str) -> Callable[[Any], None]:
        return lambda framework: getattr(import_module(f"{__package__}.{self.module}"), name)(framework)


INTEGRATIONS = (
    Integration("accelerate", in_workers={"accelerate.accelerator": "patch_accelerator"}),
    Integration("deepspeed", in_workers={"deepspeed": "patch_package"}),
    Integration(
        "huggingface",
        in_workers={"transformers.training_args": "patch_arguments", "transformers.trainer": "patch_trainer"},
        in_plain_runs={"transformers.trainer": "attach_result"},
    ),
    Integration(
        "lightning",
        in_workers={"lightning.pytorch": "patch_trainer", "pytorch_lightning": "patch_trainer"},
        in_plain_runs={"lightning.pytorch": "attach_result", "pytorch_lightning": "attach_result"},
    ),
    Integration("megatron_patches", in_workers={"megatron.core": "patch_core"}),
    Integration(
        "titan",
        in_workers={"torchtitan.distributed.utils": "patch_trainer"},
        in_spares={"torchtitan.config.manager": "parse_ahead"},
    ),
    Integration(
        "trackers",
        in_workers={
            "wandb": "patch_wandb",
            "mlflow.tracking.client": "patch_mlflow",
            "torch.utils.tensorboard.writer": "patch_tensorboard",
            "tensorboardX.writer": "patch_tensorboard",
            "lightning.fabric.loggers": "patch_lightning_loggers",
            "lightning.pytorch.loggers": "patch_lightning_loggers",
            "lightning_fabric.loggers": "patch_lightning_loggers",
            "pytorch_lightning.loggers": "patch_lightning_loggers",
        },
    ),
)


def install() -> None:
    for integration in INTEGRATIONS if wants_integrations() else ():
        for framework, name in integration.in_workers.items():
            after_import(framework, integration.function(name))


def prepare_spare() -> None:
    for integration in INTEGRATIONS if wants_integrations() else ():
        for framework, name in integration.in_spares.items():
            if framework in sys.modules:
                integration.function(name)(sys.modules[framework])


def install_in_plain_run() -> None:
    for integration in INTEGRATIONS:
        for framework, name in integration.in_plain_runs.items():
            after_import(framework, integration.function(name))
