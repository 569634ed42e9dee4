"""What a Lightning Trainer holds beside its model, optimizers and callbacks. Its own checkpoints leave out most."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from samestep._integrations import host
from samestep._integrations.attributes import Attributes, callback_owners

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OF_A_RESULT = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count", "has_reset")
_OF_A_SYNC = ("_should", "rank_zero_only", "_op")


def parts(package: Any, trainer: Any) -> list[Any]:
    epoch_loop = trainer.fit_loop.epoch_loop
    module = trainer.lightning_module
    loops = [trainer.fit_loop, epoch_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization]
    counters = [counter for loop in [*loops, epoch_loop.val_loop] for counter in _counters(loop)]
    metric = sys.modules["torchmetrics"].Metric
    metrics = [part for part in module.modules() if isinstance(part, metric)]
    of_lightning = vars(package.LightningModule()).keys() - {"_current_fx_name"}
    together = _Together(
        _ValidationData(epoch_loop.val_loop),
        *map(Attributes, [*loops, epoch_loop.val_loop, *counters, trainer._logger_connector]),
        Attributes(trainer, ("_last_val_time", "_train_start_time"), skips_large=True),
        Attributes(module, of_lightning | _OF_EVERY_MODULE, skips_large=True),
        *(Attributes(part, _OF_EVERY_MODULE | {"_defaults"}, with_large=True) for part in metrics),
        *(_Results(loop._results, trainer) for loop in (epoch_loop, epoch_loop.val_loop)),
    )
    strategy = trainer.strategy
    owners = callback_owners(trainer.callbacks, package.__name__) | {
        "trainer": host.Owner(trainer, {"callbacks"}, with_large=True),
        "module": host.Owner(module, of_lightning | _OF_EVERY_MODULE, with_large=True),
        "strategy": host.Owner(strategy, vars(strategy).keys() - {"lr_scheduler_configs"}),
    }
    attached = {
        "model": strategy.model,
        "optimizer": [trainer.optimizers, strategy._lightning_optimizers],
        "lr_scheduler": [config.scheduler for config in trainer.lr_scheduler_configs],
        "datamodule": trainer.datamodule,
    }
    return [host.with_belongings(together, owners, attached), trainer.datamodule]


def _counters(owner: Any) -> Iterator[Any]:
    for value in vars(owner).values():
        if dataclasses.is_dataclass(value) and type(value).__module__.endswith(".loops.progress"):
            yield value
            yield from _counters(value)


class _Together:
    """One part for many, since each part is pickled by itself."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def covered(self) -> Iterable[object]:
        return [obj for part in self._parts if isinstance(part, Attributes) for obj in part.covered()]

    def state_dict(self) -> list[Any]:
        return [part.state_dict() for part in self._parts]

    def load_state_dict(self, states: list[Any]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)


class _ValidationData:
    """Setting it up takes collectives, so a replacement can't wait with that until the others have done it."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop

    def state_dict(self) -> bool:
        return self._loop._combined_loader is not None

    def load_state_dict(self, is_set_up: bool) -> None:
        if is_set_up and self._loop._combined_loader is None:
            self._loop.setup_data()
        elif not is_set_up:
            self._loop._combined_loader = None


class _Results:
    """What `self.log` has gathered in this epoch, in the order in which it will be reduced."""

    def __init__(self, results: Any, trainer: Any) -> None:
        self._results = results
        self._trainer = trainer
        self._known: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        self._known.update(self._results)
        return {key: self._describe(result) for key, result in self._results.items()}

    @staticmethod
    def _describe(result: Any) -> tuple[Any, ...]:
        meta = vars(result.meta) | {"reduce_fx": result.meta.reduce_fx.__name__, "_sync": None}
        sync = {name: getattr(result.meta.sync, name) for name in _OF_A_SYNC}
        values = {name: vars(result)[name] for name in _OF_A_RESULT if name in vars(result)}
        if not result.is_tensor:
            values.pop("value", None)  # a metric in the module
        return result.is_tensor, meta, sync, values

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._known.update(self._results)
        self._results.clear()
        for key, (is_tensor, meta, sync, values) in saved.items():
            result = self._known[key] if key in self._known else self._make(is_tensor, meta, sync)
            vars(result).update(values)
            self._results[key] = result

    def _make(self, is_tensor: bool, meta: dict[str, Any], sync: dict[str, Any]) -> Any:
        kinds = sys.modules[type(self._results).__module__]
        module = self._trainer.lightning_module
        metadata = kinds._Metadata(**meta)
        metadata.sync = kinds._Sync(fn=self._trainer.strategy.reduce, **sync)
        result = kinds._ResultMetric(metadata, is_tensor).to(module.device)
        if not is_tensor:
            result.value = module.get_submodule(metadata.metric_attribute)
        return result
