"""Runs a Trainer's script for a drill's plain run. It only attaches the result, so that it is compared."""

import os
import runpy
import sys
from typing import Any

from samestep._import_hooks import after_import


def _attach(model: Any, optimizer: Any, steps: int) -> None:
    from samestep._worker.api import attach

    attach(model=model, optimizer=optimizer)._plain_counters.steps_done = steps


def _watch_hugging_face(module: Any) -> None:
    native = module.Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        module.Trainer.train = native
        result = native(trainer, *args, **kwargs)
        _attach(trainer.model_wrapped, trainer.optimizer, trainer.state.global_step)
        return result

    module.Trainer.train = train


def _watch_lightning(package: Any) -> None:
    native = package.Trainer.fit

    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        package.Trainer.fit = native
        native(trainer, *args, **kwargs)
        _attach(trainer.lightning_module, trainer.optimizers, trainer.fit_loop.epoch_loop._batches_that_stepped)

    package.Trainer.fit = fit


if __name__ == "__main__":
    after_import("transformers.trainer", _watch_hugging_face)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        after_import(name, _watch_lightning)
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
