"""What a module's or an optimizer's own `state_dict()` returns beyond the parameters, buffers and state that every
module or optimizer has.

The rest of that dict is never stored, and loading never changes it: it is large, and is restored by itself.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep._compat import internals
from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize, serialize

_CAREFUL_READS = 32  # they cover the first steps
_QUIET_S = 0.0001  # of each capture, on average, for a part's state_dict()s that have had nothing to carry
_SMALL_BYTES = 32 << 10
_SOME = "samestep.some"  # the only key of a dict that stands for some items of a dict or a list; checkpoints hold it


@dataclass(frozen=True)
class Surroundings:
    """What reading a user's state needs from the worker."""

    count_collectives: Callable[[], int]
    report_uncarried: Callable[[str], None]
    report_inexact: Callable[[str], None]


class OwnState:
    """Calls a user's `state_dict()`, which may be slow, raise or communicate. It does so only once it is started."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._surroundings: Surroundings | None = None
        self._careful_reads = _CAREFUL_READS
        self._least_s = float("inf")
        self._among = 1
        self._skipped_reads = 0
        self._has_any = False
        self._has_failed = False

    def _read(self) -> Any:
        """Something false if there is nothing."""
        raise NotImplementedError

    def _load(self, saved: Any) -> None:
        raise NotImplementedError

    def _is_worth_carrying(self, own: Any) -> bool:
        return bool(own)

    def start(self, surroundings: Surroundings, among: int = 1) -> None:
        """`among` is how many of these the part has."""
        self._surroundings = surroundings
        self._among = among

    def look_again(self) -> None:
        self._careful_reads = max(self._careful_reads, 1)

    def capture(self) -> Any:
        if self._surroundings is None or self._has_failed:
            return None
        if self._careful_reads:
            self._careful_reads -= 1
            own = self._read_carefully(self._surroundings)
        elif self._has_any or (self._skipped_reads + 1) * _QUIET_S >= self._least_s * self._among:
            own = self._read()
        else:
            self._skipped_reads += 1
            return None
        self._skipped_reads = 0
        self._has_any = self._has_any or (not self._has_failed and self._is_worth_carrying(own))
        return (own or None) if self._has_any else None

    def _read_carefully(self, surroundings: Surroundings) -> Any:
        """All ranks make these reads at the same places, so one that communicates gets through."""
        count_before = surroundings.count_collectives()
        began_at = time.perf_counter()
        try:
            own = self._read()
            self._least_s = min(self._least_s, time.perf_counter() - began_at)
            serialize(own, refer=lambda obj: 0 if isinstance(obj, torch.Tensor) else None)
        except Exception as error:
            own = None
            self._has_failed = True
            # NotImplementedError says that it has a format of its own for checkpoints.
            why = "" if isinstance(error, NotImplementedError) else f"can't be stored ({error!r})"
        else:
            self._has_failed = surroundings.count_collectives() != count_before
            why = "communicates" if self._has_failed and own else ""
        if why:
            surroundings.report_uncarried(
                f"the state_dict() of {self._name} {why}, so what only it returns is not carried; keep that in plain "
                "attributes, or attach it by itself"
            )
        return None if self._has_failed else own

    def restore(self, saved: Any) -> None:
        if not saved or self._surroundings is None:
            return
        self._has_any = True
        try:
            if not _are_equal(saved, self._read()):
                self._load_leniently(saved)
        except Exception as error:
            self._surroundings.report_inexact(
                f"the load_state_dict() of {self._name} does not take what its state_dict() returned ({error!r})"
            )

    def _load_leniently(self, saved: Any) -> None:
        try:
            self._load(saved)
        except RuntimeError:
            # torch complains of an unexpected key only after it has loaded everything.
            if not _are_equal(saved, self._read()):
                raise


def _are_equal(first: Any, second: Any) -> bool:
    """False if in doubt."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        ours, theirs = tensors.local(first), tensors.local(second)
        return (ours.device, ours.dtype) == (theirs.device, theirs.dtype) and torch.equal(ours, theirs)
    if _is_some(first) and (second is None or _is_some(second)):
        items = first[_SOME]
        others = second[_SOME] if second else {}
        return all(_are_equal(items.get(key, {}), others.get(key, {})) for key in items.keys() | others.keys())
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return isinstance(first, int | float | str | bytes) and type(first) is type(second) and first == second


class ModuleOwnState(OwnState):
    """It is carried only once it differs from what set-up made. A quantized layer's scales never do."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name)
        self.module = module
        self._first: Any = None  # alive, so that no other tensor gets the address of one of its own
        self._first_fingerprint = b""
        self._first_copy: Any = None

    def _is_worth_carrying(self, own: Any) -> bool:
        if not self._first_fingerprint:
            self._first = own
            self._first_fingerprint = _fingerprint(own)
            self._first_copy = _copied(own)
        return _fingerprint(own) != self._first_fingerprint

    def restore(self, saved: Any) -> None:
        if saved:
            super().restore(saved)
        elif self._first_copy and not self._has_failed and (self._has_any or not self._skipped_reads):
            had_any = self._has_any
            super().restore(_copied(self._first_copy))
            self._has_any = had_any

    def _common(self) -> dict[str, torch.Tensor]:
        module = self.module
        return {
            **dict(module.named_parameters(remove_duplicate=False)),
            **dict(module.named_buffers(remove_duplicate=False)),
        }

    def _read(self) -> dict[str, Any]:
        common = self._common()
        whole = self.module.state_dict()
        added = {key: value for key, value in whole.items() if key not in common and not _is_extra_state(key)}
        if not any(isinstance(value, torch.Tensor) for value in added.values()):
            return added
        places = {_storage(tensor) for tensor in common.values()}
        shown = {_storage(value) for value in whole.values() if isinstance(value, torch.Tensor)}
        # Tensors that stand in for parameters are computed from them. Loading them would write to the parameters.
        has_stand_ins = any(
            name not in whole and _storage(tensor) not in shown
            for name, tensor in common.items()
            if isinstance(tensor, nn.Parameter)
        )
        return {
            key: value
            for key, value in added.items()
            if not isinstance(value, torch.Tensor) or not (has_stand_ins or _storage(value) in places)
        }

    def _load(self, saved: dict[str, Any]) -> None:
        # The live tensors are copied onto themselves, where those of the state_dict() may have been rounded.
        common = self._common()
        whole = self.module.state_dict()
        whole.update({key: common[key].detach() for key in whole if key in common})
        whole.update(saved)
        self.module.load_state_dict(whole)


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.nbytes > _SMALL_BYTES


def _fingerprint(own: Any) -> bytes:
    """It reads no tensor that is large or on a GPU."""

    def refer(obj: object) -> object | None:
        if isinstance(obj, torch.Tensor) and (_is_large(obj) or not obj.is_cpu):
            return _storage(obj), internals.version(obj)
        return None

    return serialize(own, refer)


def _copied(own: Any) -> Any:
    """It shares the large tensors."""
    found: list[torch.Tensor] = []

    def refer(obj: object) -> int | None:
        if not isinstance(obj, torch.Tensor):
            return None
        found.append(obj if _is_large(obj) else obj.detach().clone())
        return len(found) - 1

    return deserialize(serialize(own, refer), found.__getitem__)


def _is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.endswith("_extra_state")


def _storage(tensor: torch.Tensor) -> int:
    here = tensors.local(tensor)
    if type(here) not in (torch.Tensor, nn.Parameter) or here.layout != torch.strided:
        return 0
    return here.untyped_storage().data_ptr()


class OptimizerOwnState(OwnState):
    """`layers` are the optimizer, those that it wraps, and those that wrap it."""

    def __init__(self, name: str, optimizer: Any, layers: list[Any]) -> None:
        super().__init__(name)
        self._optimizer = optimizer
        self._layers = layers

    def _read(self) -> Any:
        states = [state for layer in self._layers for state in getattr(layer, "state", {}).values()]
        groups = [group for layer in self._layers for group in layer.param_groups]
        own = _Pruner(states, groups).prune(self._optimizer.state_dict())
        return None if _is_nothing(own) else own

    def _load(self, saved: Any) -> None:
        with self._keeping_common_state():
            self._optimizer.load_state_dict(_grafted(self._optimizer.state_dict(), saved))

    @contextmanager
    def _keeping_common_state(self) -> Iterator[None]:
        """torch's loading makes new groups, which a wrapper would no longer share, and casts the state's tensors."""
        held = [
            (vars(layer), name, vars(layer)[name])
            for layer in self._layers
            for name in ("state", "param_groups")
            if name in vars(layer)
        ]
        contents = [container.copy() for _, _, container in held]
        try:
            yield
        finally:
            for (attributes, name, container), content in zip(held, contents, strict=True):
                attributes[name] = container
                container.clear()
                (container.update if name == "state" else container.extend)(content)


def _is_torchs_layout(value: dict[Any, Any]) -> bool:
    return isinstance(value.get("state"), dict) and isinstance(value.get("param_groups"), list)


class _Pruner:
    """Takes out of an optimizer's `state_dict()` what is in its `state` and its `param_groups`."""

    def __init__(self, states: list[Any], groups: list[dict[str, Any]]) -> None:
        self._states = states
        self._live = set(map(id, [*states, *groups]))
        self._settings = {key for group in groups for key in group}

    def prune(self, value: Any) -> Any:
        """`value` itself if there is nothing to take out."""
        if isinstance(value, dict) and _is_torchs_layout(value):
            return self._prune_torchs_layout(value)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            items = dict(enumerate(value))
        elif isinstance(value, dict):
            items = value
        else:
            return value
        kept = {key: self.prune(item) for key, item in items.items() if not self._is_live(item)}
        is_whole = len(kept) == len(items) and all(kept[key] is items[key] for key in kept)
        return value if is_whole else _some(kept)

    def _is_live(self, item: Any) -> bool:
        return isinstance(item, dict) and id(item) in self._live

    def _prune_torchs_layout(self, value: dict[Any, Any]) -> Any:
        own = {key: self.prune(item) for key, item in value.items() if key not in ("state", "param_groups")}
        copies = {key: state for key, state in value["state"].items() if id(state) not in self._live}
        known = {key for state in self._states if isinstance(state, dict) for key in state} if copies else set()
        own["state"] = _beyond(copies, known)
        own["param_groups"] = _beyond(dict(enumerate(value["param_groups"])), self._settings)
        return _some(own)


def _some(items: dict[Any, Any]) -> dict[str, dict[Any, Any]]:
    return {_SOME: {key: item for key, item in items.items() if not _is_nothing(item)}}


def _is_some(value: Any) -> bool:
    return isinstance(value, dict) and _SOME in value


def _is_nothing(value: Any) -> bool:
    return _is_some(value) and not value[_SOME]


def _beyond(dicts: dict[Any, Any], known: set[Any]) -> Any:
    def unknown(each: Any) -> Any:
        return _some({key: each[key] for key in each if key not in known}) if isinstance(each, dict) else each

    return _some({index: unknown(each) for index, each in dicts.items()})


def _grafted(current: Any, saved: Any) -> Any:
    if not _is_some(saved):
        return saved
    items = dict(enumerate(current)) if isinstance(current, list) else dict(current or {})
    if _is_torchs_layout(items):  # or torch would make a cast copy of all of it
        wanted = saved[_SOME].get("state", {}).get(_SOME, {})
        items["state"] = {key: state for key, state in items["state"].items() if key in wanted}
    items.update({key: _grafted(items.get(key), value) for key, value in saved[_SOME].items()})
    return list(items.values()) if isinstance(current, list) else items
