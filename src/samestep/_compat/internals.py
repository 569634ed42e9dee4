"""Private attributes of tensors, modules, optimizers and streams."""

import functools
import operator
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch.utils import _pytree

SCALER_TENSORS = ("scale", "_growth_tracker")  # the keys at which `scaler_state` may have a tensor for a number
_version_of = operator.attrgetter("_version")


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    return _pytree.tree_map(function, nested)


def leaves_of(nested: Any) -> list[Any]:
    return list(_pytree.tree_leaves(nested))


def version(tensor: torch.Tensor) -> int:
    """Rises with each change in place, except one made through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def sum_of_versions(params: Iterable[torch.Tensor]) -> int:
    return sum(map(_version_of, params))


def count_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor._values().nbytes if tensor.is_sparse else tensor.nbytes for tensor in tensors)


def buffer_dict(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, with the buffers that `state_dict()` leaves out."""
    return module._buffers


def without_compile(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def module_adds_to_state_dict(module: torch.nn.Module) -> bool:
    """Whether code other than torch's takes part in its own share of `state_dict()`."""
    kind = type(module)
    functions = (
        vars(module).get("state_dict", kind.state_dict),
        kind._save_to_state_dict,
        *module._state_dict_hooks.values(),
        *module._state_dict_pre_hooks.values(),
    )
    return not all(map(_is_torchs, functions))


def _is_torchs(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return (getattr(function, "__module__", None) or "").startswith("torch.")


def optimizer_adds_to_state_dict(optimizer: Any) -> bool:
    attributes = vars(optimizer)
    return bool(
        attributes.get("state_dict", type(optimizer).state_dict) is not torch.optim.Optimizer.state_dict
        or attributes.get("_optimizer_state_dict_pre_hooks")
        or attributes.get("_optimizer_state_dict_post_hooks")
    )


class HookedStep:
    """Has `before` and `after` called as an optimizer's step hooks, closer to the update than the script's own."""

    def __init__(self, optimizer: Any, before: Callable[..., None], after: Callable[..., None]) -> None:
        self._optimizer = optimizer
        self._handles: list[Any] = []
        self._is_removed = False
        if getattr(type(optimizer).step, "hooked", False) and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            self._handles = [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
            optimizer._optimizer_step_post_hooks.move_to_end(self._handles[1].id, last=False)
        else:
            self._wrap(before, after)

    def _wrap(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        """For one that has skipped Optimizer.__init__, which is what makes step() call the hooks."""
        native = self._optimizer.step

        @functools.wraps(native)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_removed:  # a scheduler may have wrapped it again, so it stays in place
                return native(*args, **kwargs)
            before(optimizer, (optimizer, *args), kwargs)
            result = native(*args, **kwargs)
            after(optimizer, (optimizer, *args), kwargs)
            return result

        self._optimizer.step = MethodType(step, self._optimizer)  # a scheduler takes it for a method

    def run_last(self) -> None:
        """Moves `before` behind the hooks that were added since."""
        if self._handles:
            self._optimizer._optimizer_step_pre_hooks.move_to_end(self._handles[0].id)

    def remove(self) -> None:
        self._is_removed = True
        while self._handles:
            self._handles.pop().remove()


def count_pre_hooks(optimizer: Any) -> int:
    return len(getattr(optimizer, "_optimizer_step_pre_hooks", ()))


def scaler_state(scaler: Any) -> dict[str, Any]:
    """A GradScaler's `state_dict()`, but with its GPU tensors as they are. Reading each as a number takes a wait."""
    is_on_device = scaler.is_enabled() and scaler._scale is not None and not scaler._scale.is_cpu
    if not is_on_device or type(scaler).state_dict is not torch.amp.GradScaler.state_dict:
        state: dict[str, Any] = scaler.state_dict()
        return state
    return {
        "scale": scaler._scale,
        "growth_factor": scaler.get_growth_factor(),
        "backoff_factor": scaler.get_backoff_factor(),
        "growth_interval": scaler.get_growth_interval(),
        "_growth_tracker": scaler._growth_tracker,
    }


def scaler_step_states(scaler: Any) -> dict[int, dict[str, Any]]:
    """By the optimizer's id: what a GradScaler knows of the step under way."""
    states: dict[int, dict[str, Any]] = scaler._per_optimizer_states
    return states


def force_scaler_step(scaler: Any, is_forced: bool) -> None:
    """While forced, `scaler.step()` reaches the optimizer whatever the gradients are."""
    if is_forced:
        scaler._maybe_opt_step = lambda optimizer, _state, *args, **kwargs: optimizer.step(*args, **kwargs)
    else:
        vars(scaler).pop("_maybe_opt_step", None)


def around_stream_waits(wrapper: Callable[[Any, Callable[[], None]], None]) -> None:
    """`wrapper` gets the stream, and a function that makes it wait. `wait_stream()` passes through here too."""
    native = torch.cuda.Stream.wait_event

    def wait_event(stream: Any, event: Any) -> None:
        wrapper(stream, lambda: native(stream, event))

    torch.cuda.Stream.wait_event = wait_event  # type: ignore[method-assign, assignment]
