"""Keeps Megatron-Core's checkpoints and checks working when a save is redone, or when a replacement runs alone."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from samestep._integrations import host
from samestep._integrations.megatron_objects import SEAMS, release

_PACKAGE = "megatron.core.dist_checkpointing"
# The checks of a load that ask every rank for its keys, and those that check this rank's keys alone.
_LOCAL_CHECKS = {"log_all": "log_unexpected", "raise_all": "raise_unexpected", "return_all": "return_unexpected"}


def patch_core(_core: Any) -> None:
    if release() not in SEAMS.tested and SEAMS.find_changes():
        return  # `attach` will say what has changed
    parallel = _module("strategies.fully_parallel")
    for name, ours in (("load", _load), ("save", _save)):
        _patch(_module("serialization"), name, ours)
        setattr(import_module(_PACKAGE), name, getattr(_module("serialization"), name))
    _patch(parallel.FullyParallelLoadStrategyWrapper, "load", _load_in_parallel)
    _patch(parallel.FullyParallelSaveStrategyWrapper, "apply_saving_parallelization", _share_out_afresh)
    _patch(_module("strategies.torch").TorchDistSaveShardedStrategy, "async_save", _plan_afresh)
    _patch(_module("strategies.async_utils").AsyncCallsQueue, "schedule_async_request", _save_at_once)
    _patch(import_module("megatron.core.rerun_state_machine").RerunStateMachine, "validate_result", _validate)


def _module(name: str) -> Any:
    return import_module(f"{_PACKAGE}.{name}")


def _patch(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    native = getattr(owner, name)

    @functools.wraps(native)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return ours(native, *args, **kwargs) if host.is_in_protected_worker() else native(*args, **kwargs)

    setattr(owner, name, patched)


def _validate(native: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """It raises at a NaN in the loss or the gradients, which a replacement computes from placeholders."""
    if not host.is_catching_up():
        native(*args, **kwargs)


# A replacement's set-up may find a checkpoint that the lost worker's did not, and no peer will load it along.


def _load(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(native).bind(*args, **kwargs)
    if host.is_catching_up():
        call.apply_defaults()
        strict = call.arguments["strict"]
        call.arguments["strict"] = _LOCAL_CHECKS.get(getattr(strict, "value", strict), strict)
        call.arguments["validate_access_integrity"] = False
    return native(*call.args, **call.kwargs)


def _load_in_parallel(native: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    if host.is_catching_up():
        return strategy.base_strategy.load(*args, **kwargs)
    return native(strategy, *args, **kwargs)


def _save(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The lost worker has finished this save. Megatron writes in other processes, which no guard of ours reaches."""
    if not host.is_catching_up():
        return native(*args, **kwargs)
    is_async = inspect.signature(native).bind(*args, **kwargs).arguments.get("async_sharded_save")
    return _module("strategies.async_utils").AsyncRequest(None, (), []) if is_async else None


# With a plan from an earlier save, the other ranks would leave out collectives that a replacement makes.


def _share_out_afresh(native: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    strategy.do_cache_distribution = False
    return native(strategy, *args, **kwargs)


def _plan_afresh(native: Callable[..., Any], strategy: Any, *args: Any, **kwargs: Any) -> Any:
    strategy.use_cached_ckpt_structure = False
    # A dropped save leaves its writers' results behind, and each later save would take those of the one before it.
    results = _module("strategies.filesystem_async")._results_queue
    while results is not None and not results.empty():
        results.get_nowait()
    return native(strategy, *args, **kwargs)


def _save_at_once(_native: Callable[..., Any], queue: Any, request: Any) -> Any:
    """A replacement would know nothing of a save under way, and the other ranks would wait for it to finish that."""
    host.warn("Megatron's asynchronous saves run in the foreground, since a replacement could not finish one")
    request.execute_sync()
    queue.call_idx += 1
    return queue.call_idx
