"""Protects Lightning's Trainer.

Its loops keep their place in objects, so they run as they are: we fetch their epochs and batches through
`job.iterate`, which on a replacement moves those objects to the lost rank's place. Each batch is a marked call.
"""

import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from samestep._compat.internals import count_pre_hooks
from samestep._integrations import deepspeed_adapter, host, lightning_state, side_effects
from samestep._integrations.attributes import callback_states
from samestep._integrations.patching import replaced, why_unknown
from samestep._integrations.seams import Seams


def _seams_of(distribution: str, root: str) -> Seams:
    """Two distributions have the same code under different names."""
    trainer = f"{root}.trainer.trainer:Trainer"
    fit_loop = f"{root}.loops.fit_loop:_FitLoop"
    epoch_loop = f"{root}.loops.training_epoch_loop:_TrainingEpochLoop"
    automatic = f"{root}.loops.optimization.automatic:_AutomaticOptimization"
    connectors = f"{root}.trainer.connectors"
    results = f"{connectors}.logger_connector.result"
    return Seams(
        distribution,
        tested=("2.6.6",),
        names={
            trainer: "_run _signal_connector _logger_connector",
            fit_loop: "epoch_loop max_batches _restarting _combined_loader_states_to_load",
            epoch_loop: "_batches_that_stepped _should_accumulate _broadcast_sigterm_tensor _results batch_progress",
            f"{root}.loops.evaluation_loop:_EvaluationLoop": "run setup_data _combined_loader _results",
            f"{root}.strategies:Strategy": "_lightning_optimizers",
            f"{root}.callbacks:ModelCheckpoint": "file_exists _fs",
            f"{connectors}.signal_connector:_SignalConnector": "_original_handlers",
            f"{results}:_ResultMetric": "meta is_tensor has_reset",
            f"{results}:_Sync": "_should _op rank_zero_only",
            f"{results}:_Metadata": "sync reduce_fx metric_attribute",
        },
        parameters={
            f"{fit_loop}.run": "",
            f"{fit_loop}.on_advance_start": "",
            f"{fit_loop}.on_run_end": "",
            f"{epoch_loop}.run": "data_fetcher",
            f"{epoch_loop}.advance": "data_fetcher",
            f"{automatic}.run": "optimizer batch_idx kwargs",
            f"{root}.loops.optimization.manual:_ManualOptimization.run": "kwargs",
        },
        mentions={
            f"{trainer}._run_stage": "_run_sanity_check fit_loop",
            f"{fit_loop}.run": "on_advance_start on_advance_end on_run_end",
            f"{epoch_loop}.run": "advance",
            f"{epoch_loop}.advance": "automatic_optimization manual_optimization run",
            f"{epoch_loop}.on_advance_end": "val_loop",
            f"{automatic}._make_step_fn": "_training_step",
        },
    )


SEAMS = _seams_of("lightning", "lightning.pytorch")
SEAMS_OF_OLD_NAME = _seams_of("pytorch-lightning", "pytorch_lightning")

_has_tuned = False


def patch_trainer(package: Any) -> None:
    # A spare imports Lightning before it has a rank.
    package.utilities.rank_zero_only.rank = int(os.environ["RANK"])
    metrics = sys.modules.get("torchmetrics.utilities.prints")
    if metrics:
        metrics.rank_zero_only.rank = int(os.environ["LOCAL_RANK"])
    native = package.Trainer._run

    @functools.wraps(native)
    def run(trainer: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        obstacle = _obstacle(package, trainer, model)
        with ExitStack() as stack:
            if trainer.state.fn != "fit":
                host.announce_trainer(can_protect=not obstacle)
                return _evaluate(
                    package, trainer, functools.partial(native, trainer, model, ckpt_path, *args, **kwargs)
                )
            if host.agree_to_protect("Lightning's Trainer", obstacle):
                stack.enter_context(host.training_under_way())
                _FitLoop(package, trainer, stack)
                if host.is_catching_up():
                    ckpt_path = None  # ours is newer
            return native(trainer, model, ckpt_path, *args, **kwargs)

    package.Trainer._run = run


def attach_result(package: Any) -> None:
    native = package.Trainer.fit

    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        host.note_beginning()
        first_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        native(trainer, *args, **kwargs)
        last_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        has_engine = isinstance(trainer.strategy, package.strategies.DeepSpeedStrategy)
        model = trainer.strategy.model if has_engine else trainer.lightning_module
        host.note_result(first_step, last_step, model=model, optimizer=trainer.optimizers)

    package.Trainer.fit = fit


def _obstacle(package: Any, trainer: Any, model: Any) -> str:
    name = package.__name__.partition(".")[0]
    seams = SEAMS if name == "lightning" else SEAMS_OF_OLD_NAME
    reason = why_unknown(name, package.__version__) or seams.why_refused(package.__version__)
    if reason:
        return reason
    strategies = package.strategies
    strategy = trainer.strategy
    known = (strategies.DDPStrategy, strategies.ModelParallelStrategy, strategies.SingleDeviceStrategy)
    if not isinstance(strategy, known):
        return f"samestep can't protect {type(strategy).__name__}; use DDP, or FSDP2 through ModelParallelStrategy"
    config = strategy.config if isinstance(strategy, strategies.DeepSpeedStrategy) else None
    reason = deepspeed_adapter.why_training_refused(config)
    if reason:
        return reason
    if strategy.launcher and not strategy.cluster_environment.creates_processes_externally:
        return "it starts processes of its own"
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        return "training_step() takes an iterator, which a redo would find used up; let it take a batch"
    if _has_tuned:
        return "it follows a Tuner, whose search a replacement can't repeat; pass the values that it found"
    return ""


class _Fetcher:
    """Lightning's fetcher, with its batches drawn through `job.iterate`."""

    def __init__(self, native: Any, training: host.Training) -> None:
        self._native = native
        self._batches = training.iterate("__init__", self._fetch(native))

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


class _FitLoop:
    """Wraps the methods of the Trainer's loops, for the length of one `fit()`."""

    _training: host.Training

    def __init__(self, package: Any, trainer: Any, stack: ExitStack) -> None:
        self._package = package
        self._trainer = trainer
        self._stack = stack
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._side_effects = side_effects.of_this_rank()
        self._output = dict[str, Any]()
        self._epochs: Iterator[int] | None = None
        self._fetcher: _Fetcher | None = None
        self._around(trainer, "_run_sanity_check", self._check_sanity)
        self._around(self._epoch_loop.val_loop, "setup_data", self._set_up_validation)
        self._around(self._fit_loop, "run", self._fit)
        for index, logger in enumerate(trainer.loggers):
            if (
                isinstance(logger, package.loggers.TensorBoardLogger | package.loggers.CSVLogger)
                and trainer.is_global_zero
            ):
                logger._version = host.same_as_first_worker(f"logger {index}", logger.version)
        _log_once(package, trainer, stack)

    def _around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        native = getattr(owner, name)
        self._replace(owner, name, functools.wraps(native)(functools.partial(wrapper, native)))

    def _replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        self._stack.enter_context(replaced(owner, **{name: method}))

    def _check_sanity(self, native: Callable[[], None]) -> None:
        if not host.is_catching_up():
            with host.unrecorded():
                native()
        # Lightning makes all its loaders in one place, so a replacement can tell them apart only by their order.
        loop = self._epoch_loop.val_loop
        is_set_up = loop._combined_loader is not None
        if host.same_as_first_worker("has validation data", is_set_up) and not is_set_up:
            loop.setup_data()

    def _set_up_validation(self, native: Callable[[], None]) -> None:
        with host.unrecorded():  # a replacement does this at another time
            native()

    def _fit(self, native: Callable[[], None]) -> None:
        loop = self._fit_loop
        trainer = self._trainer
        resumed = host.same_as_first_worker("loaders", (loop.restarting, loop._combined_loader_states_to_load))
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
        global _has_tuned
        trainer = self._trainer
        tuners = self._package.callbacks.LearningRateFinder | self._package.callbacks.BatchSizeFinder
        _has_tuned = any(isinstance(callback, tuners) for callback in trainer.callbacks)
        loop = self._epoch_loop
        training = host.Training(
            loop._batches_that_stepped,  # global_step counts each optimizer
            model=trainer.strategy.model,
            optimizer=trainer.optimizers,
            lr_scheduler=[config.scheduler for config in trainer.lr_scheduler_configs],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            trainer=[*lightning_state.parts(self._package, trainer), self._side_effects.logs, self._output],
            callbacks=callback_states(trainer.callbacks, self._package.__name__),
        )
        self._training = training
        is_automatic = trainer.lightning_module.automatic_optimization
        optimization = loop.automatic_optimization if is_automatic else loop.manual_optimization
        self._optimize = optimization.run
        self._update = training.step("train_step", self.train_step, has_small_tail=is_automatic)
        self._accumulate = training.step("accumulate", self.train_step, is_partial=True)
        # DDP settles its buckets in the pass after the first update, and only a function's first calls may do that.
        # In the first training, the job as a whole waits for it.
        self._accumulate_on = self._accumulate
        if not training.is_first:
            self._accumulate_on = training.step("accumulate_on", self.train_step, is_partial=True)
        self._replace(optimization, "run", self._run_batch)
        if is_automatic:
            self._around(optimization, "_training_step", self._keep_output)
        for optimizer in trainer.optimizers:
            has_only_our_hook = count_pre_hooks(optimizer) == 1
            is_stock = type(optimizer).__module__.startswith("torch.optim.") and has_only_our_hook
            if is_stock and not isinstance(optimizer, torch.optim.LBFGS):
                self._around(optimizer, "step", _step_after_closure)
        for owner, name in ((loop.val_loop, "run"), (self._fit_loop, "on_advance_end"), (trainer, "save_checkpoint")):
            self._replace(owner, name, training.protect(getattr(owner, name)))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, self._package.callbacks.ModelCheckpoint):
                self._replace(callback, "file_exists", functools.partial(self._file_exists, callback))

    def _file_exists(self, callback: Any, path: str, trainer: Any) -> bool:
        """Or a save that is done again would go beside its first try, under another name."""
        exists = trainer.is_global_zero and self._side_effects.existed_before_call(str(path), callback._fs.exists(path))
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def _begin_epoch(self, native: Callable[[], None]) -> None:
        if self._epochs is None:
            self._attach()
            self._epochs = self._training.iterate("_begin_epoch", range(sys.maxsize))
        next(self._epochs)
        native()

    def _end_training(self, native: Callable[[], None]) -> None:
        self._epochs = None  # which ends the loop, as a `break` does
        native()

    def _run_epoch(self, native: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = _Fetcher(fetcher, self._training)
        native(fetcher)
        self._fetcher = None

    def _advance(self, native: Callable[[Any], None], _fetcher: Any) -> None:
        native(self._fetcher)

    def _run_batch(self, *args: Any) -> Any:
        loop = self._epoch_loop
        is_automatic = self._trainer.lightning_module.automatic_optimization
        accumulate = self._accumulate_on if self._training.has_stepped else self._accumulate
        step = accumulate if is_automatic and loop._should_accumulate() else self._update
        place = loop.batch_progress.current.ready, loop.batch_progress.is_last_batch, self._fit_loop.max_batches
        return step(args[is_automatic:], *place)

    def train_step(self, args: tuple[Any, ...], ready: int, is_last: bool, batches: float) -> Any:
        progress = self._epoch_loop.batch_progress
        progress.current.ready = ready
        progress.is_last_batch = is_last  # for a warm-up, which comes before the loops
        self._fit_loop.max_batches = batches
        is_automatic = self._trainer.lightning_module.automatic_optimization
        self._output.clear()
        output = self._optimize(*self._trainer.optimizers[:is_automatic], *args)
        kept = self._output.get("small")
        if kept:
            if self._training.is_finishing_lost_step and len(kept) < len(output):
                host.report_inexact("training_step() returned large tensors, which were not kept")
            return output | kept
        return output

    def _keep_output(self, native: Callable[..., Any], *args: Any) -> Any:
        """Attached, since a replacement that finishes a committed step can't compute its loss again."""
        result = native(*args)
        self._output["small"] = {name: value for name, value in result.asdict().items() if host.is_small(value)}
        return result


def _evaluate(package: Any, trainer: Any, run: Callable[[], Any]) -> Any:
    """`test()`, `validate()` or `predict()`. They may change any model, so they run as code between steps does."""
    training = host.finished_training()
    if training is None or trainer.world_size != host.assignment().world_size:
        return run()
    training.commit("_begin_evaluation")  # it may load other weights, which the code before it must not get
    is_prediction = trainer.state.fn == "predict"
    with ExitStack() as stack:
        _log_once(package, trainer, stack)
        result = run()
    return result if is_prediction else training.commit("_end_evaluation", result)


def _log_once(package: Any, trainer: Any, stack: ExitStack) -> None:
    """Each entry reaches each logger once, and its file at once."""

    def log_metrics(logger: Any, native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with side_effects.of_this_rank().logging() as is_new:
            if not is_new:
                return
            native(*args, **kwargs)
            if trainer.is_global_zero and isinstance(logger, package.loggers.TensorBoardLogger):
                logger.experiment.flush()
            elif trainer.is_global_zero and isinstance(logger, package.loggers.CSVLogger):
                logger.save()

    def unless_repeated(native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not host.is_catching_up():
            native(*args, **kwargs)

    for logger in trainer.loggers:
        methods = {
            name: functools.partial(unless_repeated, getattr(logger, name))
            for name in ("log_hyperparams", "save", "finalize")
        }
        log = functools.partial(log_metrics, logger, logger.log_metrics)
        stack.enter_context(replaced(logger, log_metrics=log, **methods))


def _step_after_closure(native: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    """As torch's optimizers do. Called inside their step(), it would hide the place to commit."""
    with torch.enable_grad():
        loss = closure() if closure else None
    native(**kwargs)
    return loss
