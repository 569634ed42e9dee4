"""Finds DeepSpeed's engines among the attached objects, and what belongs to them."""

import gc
import sys
import weakref
from typing import Any

import torch

from samestep._integrations import deepspeed_limits, host
from samestep._integrations.attributes import Attributes
from samestep._integrations.deepspeed_zero import Stage2Part, Stage3Part, ZeroOptimizerPart
from samestep._protocol.errors import AttachError

# In a worker: those whose weights are partitioned, and so were never whole in this process.
partitioned_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def make_parts(objects: dict[str, Any]) -> host.Adapted:
    """A script may also attach an engine's model, optimizer and scheduler. The engine's parts have those already."""
    engine_class = sys.modules["deepspeed"].DeepSpeedEngine
    adapted: host.Adapted = {}
    known: set[int] = set()
    for key, obj in objects.items():
        if isinstance(obj, engine_class) and id(obj) not in known:
            adapted[key] = _parts_of_engine(key, obj)
            known.update(map(id, [*obj.modules(), obj.optimizer, obj.optimizer.optimizer, obj.lr_scheduler or obj]))
    for key, obj in objects.items():
        if key in adapted:
            continue
        if id(obj) in known or id(_inside_accelerates_wrapper(obj)) in known:
            adapted[key] = {}
        elif _is_deepspeeds_scheduler(obj):
            adapted[key] = {key: _scheduler_part(obj)}
        elif isinstance(obj, torch.nn.Module) and any(map(_is_under_zero, obj.parameters())):
            raise _refusal(key, "its parameters belong to a DeepSpeed engine; attach the engine itself")
    _refuse_unattached_engines(known)
    return adapted


def _parts_of_engine(key: str, engine: Any) -> dict[str, Any]:
    reason = (host.is_in_worker() and deepspeed_limits.why_release_refused()) or deepspeed_limits.why_engine_refused(
        engine
    )
    if reason:
        raise _refusal(key, reason)
    part = Stage3Part(engine, key) if engine.zero_optimization_partition_weights() else Stage2Part(engine, key)
    # Checkpoints store these keys.
    parts = {
        key: host.ModulePart(engine.module, key),
        f"{key}.zero": part,
        f"{key}.optimizer": ZeroOptimizerPart(part, f"{key}.optimizer"),
    }
    if engine.lr_scheduler is not None:
        parts[f"{key}.lr_scheduler"] = _scheduler_part(engine.lr_scheduler)
    return parts


def _refusal(key: str, reason: str) -> AttachError:
    return AttachError(f"samestep.attach({key.partition('.')[0]}=...): {reason}")


def _inside_accelerates_wrapper(obj: Any) -> object:
    field = {"DeepSpeedOptimizerWrapper": "optimizer", "DeepSpeedSchedulerWrapper": "scheduler"}.get(type(obj).__name__)
    return getattr(obj, field) if field else obj


def _is_deepspeeds_scheduler(obj: object) -> bool:
    return any(kind.__module__ == "deepspeed.runtime.lr_schedules" for kind in type(obj).__mro__)


def _scheduler_part(scheduler: Any) -> host.StatefulPart:
    """The `state_dict()` of DeepSpeed's own lacks the rate that `get_last_lr()` returns."""
    return host.StatefulPart(Attributes(scheduler) if _is_deepspeeds_scheduler(scheduler) else scheduler)


def _is_under_zero(param: torch.Tensor) -> bool:
    return hasattr(param, "ds_id") or hasattr(param, "_hp_mapping")


def has_other_partitioned_engine(known: set[int]) -> bool:
    if any(id(engine) not in known for engine in partitioned_engines):
        gc.collect()
    return any(id(engine) not in known for engine in partitioned_engines)


OTHER_ENGINE = (
    "samestep can't protect a second model under DeepSpeed's ZeRO 3 that is not attached or has no optimizer, such as "
    "a reference model; keep that model out of DeepSpeed, or use ZeRO 2"
)


def _refuse_unattached_engines(known: set[int]) -> None:
    if has_other_partitioned_engine(known):
        raise AttachError(f"samestep.attach(): {OTHER_ENGINE}")
