"""Private attributes of tensors, modules, optimizers and streams."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

SCALER_TENSORS = ("scale", "_growth_tracker")  # the keys at which `scaler_state` may have a tensor for a number


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    return _pytree.tree_map(function, nested)


def version(tensor: torch.Tensor) -> int:
    """Rises with each change in place, except one made through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def sum_of_versions(params: Iterable[torch.Tensor]) -> int:
    return sum([param._version for param in params])


def count_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor._values().nbytes if tensor.is_sparse else tensor.nbytes for tensor in tensors)


def buffer_dict(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, with the buffers that `state_dict()` leaves out."""
    return module._buffers


def without_compile(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def run_pre_hook_last(optimizer: Any, hook_id: int) -> None:
    optimizer._optimizer_step_pre_hooks.move_to_end(hook_id)


def run_post_hook_first(optimizer: Any, hook_id: int) -> None:
    optimizer._optimizer_step_post_hooks.move_to_end(hook_id, last=False)


def count_pre_hooks(optimizer: Any) -> int:
    return len(optimizer._optimizer_step_pre_hooks)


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
