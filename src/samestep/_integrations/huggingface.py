"""Protects Hugging Face's Trainer.

It has no method for one step, so we let its `_run_epoch` run an epoch of one step's batches, and stop it at
`on_step_end`. Callbacks, logs, evaluations and saves follow between steps, as they would in a hand-written loop.
"""

import functools
import inspect
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, NoReturn

from samestep._integrations import base
from samestep._integrations.base import replaced
from samestep._snapshots.serialization import serialize
from samestep._worker.marked import Marked
from samestep._worker.state.attributes import Attributes, CallbackState

_ORIGIN = ("resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch")
_EPOCH_ARGUMENTS = {
    "self", "model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "trial",
    "ignore_keys_for_eval", "start_time", *_ORIGIN,
}  # fmt: skip


def watch_arguments(module: Any) -> None:
    """They make the process group, before there is a Trainer."""
    native = module.TrainingArguments.__post_init__

    @functools.wraps(native)
    def post_init(arguments: Any) -> None:
        release = sys.modules["transformers"].__version__
        uses_deepspeed = arguments.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        is_unknown = base.why_unknown("transformers", release, has_seams=True)
        base.expect(is_unknown or uses_deepspeed or arguments.auto_find_batch_size)
        native(arguments)

    module.TrainingArguments.__post_init__ = post_init


def watch_trainer(module: Any) -> None:
    native = module.Trainer.train

    @functools.wraps(native)
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if base.agrees_to_protect("Hugging Face's Trainer", _obstacle(module.Trainer, trainer, trial)):
                protection = _Protection(module.Trainer, trainer, stack)
                stack.enter_context(replaced(trainer, _run_epoch=protection.run_epochs, _evaluate=protection.evaluate))
                stack.enter_context(replaced(trainer.callback_handler, call_event=protection.call_event))
                if base.is_catching_up():
                    resume_from_checkpoint = None  # the newest may be half written, and ours is newer
            return native(trainer, resume_from_checkpoint, trial, *args, **kwargs)

    module.Trainer.train = train


def _obstacle(stock: Any, trainer: Any, trial: Any) -> str:
    has_seams = hasattr(stock, "_run_epoch") and set(inspect.signature(stock._run_epoch).parameters) == _EPOCH_ARGUMENTS
    if reason := base.why_unknown("transformers", sys.modules["transformers"].__version__, has_seams):
        return reason
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    obstacles = {
        "samestep can't protect DeepSpeed; use DDP or FSDP2": trainer.is_deepspeed_enabled,
        "samestep can't protect FSDP1; set fsdp_version to 2": plugin and plugin.fsdp_version == 1,
        "auto_find_batch_size may begin the training again; set a batch size": trainer.args.auto_find_batch_size,
        "a hyperparameter search trains many times": trial is not None,
        f"{type(trainer).__name__} has a loop of its own; mark it with samestep.attach()": any(
            getattr(type(trainer), name) is not getattr(stock, name) for name in ("_inner_training_loop", "_run_epoch")
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")


class _Stop(BaseException):
    """Leaves the Trainer's loop at a seam."""


def _stop(*args: Any) -> NoReturn:
    raise _Stop(args, dict(sys._getframe(1).f_locals))


def _run_to_seam(run: Callable[..., None], **arguments: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    try:
        run(**arguments)
    except _Stop as stop:
        return stop.args[0], stop.args[1]
    raise AssertionError("the Trainer's loop passed no seam")


class _Records:
    """The Trainer's state and control. Their history only grows, so it is packed only when it has."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._packed = trainer, ((-1, ""), b"")

    def state_dict(self) -> tuple[Any, ...]:
        state = dict(vars(self._trainer.state))
        history = state.pop("log_history")
        if (key := (len(history), repr(history[-1:]))) != self._packed[0]:
            self._packed = key, zlib.compress(pickle.dumps(history), 1)
        return state, self._packed, vars(self._trainer.control)

    def load_state_dict(self, saved: tuple[Any, ...]) -> None:
        state, self._packed, control = saved
        vars(self._trainer.state).update(state)
        vars(self._trainer.control).update(control)
        self._trainer.state.log_history[:] = pickle.loads(zlib.decompress(self._packed[1]))


class _Protection:
    def __init__(self, stock: Any, trainer: Any, stack: ExitStack) -> None:
        self._stock, self._trainer, self._stack = stock, trainer, stack
        self._run_epoch, self._evaluate = trainer._run_epoch, trainer._evaluate
        self._call_event = trainer.callback_handler.call_event
        self._ledger, self._job = base.Ledger(), None
        self._last: dict[str, Any] = {"learns_from_logs": {}}

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """`eval_on_start` comes before we attach, and all that it leaves is carried."""
        if self._job:
            return self._evaluate(*args, **kwargs)
        with base.off_the_record():
            return {} if base.is_catching_up() else self._evaluate(*args, **kwargs)

    def run_epochs(self, **arguments: Any) -> None:
        """In place of the first epoch."""
        trainer = self._trainer
        self._arguments = arguments | base.as_at_first("origin", {name: arguments[name] for name in _ORIGIN})
        job = self._attach(arguments["model"])
        for epoch in job.iterate(range(self._arguments["epochs_trained"], trainer.state.num_train_epochs)):
            if epoch != self._arguments["epochs_trained"]:
                self._tell("on_epoch_begin")
            self._last.update(grad_norm=None, learning_rate=None, is_empty=True)
            self._run_steps(job, epoch)
            trainer.control.should_training_stop |= self._last["is_empty"]
            self._tell("on_epoch_end")
            self._log_save_evaluate(epoch)
            if trainer.control.should_training_stop:
                break
        trainer.control.should_training_stop = True

    def _attach(self, model: Any) -> Any:
        trainer = self._trainer
        data_sets = [name for name in vars(trainer) if "dataset" in name]
        job = self._job = base.attach(
            model=model,
            optimizer=trainer.optimizer,
            lr_scheduler=trainer.lr_scheduler,
            accelerator=trainer.accelerator,
            trainer=[Attributes(trainer, data_sets), _Records(trainer), self._last, self._ledger.logs],
            callbacks=base.callback_states(trainer.callback_handler.callbacks, trainer.model, "transformers"),
        )
        job.steps_done = trainer.state.global_step
        self._step = job._mark(Marked(self.train_step, is_step=True, has_small_tail=True))
        evaluate, native = job.protect(self.evaluation_loop), trainer.evaluation_loop

        def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
            wants_metrics_only = sys._getframe(1).f_code is self._stock.evaluate.__code__
            return evaluate(functools.partial(native, *args, **kwargs), wants_metrics_only)

        saves = {name: job.protect(getattr(trainer, name)) for name in ("_save_checkpoint", "_load_best_model")}
        self._stack.enter_context(replaced(trainer, evaluation_loop=evaluation_loop, **saves))
        return job

    def _run_steps(self, job: Any, epoch: int) -> None:
        trainer, arguments = self._trainer, self._arguments
        with replaced(trainer, get_batch_samples=_stop):  # by then it has set the epoch, and skipped what it resumes
            (batches, *_), _ = _run_to_seam(self._run_epoch, **arguments | {"epoch": epoch})
        skipped = arguments["steps_trained_in_current_epoch"] if epoch == arguments["epochs_trained"] else 0
        for start, size, group in job.iterate(self._group(batches, skipped)):
            if skipped and start == skipped:
                trainer._load_rng_state(arguments["resume_from_checkpoint"])
            self._last["is_empty"] = False
            if update := self._step(group, size):
                self._last.update(update)
                trainer.state.epoch = epoch + (start + len(group)) / arguments["steps_in_epoch"]
                self._tell("on_step_end")
                self._log_save_evaluate(epoch)
            if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
                break

    def _group(self, batches: Iterator[Any], skipped: int) -> Iterator[tuple[int, int, list[Any]]]:
        whole, count = self._trainer.args.gradient_accumulation_steps, self._arguments["num_update_steps_per_epoch"]
        for step in range(skipped // whole, count):
            size = (step == count - 1 and self._arguments["steps_in_epoch"] % whole) or whole
            if not (group := list(islice(batches, size))):
                return
            yield step * whole, size, group

    def train_step(self, batches: list[Any], size: int) -> dict[str, Any] | None:
        """Returns None if there was no update, as when a stream ends within an accumulation."""
        one_step = {"train_dataloader": batches, "steps_in_epoch": size, "num_update_steps_per_epoch": 1}
        state, arguments = self._trainer.state, self._arguments | one_step | {"resume_from_checkpoint": None}
        epoch, step = state.epoch, state.global_step
        with replaced(self._trainer.callback_handler, on_step_end=_stop, on_epoch_end=_stop):
            _, variables = _run_to_seam(self._run_epoch, **arguments)
        state.epoch = epoch
        return {name: variables[name] for name in ("grad_norm", "learning_rate")} if state.global_step > step else None

    def evaluation_loop(self, run: Callable[[], Any], wants_metrics_only: bool) -> Any:
        output = run()
        return output._replace(predictions=None, label_ids=None) if wants_metrics_only else output

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _log_save_evaluate(self, epoch: int) -> None:
        trainer, last = self._trainer, self._last
        model, *more = (self._arguments[name] for name in ("model", "trial", "ignore_keys_for_eval", "start_time"))
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, last["grad_norm"], model, more[0], epoch, *more[1:], learning_rate=last["learning_rate"]
        )

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A log that has been heard goes again only to callbacks whose state depends on it."""
        if event != "on_log":
            return self._call_event(event, args, state, control, **kwargs)
        handler, learns = self._trainer.callback_handler, self._last["learns_from_logs"]
        with self._ledger.logging() as is_news:
            for callback in list(handler.callbacks):
                name, is_stock = type(callback).__name__, type(callback).on_log.__module__.startswith("transformers")
                if is_news or (not is_stock and learns.get(name)):
                    before = None if is_stock or learns.get(name) else self._fingerprint(callback)
                    with replaced(handler, callbacks=[callback]):  # type: ignore[arg-type]
                        control = self._call_event(event, args, state, control, **kwargs)
                    if before and before != self._fingerprint(callback):
                        learns[name] = True
        return control

    def _fingerprint(self, callback: Any) -> bytes:
        state = CallbackState(callback, self._trainer.model, "transformers").state_dict()
        return serialize(state, lambda obj: (obj.data_ptr(), obj._version) if hasattr(obj, "data_ptr") else None)
