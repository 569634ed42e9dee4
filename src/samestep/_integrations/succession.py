"""What is attached for each of a script's trainings."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from samestep._compat.copies import watching_copies

# Attached models stay in memory. A script that trains larger ones in turn needs that memory back.
_MOST_EARLIER_BYTES = 1 << 30


class Succession:
    """A replacement skips the trainings that have ended, so their models stay attached: the script may still use one,
    as a teacher or to save it. So do the copies that it has taken of them since, which a replacement takes from other
    weights. Their optimizers, and models beyond a limit, are *dropped*.
    """

    def __init__(self) -> None:
        self._count = 0
        self._models: list[torch.nn.Module] = []
        self._optimizers: list[Any] = []
        self._watch = ExitStack()
        self._copies: list[weakref.ref[torch.nn.Parameter]] = []
        self.has_dropped_copies = False
        self._dropped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._skipped: weakref.WeakSet[Any] = weakref.WeakSet()  # dropped in a replay, so they never got their state

    @property
    def suffix(self) -> str:
        """For the latest training's names. Checkpoints store it."""
        return f"_{self._count}" if self._count > 1 else ""

    def watch_copies(self) -> None:
        """From the end of one training until the next begins."""
        self.stop_watching()
        originals = {id(param) for model in self._models for param in model.parameters()}

        def on_copy(original: torch.nn.Parameter, copy: torch.nn.Parameter) -> None:
            if id(original) in originals:
                self._copies.append(weakref.ref(copy))

        self._watch.enter_context(watching_copies(on_copy))

    def stop_watching(self) -> None:
        self._watch.close()

    def _take_copies(self, counted: set[int]) -> torch.nn.ParameterList:
        self.stop_watching()
        if self._copies:
            gc.collect()  # so that every process finds the same ones
        copies = [copy for reference in self._copies if (copy := reference()) is not None]
        self._copies = []
        return torch.nn.ParameterList(copy for copy in copies if id(copy) not in counted)

    def follow_with(self, state: dict[str, Any], is_skipping: bool = False) -> dict[str, Any]:
        """Returns what to attach for the next training."""
        self._count += 1
        models = list(_unwrap(state["model"]))
        optimizers = list(_unwrap(state["optimizer"]))
        counted = {id(param) for model in models for param in model.parameters()}
        room_bytes = _MOST_EARLIER_BYTES
        kept = []
        dropped = [optimizer for optimizer in self._optimizers if optimizer not in optimizers]
        copies = self._take_copies(counted)
        for model in [copies, *self._models]:
            own = [param for param in model.parameters() if id(param) not in counted]
            size = sum(param.numel() * param.element_size() for param in own)  # whole, so that all ranks agree
            if size > room_bytes:
                dropped.append(model)
            elif own:
                kept.append(model)
                room_bytes -= size
                counted.update(map(id, own))
        self.has_dropped_copies = copies in dropped
        self._dropped -= {*models, *optimizers}
        self._dropped.update(dropped)
        self._skipped -= {*models, *optimizers}
        self._skipped.update(dropped if is_skipping else ())
        self._models = models + kept
        self._optimizers = optimizers
        state = state | ({"earlier_models": kept} if kept else {})
        return {keyword + self.suffix: value for keyword, value in state.items()}

    def was_dropped(self, state: dict[str, Any]) -> bool:
        return any(obj in self._dropped for obj in _unwrap([state["model"], state["optimizer"]]))

    def was_skipped(self, state: dict[str, Any]) -> bool:
        return any(obj in self._skipped for obj in _unwrap([state["model"], state["optimizer"]]))

    def live_dropped_model(self) -> str:
        """Its class, if there is one."""
        return next((type(obj).__name__ for obj in self._dropped if isinstance(obj, torch.nn.Module)), "")


def _unwrap(value: Any) -> Iterator[Any]:
    """Without the wrappers that each training makes anew."""
    if isinstance(value, list):
        for item in value:
            yield from _unwrap(item)
    elif isinstance(value, DistributedDataParallel):
        yield value.module
    else:
        yield value.optimizer if type(value).__name__ == "AcceleratedOptimizer" else value
