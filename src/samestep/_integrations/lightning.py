"""Protects Lightning's Trainer.

Its loops keep their place in objects, so they run as they are: we fetch their epochs and batches through
`job.iterate`, which on a replacement moves those objects to the lost rank's place. Each batch is a marked call.
"""

import csv
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import torch

from samestep._integrations import base, lightning_state
from samestep._integrations.base import replaced
from samestep._worker.marked import Marked
from samestep._worker.state import variables

_SEAMS = ("advance", "run", "automatic_optimization", "manual_optimization", "val_loop", "_should_accumulate")


def watch_trainer(package: Any) -> None:
    # A spare imports Lightning before it has a rank.
    package.utilities.rank_zero_only.rank = int(os.environ["RANK"])
    if metrics := sys.modules.get("torchmetrics.utilities.prints"):
        metrics.rank_zero_only.rank = int(os.environ["LOCAL_RANK"])
    native = package.Trainer._run

    @functools.wraps(native)
    def run(trainer: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        obstacle = _obstacle(package, trainer, model)
        with ExitStack() as stack:
            if trainer.state.fn != "fit":
                base.expect(obstacle)
                if trainer.world_size == base.worker().assignment.world_size:
                    _Protection.leave_training()
            elif base.agrees_to_protect("Lightning's Trainer", obstacle):
                _Protection(package, trainer, stack)
                if base.is_catching_up():
                    ckpt_path = None  # ours is newer
            return native(trainer, model, ckpt_path, *args, **kwargs)

    package.Trainer._run = run


def _obstacle(package: Any, trainer: Any, model: Any) -> str:
    has_seams = all(hasattr(getattr(trainer.fit_loop, "epoch_loop", None), name) for name in _SEAMS)
    if reason := base.why_unknown(package.__name__.partition(".")[0], package.__version__, has_seams):
        return reason
    strategies, strategy = package.strategies, trainer.strategy
    known = (strategies.DDPStrategy, strategies.ModelParallelStrategy, strategies.SingleDeviceStrategy)
    if not isinstance(strategy, known) or isinstance(strategy, strategies.DeepSpeedStrategy):
        return f"samestep can't protect {type(strategy).__name__}; use DDP, or FSDP2 through ModelParallelStrategy"
    if strategy.launcher and not strategy.cluster_environment.creates_processes_externally:
        return "it starts processes of its own"
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        return "training_step() takes an iterator, which a redo would find used up; let it take a batch"
    return ""


class _Fetcher:
    """Lightning's fetcher, with its batches drawn through `job.iterate`."""

    def __init__(self, native: Any, job: Any) -> None:
        self._native, self._batches = native, job.iterate(self._fetch(native))

    @staticmethod
    def _fetch(native: Any) -> Iterator[Any]:
        with suppress(StopIteration):
            while True:
                yield next(native)  # iter() would begin its pass again

    def __next__(self) -> Any:
        return next(self._batches)

    @property
    def done(self) -> bool:
        return bool(self._native.done)


class _Protection:
    _job: Any = None

    def __init__(self, package: Any, trainer: Any, stack: ExitStack) -> None:
        self._package, self._trainer, self._stack = package, trainer, stack
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._ledger, self._output = base.Ledger(), dict[str, Any]()
        self._epochs: Iterator[int] | None = None
        self._fetcher: _Fetcher | None = None
        self._around(trainer, "_run_sanity_check", self._check_sanity)
        self._around(self._epoch_loop.val_loop, "setup_data", self._set_up_validation)
        self._around(self._fit_loop, "run", self._fit)
        for index, logger in enumerate(trainer.loggers):
            self._keep_logger(index, logger)

    @classmethod
    def leave_training(cls) -> None:
        """A test may load other weights. A replacement must not run the code before it with those."""
        if cls._job:
            cls._job.protect(_begin_evaluation)()

    def _around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        native = getattr(owner, name)
        self._replace(owner, name, functools.wraps(native)(functools.partial(wrapper, native)))

    def _replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._stack.enter_context(replaced(owner, **{name: method}))

    def _check_sanity(self, native: Callable[[], None]) -> None:
        if not base.is_catching_up():
            with base.off_the_record():
                native()

    def _set_up_validation(self, native: Callable[[], None]) -> None:
        with base.off_the_record():  # a replacement does this at another time
            native()

    def _keep_logger(self, index: int, logger: Any) -> None:
        loggers = self._package.loggers
        if isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger) and self._trainer.is_global_zero:
            logger._version = base.as_at_first(f"logger {index}", logger.version)
        if base.is_catching_up():
            self._replace(logger, "log_hyperparams", lambda *_, **__: None)
            if isinstance(logger, loggers.CSVLogger):
                writer = import_module(loggers.CSVLogger.__module__).ExperimentWriter
                writer._check_log_dir_exists = lambda _: None  # it deletes the metrics that it finds
        self._around(logger, "log_metrics", functools.partial(self._log, logger))
        self._around(logger, "save", lambda native: None if base.is_catching_up() else native())

    def _log(self, logger: Any, native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._ledger.logging() as is_news:
            if not is_news:
                return
            native(*args, **kwargs)
            if self._trainer.is_global_zero and isinstance(logger, self._package.loggers.TensorBoardLogger):
                logger.experiment.flush()
            elif self._trainer.is_global_zero and isinstance(logger, self._package.loggers.CSVLogger):
                if not logger.experiment.metrics_keys and os.path.isfile(path := logger.experiment.metrics_file_path):
                    with open(path, newline="") as file:
                        logger.experiment.metrics_keys = next(csv.reader(file), [])
                logger.save()

    def _fit(self, native: Callable[[], None]) -> None:
        loop, trainer = self._fit_loop, self._trainer
        resumed = base.as_at_first("loaders", (loop.restarting, loop._combined_loader_states_to_load))
        loop._restarting, loop._combined_loader_states_to_load = resumed
        # Lightning would stop the job, where we move the rank or save the step.
        with suppress(ValueError, KeyError):
            signal.signal(signal.SIGTERM, trainer._signal_connector._original_handlers[signal.SIGTERM])
        self._replace(self._epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        self._around(loop, "on_advance_start", self._begin_epoch)
        self._around(loop, "on_run_end", self._end_training)
        self._around(self._epoch_loop, "run", self._run_epoch)
        self._around(self._epoch_loop, "advance", self._advance)
        native()

    def _attach(self) -> None:
        trainer, loop = self._trainer, self._epoch_loop
        job = _Protection._job = base.attach(
            model=trainer.strategy.model,
            optimizer=trainer.optimizers,
            lr_scheduler=[config.scheduler for config in trainer.lr_scheduler_configs],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            trainer=[*lightning_state.parts(self._package, trainer), self._ledger.logs, self._output],
            callbacks=base.callback_states(trainer.callbacks, trainer.lightning_module, self._package.__name__),
        )
        job.steps_done = loop._batches_that_stepped  # global_step counts each optimizer
        is_automatic = trainer.lightning_module.automatic_optimization
        optimization = loop.automatic_optimization if is_automatic else loop.manual_optimization
        self._optimize = optimization.run
        self._update = job._mark(Marked(self.train_step, is_step=True, has_small_tail=is_automatic))
        self._accumulate = job._mark(Marked(self.accumulate, is_step=True, is_partial=True))
        self._replace(optimization, "run", self._run_batch)
        if is_automatic:
            self._around(optimization, "_training_step", self._keep_output)
        for optimizer in trainer.optimizers:
            has_only_our_hook = len(optimizer._optimizer_step_pre_hooks) == 1
            is_stock = type(optimizer).__module__.startswith("torch.optim.") and has_only_our_hook
            if is_stock and not isinstance(optimizer, torch.optim.LBFGS):
                self._around(optimizer, "step", _step_after_closure)
        for owner, name in ((loop.val_loop, "run"), (self._fit_loop, "on_advance_end"), (trainer, "save_checkpoint")):
            self._replace(owner, name, job.protect(getattr(owner, name)))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, self._package.callbacks.ModelCheckpoint):
                self._replace(callback, "file_exists", functools.partial(self._file_exists, callback))

    def _file_exists(self, callback: Any, path: str, trainer: Any) -> bool:
        """Or a save that is done again would go beside its first try, under another name."""
        exists = trainer.is_global_zero and self._ledger.was_there(str(path), callback._fs.exists(path))
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def _begin_epoch(self, native: Callable[[], None]) -> None:
        if self._epochs is None:
            self._attach()
            self._epochs = self._job.iterate(range(sys.maxsize))
        next(self._epochs)
        native()

    def _end_training(self, native: Callable[[], None]) -> None:
        self._epochs = None  # which ends the loop, as a `break` does
        native()

    def _run_epoch(self, native: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = _Fetcher(fetcher, self._job)
        native(fetcher)
        self._fetcher = None

    def _advance(self, native: Callable[[Any], None], _fetcher: Any) -> None:
        native(self._fetcher)

    def _run_batch(self, *args: Any) -> Any:
        loop = self._epoch_loop
        is_automatic = self._trainer.lightning_module.automatic_optimization
        step = self._accumulate if is_automatic and loop._should_accumulate() else self._update
        place = loop.batch_progress.current.ready, loop.batch_progress.is_last_batch, self._fit_loop.max_batches
        return step(args[is_automatic:], *place)

    def train_step(self, args: tuple[Any, ...], ready: int, is_last: bool, batches: float) -> Any:
        progress = self._epoch_loop.batch_progress
        progress.current.ready, progress.is_last_batch = ready, is_last  # for a warm-up, which comes before the loops
        self._fit_loop.max_batches = batches
        is_automatic = self._trainer.lightning_module.automatic_optimization
        self._output.clear()
        output = self._optimize(*self._trainer.optimizers[:is_automatic], *args)
        if kept := self._output.get("small"):
            call = base.worker().client().session.call  # type: ignore[union-attr]
            if call and call.tail and len(kept) < len(output):
                call.client.remark_inexact("training_step() returned large tensors, which were not kept")
            return output | kept
        return output

    def accumulate(self, *args: Any) -> Any:
        return self.train_step(*args)

    def _keep_output(self, native: Callable[..., Any], *args: Any) -> Any:
        """Attached, since a replacement that finishes a committed step can't compute its loss again."""
        result, carried = native(*args), variables.Carried()
        self._output["small"] = {name: value for name, value in result.asdict().items() if carried.take_whole(value)}
        return result


def _begin_evaluation() -> None:
    pass


def _step_after_closure(native: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    """As torch's optimizers do. Called inside their step(), it would hide the place to commit."""
    with torch.enable_grad():
        loss = closure() if closure else None
    native(**kwargs)
    return loss
