"""Protects TorchTitan's stock Trainer, through the methods that its loop calls."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from samestep._import_hooks import TITAN_RELEASES, is_known_titan, titan_release
from samestep._integrations import host, side_effects
from samestep._integrations.patching import replaced
from samestep._integrations.seams import Seams
from samestep._protocol.errors import SamestepError

_NEEDED = (
    "train_step", "batch_generator", "model_parts", "optimizers", "lr_schedulers", "dataloader", "checkpointer",
    "metrics_processor", "gradient_accumulation_steps", "step",
)  # fmt: skip
_TRAINER = "torchtitan.trainer:Trainer"
SEAMS = Seams(
    "torchtitan",
    tested=("0.2.2", "0.3.0"),
    names={"torchtitan.components.checkpoint:CheckpointManager": "load _should_save async_mode"},
    parameters={
        f"{_TRAINER}.train_step": "data_iterator",
        f"{_TRAINER}.batch_generator": "data_iterable",
        "torchtitan.components.checkpoint:CheckpointManager.save": "curr_step last_step",
    },
    mentions={
        f"{_TRAINER}.train": "checkpointer load batch_generator dataloader step train_step save",
        f"{_TRAINER}.train_step": "gradient_accumulation_steps num_pipeline_parallel_microbatches metrics_processor",
    },
)


def patch_trainer(distributed_utils: Any) -> None:
    """The Trainer's class may be defined in `__main__`, so it is found when it asks for its process group."""
    native = distributed_utils.init_distributed

    @functools.wraps(native)
    def init_distributed(*args: Any, **kwargs: Any) -> Any:
        trainer: Any = sys._getframe(1).f_locals.get("self")
        main_file = Path(getattr(sys.modules["__main__"], "__file__", ""))
        release = titan_release(main_file)
        if release and is_known_titan(main_file):
            refusal = SEAMS.why_refused(release)
            if refusal:
                raise SamestepError(f"{refusal}; SAMESTEP_INTEGRATIONS=0 runs it unprotected")
            trainer.train = functools.partial(_train, trainer, trainer.train)
        elif release:
            known = " and ".join(name.removesuffix(".") for name in TITAN_RELEASES)
            host.warn(f"TorchTitan {release} is not protected; samestep knows {known}")
        return native(*args, **kwargs)

    distributed_utils.init_distributed = init_distributed


def parse_ahead(module: Any) -> None:
    """In a spare. Reading the config is half of a small model's set-up, and needs no rank.

    Unless it takes a module of the user's: those may keep anything, so they wait for the real run.
    """
    arguments = sys.argv[1:]
    if sys.argv[0] != "torchtitan.train" or hasattr(module.ConfigManager.parse_args, "__wrapped__"):
        return
    native = module.ConfigManager.parse_args
    sys.meta_path.insert(0, _OnlyInstalled)
    try:
        unused = [module.ConfigManager().parse_args(arguments)]
    finally:
        sys.meta_path.remove(_OnlyInstalled)

    @functools.wraps(native)
    def parse_args(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not unused or sys.argv[1:] != arguments:
            return native(manager, *args, **kwargs)
        manager.config = unused.pop()
        return manager.config

    module.ConfigManager.parse_args = parse_args


class _OnlyInstalled:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> None:
        spec = PathFinder.find_spec(name, path)
        if spec and not host.is_installed(spec.origin or ""):
            raise RuntimeError(f"{name} is the user's")


def _train(trainer: Any, native: Callable[[], None]) -> None:
    missing = [name for name in _NEEDED if not hasattr(trainer, name)]
    if missing:
        raise SamestepError(
            f"samestep can't protect this TorchTitan trainer, which has no `{missing[0]}`; use a released one, or "
            "set SAMESTEP_INTEGRATIONS=0 to run it unprotected"
        )
    _TitanLoop(trainer).install()
    native()


class _TitanLoop:
    """Replaces the methods that the Trainer's loop calls to load, fetch, step, log and save."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._load = trainer.checkpointer.load
        self._save = trainer.checkpointer.save
        self._generate = trainer.batch_generator
        self._train_step = trainer.train_step
        self._log = trainer.metrics_processor.log
        self._side_effects = side_effects.of_this_rank()
        self._unlogged: list[Callable[[], None]] = []

    def install(self) -> None:
        trainer = self._trainer
        trainer.checkpointer.load = self._resume
        trainer.batch_generator = self._begin
        trainer.metrics_processor.log = self._hold_back_log
        mode = getattr(trainer.checkpointer, "async_mode", None)
        if mode is not None and mode != type(mode).DISABLED:
            # A replacement could not take the lost rank's part in a save that other ranks have left to a thread.
            trainer.checkpointer.async_mode = type(mode).DISABLED
            trainer.checkpointer.enable_staging = False
            host.say("TorchTitan's checkpoints are saved in the foreground, where a failure can't break one")
        if hasattr(trainer, "fwd_bwd_fn") and trainer.fwd_bwd_fn != trainer._forward_backward_body:
            trainer.fwd_bwd_fn = trainer._forward_backward_body
            host.say("TorchTitan's CUDA graphs are off: they would go on using groups that a recovery replaces")

    def _resume(self, *args: Any, **kwargs: Any) -> Any:
        """A replacement needs no checkpoint, only the step that the job began at."""
        trainer = self._trainer
        loaded = not host.is_catching_up() and self._load(*args, **kwargs)
        first_step = torch.tensor([trainer.step], device=trainer.device)
        torch.distributed.broadcast(first_step, 0)  # the lost rank's result is played to its replacement
        trainer.step = int(first_step)
        return loaded

    def _begin(self, loader: Any) -> Iterator[Any]:
        trainer = self._trainer
        parts = self._trainer.model_parts
        training = host.Training(
            trainer.step,
            model=parts[0] if len(parts) == 1 else parts,
            optimizer=list(trainer.optimizers),
            lr_scheduler=list(trainer.lr_schedulers),
            train_state=trainer,
        )
        self._step = training.step("train_step", self.train_step, has_small_tail=True)
        trainer.train_step = self._fetch_and_step
        self._protect_side_work(training)
        batches: Iterator[Any] = self._generate(training.iterate("_begin", loader))
        return batches

    def _protect_side_work(self, training: host.Training) -> None:
        checkpointer = self._trainer.checkpointer
        protected = training.protect(self._save)

        def save(step: int, last_step: bool = False) -> Any:
            return (protected if checkpointer._should_save(step, last_step) else self._save)(step, last_step)

        checkpointer.save = save
        validator = getattr(self._trainer, "validator", None)
        if validator:
            validator.validate = training.protect(validator.validate)

    def _fetch_and_step(self, data: Iterator[Any]) -> None:
        trainer = self._trainer
        count = trainer.gradient_accumulation_steps * getattr(trainer, "num_pipeline_parallel_microbatches", 1)
        batches = [next(data) for _ in range(count)]  # on a replacement, this also sets the step
        self._unlogged = []
        self._step(trainer.step, batches)
        for log in self._unlogged:
            self._log_once(log)

    def _log_once(self, log: Callable[[], None]) -> None:
        """A replacement that finishes the lost worker's step can't know from its state whether that has logged it."""
        processor = self._trainer.metrics_processor
        loggers = getattr(processor.logger, "_loggers", [])
        with self._side_effects.logging(self._trainer.step) as is_new:
            with replaced(processor.logger, _loggers=loggers if is_new else []):
                log()
            for logger in loggers:
                if hasattr(logger, "writer"):
                    logger.writer.flush()  # TensorBoard's

    def train_step(self, step: int, batches: list[Any]) -> None:
        self._trainer.step = step
        self._unlogged = []
        self._train_step(iter(batches))

    def _hold_back_log(self, *args: Any, **kwargs: Any) -> None:
        """A step may run in a warm-up or be done again, and TensorBoard should hear of it once."""
        self._unlogged.append(functools.partial(self._log, *args, **kwargs))
