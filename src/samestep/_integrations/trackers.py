"""Keeps one W&B, MLflow, TensorBoard or CSV log for all the processes of a rank, whoever opens it.

A script may import a tracker before torch, so this module does not use `host`, which imports torch.
"""

import csv
import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from samestep._protocol import messages as m
from samestep._worker import runtime

_opened: Counter[str] = Counter()


def _worker() -> runtime.Runtime:
    assert runtime.current
    return runtime.current


class _Identity:
    """A run's id or folder. Unlike the result of `once`, it is new if the training starts again from scratch.

    A replacement skips loops, so runs are told apart by the marked call that they follow, and only then by order.
    """

    def __init__(self, kind: str) -> None:
        worker = _worker()
        driver = worker.started_driver
        place = f"{kind} after call {driver.progress.counters.calls if driver else 0}"  # checkpoints store it
        _opened[place] += 1
        self._key = f"{place}, number {_opened[place]}"
        is_later = worker.assignment.start != m.Start.FIRST and not worker.is_forked_child
        stored = worker.kept.get(self._key) if is_later else None
        self.earlier = os.fsdecode(stored) if stored else None

    def keep(self, value: Any) -> None:
        if self.earlier is None and value is not None and not _worker().is_forked_child:
            _worker().kept.put(self._key, os.fsencode(str(value)))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    native = getattr(owner, name)

    @functools.wraps(native)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(native, *args, **kwargs)

    setattr(owner, name, wrapped)


def _unless_repeated(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The run already has what a replacement logs before it joins."""
    return None if _worker().files.applies() else native(*args, **kwargs)


def patch_wandb(wandb: Any) -> None:
    _wrap(wandb, "init", _init_wandb)
    _wrap(wandb.sdk.wandb_run.Run, "log", _unless_repeated)


def _init_wandb(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    identity = _Identity("wandb")
    if identity.earlier:
        # The lost worker has already forked or rewound the run.
        kwargs |= {
            "id": kwargs.get("id") or identity.earlier,
            "resume": "allow",
            "fork_from": None,
            "resume_from": None,
        }
    run = native(*args, **kwargs)
    identity.keep(run.id)
    return run


def patch_mlflow(module: Any) -> None:
    _wrap(module.MlflowClient, "create_run", _create_mlflow_run)
    for name in ("log_batch", "log_metric", "log_param"):
        _wrap(module.MlflowClient, name, _log_to_mlflow)


def _create_mlflow_run(native: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
    identity = _Identity("mlflow")
    run = client.get_run(identity.earlier) if identity.earlier else native(client, *args, **kwargs)
    identity.keep(run.info.run_id)
    return run


def _log_to_mlflow(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("synchronous") is False and _worker().uses_samestep:
        # What waits in its queue would die with this process.
        _unless_repeated(native, *args, **kwargs | {"synchronous": True})
        return sys.modules["mlflow.utils.async_logging.run_operations"].RunOperations([])
    return _unless_repeated(native, *args, **kwargs)


def patch_tensorboard(module: Any) -> None:
    _wrap(module.SummaryWriter, "__init__", _open_tensorboard)
    _wrap(module.FileWriter, "add_event", _unless_repeated)


def _open_tensorboard(native: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
    """The folder's name often has the time in it."""
    identity = _Identity(f"tensorboard in {sys._getframe(2).f_code.co_name}")
    if identity.earlier:
        args = (identity.earlier, *args[1:])
        kwargs = {name: value for name, value in kwargs.items() if name not in ("log_dir", "logdir")}
    native(writer, *args, **kwargs)
    identity.keep(getattr(writer, "log_dir", None) or getattr(writer, "logdir", None))


def patch_lightning_loggers(module: Any) -> None:
    """Lightning's loggers are subclasses of Fabric's."""
    for logger in (module.CSVLogger, module.TensorBoardLogger):
        if "_get_next_version" in vars(logger):
            _wrap(logger, "_get_next_version", _choose_version)
    writer = getattr(module.csv_logs, "_ExperimentWriter", None)
    if writer and writer.__module__ == module.csv_logs.__name__:
        _wrap(writer, "_record_new_keys", _record_columns)
        _wrap(writer, "_rewrite_with_new_header", _add_columns)
        _wrap(writer, "save", _save_table)
        if _worker().assignment.start == m.Start.FROM_SNAPSHOT:
            writer._check_log_dir_exists = lambda _: None  # it deletes the table that it finds


def _choose_version(native: Callable[[Any], int], logger: Any) -> int:
    identity = _Identity(f"version of {type(logger).__name__}")
    version = int(identity.earlier) if identity.earlier else native(logger)
    identity.keep(version)
    return version


def _record_columns(native: Callable[[Any], set[str]], writer: Any) -> set[str]:
    """A new writer takes the file for its own, and would drop the columns that it has not seen."""
    if not writer.metrics_keys and writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
    return native(writer)


def _add_columns(native: Callable[..., None], writer: Any, columns: list[str]) -> None:
    """In a copy, since a death half way would lose the whole table."""
    path = writer.metrics_file_path
    writer._fs.cp_file(path, f"{path}.new")
    writer.metrics_file_path = f"{path}.new"
    try:
        native(writer, columns)
    finally:
        writer.metrics_file_path = path
    writer._fs.mv(f"{path}.new", path)


def _save_table(native: Callable[[Any], None], writer: Any) -> None:
    if _worker().files.applies():
        writer.metrics = []  # the table has them
    else:
        native(writer)
