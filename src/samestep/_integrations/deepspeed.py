"""Prepares DeepSpeed in a worker, so that a replacement can run a script's set-up alone.

The engine's state is in `deepspeed_zero.py`. No patch here changes a script that is not protected.
"""

import functools
import itertools
import os
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from samestep._integrations import deepspeed_adapter, host
from samestep._integrations.deepspeed_limits import why_engine_refused
from samestep._integrations.deepspeed_zero import capture_counters, restore_counters
from samestep._protocol.errors import SamestepError

_loads = itertools.count(1)


def patch_package(_package: Any) -> None:
    engine = "deepspeed.runtime.engine:DeepSpeedEngine"
    partitions = "deepspeed.runtime.zero.partition_parameters"
    _around(engine, "__init__", _note_engine)
    _around(engine, "_broadcast_model", _unrecorded)
    _around(engine, "load_checkpoint", _load_checkpoint)
    _around(engine, "offload_states", _refuse_offload)
    _around(f"{partitions}:Init", "_zero_init_param", _unrecorded)
    _around(f"{partitions}:GatheredParameters", "__enter__", _unrecorded_if_modifying)
    _around(f"{partitions}:GatheredParameters", "__exit__", _unrecorded_if_modifying)
    _around("deepspeed.runtime.dataloader:DeepSpeedDataLoader", "__iter__", _begin_pass)
    _around("deepspeed.monitor.monitor:MonitorMaster", "write_events", _write_true_events)
    # These three move tensors between ranks without the process group, where no failure could be handled.
    _around("deepspeed.comm.torch", "build_shm_op", _leave_out)
    _around("deepspeed.comm.custom_collective", "initialize", _leave_out)
    _around("deepspeed.comm.mori", "init", _leave_out_sdma)
    _around("deepspeed.comm.torch:TorchBackend", "inference_all_reduce", _all_reduce_in_group)


def _around(path: str, name: str, wrapper: Callable[..., Any]) -> None:
    try:
        owner = pkgutil.resolve_name(f"{path}:" if ":" not in path else path)
        native = getattr(owner, name)
    except (ImportError, AttributeError):
        return  # another release: `attach` checks its seams, if the script uses it at all

    @functools.wraps(native)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(native, *args, **kwargs) if host.will_protect() else native(*args, **kwargs)

    setattr(owner, name, patched)


def _note_engine(native: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    native(engine, *args, **kwargs)
    if engine.zero_optimization_partition_weights():
        deepspeed_adapter.partitioned_engines.add(engine)


def _unrecorded(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For collectives that spread the first weights. Those are too large to keep, and a replacement gets later ones."""
    with host.unrecorded():
        return native(*args, **kwargs)


def _unrecorded_if_modifying(native: Callable[..., Any], block: Any, *args: Any) -> Any:
    """This is how a script initialises partitioned weights, or loads them from a file."""
    if block.enabled and block.src_rank is not None and host.is_in_setup():
        return _unrecorded(native, block, *args)
    return native(block, *args)


def _load_checkpoint(native: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """A replacement needs no checkpoint, only what the script learned from the one that the job began with."""
    if not host.is_in_setup():
        # It writes through `.data`, and a changed version is what has the weights backed up again.
        for masters in ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"):
            torch.autograd.graph.increment_version(getattr(engine.optimizer, masters, ()))
    if not host.is_in_setup() or host.has_begun_training() or why_engine_refused(engine):
        return native(engine, *args, **kwargs)
    key = f"DeepSpeed's checkpoint {next(_loads)}"
    first = host.same_as_first_worker(key, None) if host.is_catching_up() else None
    if first:
        path, client_state, counters = first
        restore_counters(engine, counters)
        return path, client_state
    path, client_state = _unrecorded(native, engine, *args, **kwargs)
    # DeepSpeed hands the frozen weights back along with the script's own values.
    kept = client_state and {name: value for name, value in client_state.items() if name != "frozen_param_fragments"}
    host.same_as_first_worker(key, (path, kept, capture_counters(engine)))
    return path, client_state


def _refuse_offload(*_args: Any, **_kwargs: Any) -> None:
    raise SamestepError("samestep can't protect DeepSpeed's offload_states(); leave the state on its device")


def _begin_pass(native: Callable[[Any], Any], loader: Any) -> Iterator[Any]:
    """The loader is its own iterator. Each pass needs another, whose position can be followed."""
    return _batches_of(native(loader))


def _batches_of(loader: Any) -> Iterator[Any]:
    with suppress(StopIteration):
        while True:
            yield next(loader)


def _write_true_events(native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not (host.is_catching_up() or host.is_try_dropped()):
        native(*args, **kwargs)


def _leave_out(*_args: Any, **_kwargs: Any) -> None:
    return None


def _leave_out_sdma(*_args: Any, **_kwargs: Any) -> None:
    if "DS_SDMA_ALLGATHER" in os.environ:
        host.say("DeepSpeed's SDMA all-gather is off: it goes round the process group, which samestep protects")


def _all_reduce_in_group(native: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _say_of_all_reduce()
    return native(*args, **kwargs)


@functools.cache
def _say_of_all_reduce() -> None:
    host.say(
        "DeepSpeed's inference_all_reduce() uses the process group and not shared memory, so that samestep can protect "
        "it; its sums may round differently than under torchrun"
    )
