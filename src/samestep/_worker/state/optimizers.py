"""An attached optimizer with those that it wraps: their settings, and all else that belongs to no one parameter."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from samestep._compat import internals, parallelism
from samestep._protocol.errors import SamestepError
from samestep._snapshots import tensors
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker.state import in_place
from samestep._worker.state.own_state import OptimizerOwnState, Surroundings

_FUSED = ("grad_scale", "found_inf")  # what a GradScaler leaves on a fused optimizer during its step
_COMMON = ("state", "param_groups", "defaults", *_FUSED)
_MOST_OUTCOME_BYTES = 1 << 20


StepHook = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]  # as torch's: the optimizer, args and kwargs


class Hooked(Protocol):
    def run_last(self) -> None: ...
    def remove(self) -> None: ...


class OptimizerPart:
    gathers_weights = False  # its update ends with collectives that only spread the finished weights

    def __init__(self, optimizer: Any, key: str = "") -> None:
        self.optimizer = optimizer
        self.key = key
        self.layers = dict(_layers(key, optimizer, set()))  # by name, outermost first
        self.is_zero = any(map(parallelism.is_zero, self.layers.values()))
        self.gathers_weights |= parallelism.is_zero(optimizer)
        # The one that holds this rank's state, unless it wraps another.
        self.local = optimizer.optim if parallelism.is_zero(optimizer) else optimizer
        self._holders = [layer for layer in self.layers.values() if not parallelism.is_zero(layer)]
        self.is_stock = all(type(layer).__module__.startswith("torch.optim.") for layer in self._holders)
        self.outcome = None if self.is_stock else UpdateOutcome(self)
        self._surroundings: Surroundings | None = None
        self._own: dict[str, OptimizerOwnState] = {}
        self._names: dict[int, str] = {}
        self._params: dict[str, torch.Tensor] = {}
        self._groups_at_attach = len(optimizer.param_groups)

    def start(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._find_own_states()

    def _find_own_states(self) -> None:
        for name, layer in self.layers.items():
            # ZeRO's state_dict() needs a gather first.
            is_readable = not any(parallelism.is_zero(inner) for _, inner in _layers(name, layer, set()))
            if self._surroundings and is_readable and internals.optimizer_adds_to_state_dict(layer):
                own = self._own.setdefault(name, OptimizerOwnState(name, layer, self._holders))
                own.start(self._surroundings)
                own.look_again()

    def covered(self) -> Iterable[object]:
        return self.layers.values()

    def params(self, layer: Any) -> Iterable[torch.Tensor]:
        return (param for group in layer.param_groups for param in group["params"])

    def hook(self, before: StepHook, after: StepHook) -> list[Hooked]:
        """Has them called around each update. The calls may nest, and the commit comes at the outermost."""
        return [internals.HookedStep(layer, before, after) for layer in self.layers.values()]

    def state_holders(self) -> list[tuple[str, Any]]:
        """The layers that have a `state` of their own on this rank, with their names in a checkpoint."""
        found: dict[int, tuple[str, Any]] = {}
        for name, layer in self.layers.items():
            if layer in self._holders and hasattr(layer, "state"):
                found.setdefault(id(layer.state), (self.key if layer is self.local else name, layer))
        return list(found.values())

    def learn_names(self, params: dict[str, torch.Tensor]) -> None:
        """A group that the script adds later is stored by its parameters' names."""
        self._params = params
        self._names = {id(param): name for name, param in params.items()}
        self._find_own_states()

    def capture(self) -> Any:
        # A scheduler's load_state_dict() does not set the learning rate: it lives here.
        groups = self.optimizer.param_groups
        added = [[self._names.get(id(p)) for p in group["params"]] for group in groups[self._groups_at_attach :]]
        attributes = vars(self.optimizer)
        fused = {name: attributes[name] for name in _FUSED if name in attributes}
        common = _settings(self.optimizer), [] if self.local is self.optimizer else _settings(self.local), added, fused
        if self.is_stock and not self._own:
            return common
        settings = {
            name: _settings(layer)
            for name, layer in self.layers.items()
            if layer is not self.local and layer.param_groups is not groups
        }
        shared = {name: _shared_state(layer) for name, layer in self.state_holders()}
        return *common, settings, shared, {name: own.capture() for name, own in self._own.items()}

    def restore(self, state: Any) -> None:
        settings, local_settings, added, fused, *more = state
        inner_settings, shared, own = more or [dict[str, Any]()] * 3
        if len(settings) - len(added) != self._groups_at_attach:
            raise SamestepError("the saved state is from another optimizer: its groups differ; use the same one")
        for names in added[len(self.optimizer.param_groups) - self._groups_at_attach :]:
            self.optimizer.add_param_group({"params": [self._params[name] for name in names]})
        for name in own.keys() & self._own.keys():
            self._own[name].restore(own[name])
        for name in _FUSED:
            vars(self.optimizer).pop(name, None)
        vars(self.optimizer).update(fused)
        _restore_settings(self.optimizer, settings)
        _restore_settings(self.local, local_settings)
        for name in inner_settings.keys() & self.layers.keys():
            _restore_settings(self.layers[name], inner_settings[name])
        for name, layer in self.state_holders():
            if name in shared:
                of_params = {key: value for key, value in layer.state.items() if isinstance(key, torch.Tensor)}
                in_place.restore_items(layer.state, of_params | shared[name])


class ShardedOptimizerPart(OptimizerPart):
    """The torch optimizer inside a framework's own, which updates this rank's share of the master weights.

    The framework's update is longer than the inner `step()`, so a subclass overrides `hook`. The update begins after
    the last collective that the new weights depend on. Any collective inside it must come after the last change to
    a master weight, and its inputs must stay as they are until the next update.
    """

    gathers_weights = True

    def gradients(self, param: torch.Tensor) -> list[torch.Tensor]:
        """As the update begins: what it will make this parameter's `grad` from. At other times, nothing."""
        return []


def _layers(name: str, optimizer: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    seen.add(id(optimizer))
    yield name, optimizer
    for attribute, value in vars(optimizer).items():
        if attribute in _COMMON:
            continue
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        for path, inner in [(attribute, value), *((f"{attribute}.{key}", item) for key, item in items)]:
            if isinstance(inner, torch.optim.Optimizer) and id(inner) not in seen:
                yield from _layers(f"{name}.{path}", inner, seen)


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    settings = list(map(dict, optimizer.param_groups))
    for group in settings:
        group.pop("params", None)
    return settings


def _restore_settings(optimizer: Any, settings: list[dict[str, Any]]) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=False):
        in_place.restore_items(group, {"params": group["params"], **saved})


def _shared_state(optimizer: Any) -> dict[Any, Any]:
    """What it keeps in `state` under a key that is no parameter, as MADGRAD does its count of steps."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}


class UpdateOutcome:
    """What the last update left in an optimizer, apart from the state of each parameter.

    A replacement that finishes a committed step may get the parameters already updated, and then has no gradients for
    them. So it can't compute what the update derives from those, such as Prodigy's step size. That comes with the
    parameters instead.
    """

    def __init__(self, part: OptimizerPart) -> None:
        self._part = part
        self._before: dict[tuple[str, str], bytes] = {}
        self._kept: tuple[bytes, list[torch.Tensor]] | None = None
        self.is_too_large = False

    def _fields(self) -> dict[tuple[str, str], Any]:
        return {
            (name, field): value
            for name, layer in self._part.layers.items()
            for field, value in vars(layer).items()
            if field not in _COMMON and not field.startswith("_optimizer_") and in_place.is_data(value)
        }

    def begin(self) -> None:
        self._before = {key: _fingerprint(value) for key, value in self._fields().items()}

    def end(self) -> None:
        # Only attributes that have changed: another may be particular to this rank.
        changed = {key: value for key, value in self._fields().items() if _fingerprint(value) != self._before.get(key)}
        found: list[torch.Tensor] = []

        def refer(obj: object) -> int | None:
            if not isinstance(obj, torch.Tensor) or tensors.is_dtensor(obj):
                return None
            found.append(obj)
            return len(found) - 1

        blob = serialize((self._part.capture(), changed), refer)
        self.is_too_large = internals.count_bytes(found) > _MOST_OUTCOME_BYTES
        # Clones, so that the host need not wait for a GPU.
        self._kept = (b"", []) if self.is_too_large else (blob, [tensor.detach().clone() for tensor in found])

    def as_sent(self) -> tuple[bytes, list[torch.Tensor]] | None:
        return self._kept

    def receive(self, sent: tuple[bytes, list[torch.Tensor]] | None) -> None:
        self._kept = sent

    def apply(self, sent: tuple[bytes, list[torch.Tensor]]) -> bool:
        """Returns False if it was too large to send."""
        blob, found = sent
        if not blob:
            return False
        state, changed = deserialize(blob, found.__getitem__)
        self._part.restore(state)
        for (name, field), value in changed.items():
            in_place.restore_fields(self._part.layers[name], {field: value})
        return True


def _fingerprint(value: object) -> bytes:
    if isinstance(value, torch.Generator):
        return tensors.to_bytes([value.get_state()])
    return serialize(value, lambda obj: (id(obj), internals.version(obj)) if isinstance(obj, torch.Tensor) else None)
