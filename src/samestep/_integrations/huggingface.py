"""Protects Hugging Face's Trainer.

It has no method for one step, so we let its `_run_epoch` run an epoch of one step's batches, and stop it at
`on_step_end`. Callbacks, logs, evaluations and saves follow between steps, as they would in a hand-written loop.
"""

import functools
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, NoReturn

import torch

from samestep._compat.internals import version
from samestep._integrations import accelerate, deepspeed_adapter, host, side_effects
from samestep._integrations.attributes import Attributes, CallbackState, callback_owners, callback_states
from samestep._integrations.patching import replaced, why_unknown
from samestep._integrations.seams import Seams
from samestep._snapshots.serialization import serialize

_ORIGIN = ("resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch")
_TRAINER = "transformers.trainer:Trainer"
SEAMS = Seams(
    "transformers",
    tested=("5.24.1", "5.27.1"),
    names={
        _TRAINER: (
            "_evaluate _save_checkpoint _load_best_model _load_rng_state _tr_loss _initial_global_step evaluation_loop "
            "callback_handler model_wrapped accelerator optimizer lr_scheduler state control is_deepspeed_enabled"
        ),
        "transformers.trainer_callback:CallbackHandler": "callbacks on_epoch_begin",
    },
    parameters={
        f"{_TRAINER}._run_epoch": (
            "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
            f"start_time {' '.join(_ORIGIN)}"
        ),
        f"{_TRAINER}._maybe_log_save_evaluate": (
            "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"
        ),
    },
    mentions={
        f"{_TRAINER}._inner_training_loop": "_run_epoch on_epoch_begin should_training_stop",
        f"{_TRAINER}._run_epoch": "get_batch_samples on_step_end on_epoch_end grad_norm learning_rate",
        f"{_TRAINER}._maybe_log_save_evaluate": "_evaluate _save_checkpoint",
        f"{_TRAINER}.evaluate": "evaluation_loop",
        "transformers.trainer_callback:CallbackHandler.on_log": "call_event",
    },
)


def patch_arguments(module: Any) -> None:
    """They make the process group, before there is a Trainer."""
    native = module.TrainingArguments.__post_init__

    @functools.wraps(native)
    def post_init(arguments: Any) -> None:
        is_unknown = _why_unknown()
        host.announce_trainer(can_protect=not (is_unknown or arguments.auto_find_batch_size))
        native(arguments)

    module.TrainingArguments.__post_init__ = post_init


def patch_trainer(module: Any) -> None:
    native = module.Trainer.train

    @functools.wraps(native)
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if host.agree_to_protect("Hugging Face's Trainer", _obstacle(module.Trainer, trainer, trial)):
                stack.enter_context(host.training_under_way())
                protection = _TrainerLoop(trainer, stack)
                stack.enter_context(replaced(trainer, _run_epoch=protection.run_epochs, _evaluate=protection.evaluate))
                stack.enter_context(replaced(trainer.callback_handler, call_event=protection.call_event))
                if host.is_catching_up():
                    resume_from_checkpoint = None  # the newest may be half written, and ours is newer
            return native(trainer, resume_from_checkpoint, trial, *args, **kwargs)

    module.Trainer.train = train
    module.Trainer.evaluate = _protect_after_training(module.Trainer.evaluate)
    module.Trainer.predict = _protect_after_training(module.Trainer.predict)
    module.Trainer.log = _log_once(module.Trainer.log)


def _protect_after_training(native: Callable[..., Any]) -> Callable[..., Any]:
    """During one, `_TrainerLoop` sees to it."""

    @functools.wraps(native)
    def evaluate(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        training = host.finished_training()
        if training is None or trainer.args.world_size != host.assignment().world_size:
            return native(trainer, *args, **kwargs)
        with replaced(trainer, evaluation_loop=_protect_evaluation(trainer, training)):
            return native(trainer, *args, **kwargs)

    return evaluate


def _protect_evaluation(trainer: Any, training: host.Training) -> Callable[..., Any]:
    evaluate = training.protect(_run_evaluation, "evaluation_loop")
    native = trainer.evaluation_loop
    stock = inspect.unwrap(sys.modules["transformers.trainer"].Trainer.evaluate)

    def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
        wants_metrics_only = sys._getframe(1).f_code is stock.__code__
        return evaluate(functools.partial(native, *args, **kwargs), wants_metrics_only)

    return evaluation_loop


def _run_evaluation(run: Callable[[], Any], wants_metrics_only: bool) -> Any:
    output = run()
    return output._replace(predictions=None, label_ids=None) if wants_metrics_only else output


def _log_once(native: Callable[..., None]) -> Callable[..., None]:
    """After a training. During one, `_TrainerLoop` sees to it."""

    @functools.wraps(native)
    def log(trainer: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if host.finished_training() and not stack.enter_context(side_effects.of_this_rank().logging()):
                stack.enter_context(replaced(trainer.callback_handler, callbacks=[]))
            native(trainer, *args, **kwargs)

    return log


def attach_result(module: Any) -> None:
    native = module.Trainer.train

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        host.note_beginning()
        result = native(trainer, *args, **kwargs)
        steps = trainer._initial_global_step, trainer.state.global_step
        host.note_result(*steps, model=trainer.model_wrapped, optimizer=trainer.optimizer)
        return result

    module.Trainer.train = train


def _why_unknown() -> str:
    release = sys.modules["transformers"].__version__
    return why_unknown("transformers", release) or SEAMS.why_refused(release) or accelerate.why_refused()


def _obstacle(stock: Any, trainer: Any, trial: Any) -> str:
    reason = _why_unknown()
    if reason:
        return reason
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else None
    reason = deepspeed_adapter.why_training_refused(config)
    if reason:
        return reason
    obstacles = {
        "samestep can't protect FSDP1; set fsdp_version to 2": plugin and plugin.fsdp_version == 1,
        "auto_find_batch_size may begin the training again; set a batch size": trainer.args.auto_find_batch_size,
        "a hyperparameter search trains many times": trial is not None,
        f"{type(trainer).__name__} has a loop of its own; mark it with samestep.attach()": any(
            getattr(type(trainer), name) is not getattr(stock, name) for name in ("_inner_training_loop", "_run_epoch")
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")


class _Stop(BaseException):
    """Leaves the Trainer's loop at a method that we have replaced."""


def _stop(*args: Any) -> NoReturn:
    raise _Stop(args, dict(sys._getframe(1).f_locals))


def _run_until_stopped(run: Callable[..., None], **arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        run(**arguments)
    except _Stop as stop:
        return stop.args[0], stop.args[1]
    raise AssertionError("the Trainer's loop ended before the place where we stop it")


class _TrainerState:
    """The Trainer's state and control. Their history only grows, so it is packed only when it has."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._packed = ((-1, ""), b"")

    def state_dict(self) -> tuple[Any, ...]:
        state = dict(vars(self._trainer.state))
        history = state.pop("log_history")
        key = len(history), repr(history[-1:])
        if key != self._packed[0]:
            self._packed = key, zlib.compress(pickle.dumps(history), 1)
        return state, self._packed, vars(self._trainer.control)

    def load_state_dict(self, saved: tuple[Any, ...]) -> None:
        state, self._packed, control = saved
        vars(self._trainer.state).update(state)
        vars(self._trainer.control).update(control)
        self._trainer.state.log_history[:] = pickle.loads(zlib.decompress(self._packed[1]))


def _attributes(trainer: Any, model: Any) -> Any:
    data_sets = [name for name in vars(trainer) if "dataset" in name]
    owners = callback_owners(trainer.callback_handler.callbacks, "transformers")
    owners["trainer"] = host.Owner(trainer, {*data_sets, "data_collator", "processing_class"}, with_large=True)
    attached = {
        "model": model,
        "optimizer": trainer.optimizer,
        "lr_scheduler": trainer.lr_scheduler,
        "accelerator": [trainer.accelerator, trainer.accelerator.scaler],
    }
    return host.with_belongings(Attributes(trainer, data_sets, skips_large=True), owners, attached)


class _TrainerLoop:
    """Stands in for the Trainer's loop over epochs, for the length of one `train()`."""

    def __init__(self, trainer: Any, stack: ExitStack) -> None:
        self._trainer = trainer
        self._stack = stack
        self._run_epoch = trainer._run_epoch
        self._evaluate = trainer._evaluate
        self._call_event = trainer.callback_handler.call_event
        self._side_effects = side_effects.of_this_rank()
        self._training: host.Training | None = None
        self._last: dict[str, Any] = {"learns_from_logs": {}}

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """`eval_on_start` comes before we attach, and all that it leaves is carried."""
        if self._training:
            return self._evaluate(*args, **kwargs)
        with host.unrecorded():
            return {} if host.is_catching_up() else self._evaluate(*args, **kwargs)

    def run_epochs(self, **arguments: Any) -> None:
        """In place of the first epoch."""
        trainer = self._trainer
        self._arguments = arguments | host.same_as_first_worker("origin", {name: arguments[name] for name in _ORIGIN})
        training = self._attach(arguments["model"])
        for epoch in training.iterate(
            "run_epochs", range(self._arguments["epochs_trained"], trainer.state.num_train_epochs)
        ):
            if epoch != self._arguments["epochs_trained"]:
                self._fire_event("on_epoch_begin")
            self._last.update(grad_norm=None, learning_rate=None, is_empty=True)
            self._run_steps(training, epoch)
            trainer.control.should_training_stop |= self._last["is_empty"]
            self._fire_event("on_epoch_end")
            self._log_save_evaluate(epoch)
            if trainer.control.should_training_stop:
                break
        trainer.control.should_training_stop = True

    def _attach(self, model: Any) -> host.Training:
        trainer = self._trainer
        training = host.Training(
            trainer.state.global_step,
            model=model,
            optimizer=trainer.optimizer,
            lr_scheduler=trainer.lr_scheduler,
            accelerator=trainer.accelerator,
            trainer=[_attributes(trainer, model), _TrainerState(trainer), self._last, self._side_effects.logs],
            callbacks=callback_states(trainer.callback_handler.callbacks, "transformers"),
        )
        self._training = training
        self._step = training.step("train_step", self.train_step, has_small_tail=True)
        evaluation_loop = _protect_evaluation(trainer, training)
        saves = {name: training.protect(getattr(trainer, name)) for name in ("_save_checkpoint", "_load_best_model")}
        self._stack.enter_context(replaced(trainer, evaluation_loop=evaluation_loop, **saves))
        return training

    def _run_steps(self, training: host.Training, epoch: int) -> None:
        trainer = self._trainer
        arguments = self._arguments
        with replaced(trainer, get_batch_samples=_stop):  # by then it has set the epoch, and skipped what it resumes
            (batches, *_), _ = _run_until_stopped(self._run_epoch, **arguments | {"epoch": epoch})
        skipped = arguments["steps_trained_in_current_epoch"] if epoch == arguments["epochs_trained"] else 0
        for start, size, group in training.iterate("_run_steps", self._group(batches, skipped)):
            if skipped and start == skipped:
                trainer._load_rng_state(arguments["resume_from_checkpoint"])
            self._last["is_empty"] = False
            update = self._step(group, size)
            if update:
                self._last.update(update)
                trainer.state.epoch = epoch + (start + len(group)) / arguments["steps_in_epoch"]
                self._fire_event("on_step_end")
                self._log_save_evaluate(epoch)
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                break

    def _group(self, batches: Iterator[Any], skipped: int) -> Iterator[tuple[int, int, list[Any]]]:
        whole = self._trainer.args.gradient_accumulation_steps
        count = self._arguments["num_update_steps_per_epoch"]
        for step in range(skipped // whole, count):
            remainder = self._arguments["steps_in_epoch"] % whole
            size = remainder if remainder and step == count - 1 else whole
            group = list(islice(batches, size))
            if not group:
                return
            yield step * whole, size, group

    def train_step(self, batches: list[Any], size: int) -> dict[str, Any] | None:
        """Returns None if there was no update, as when a stream ends within an accumulation."""
        one_step = {"train_dataloader": batches, "steps_in_epoch": size, "num_update_steps_per_epoch": 1}
        state = self._trainer.state
        arguments = self._arguments | one_step | {"resume_from_checkpoint": None}
        epoch = state.epoch
        step = state.global_step
        with replaced(self._trainer.callback_handler, on_step_end=_stop, on_epoch_end=_stop):
            _, variables = _run_until_stopped(self._run_epoch, **arguments)
        state.epoch = epoch
        return {name: variables[name] for name in ("grad_norm", "learning_rate")} if state.global_step > step else None

    def _fire_event(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _log_save_evaluate(self, epoch: int) -> None:
        trainer = self._trainer
        last = self._last
        arguments = self._arguments
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            last["grad_norm"],
            arguments["model"],
            arguments["trial"],
            epoch,
            arguments["ignore_keys_for_eval"],
            arguments["start_time"],
            learning_rate=last["learning_rate"],
        )

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A log that has been heard goes again only to callbacks whose state depends on it."""
        if event != "on_log":
            return self._call_event(event, args, state, control, **kwargs)
        handler = self._trainer.callback_handler
        learns = self._last["learns_from_logs"]
        with self._side_effects.logging() as is_new:
            for callback in list(handler.callbacks):
                name = type(callback).__name__
                is_stock = type(callback).on_log.__module__.startswith("transformers")
                if is_new or (not is_stock and learns.get(name)):
                    before = None if is_stock or learns.get(name) else self._fingerprint(callback)
                    with replaced(handler, callbacks=[callback]):
                        control = self._call_event(event, args, state, control, **kwargs)
                    if before and before != self._fingerprint(callback):
                        learns[name] = True
        return control

    def _fingerprint(self, callback: Any) -> bytes:
        state = CallbackState(callback, "transformers").state_dict()
        return serialize(state, lambda obj: (obj.data_ptr(), version(obj)) if isinstance(obj, torch.Tensor) else None)
