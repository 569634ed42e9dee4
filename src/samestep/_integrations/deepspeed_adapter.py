"""Finds DeepSpeed's engines among the attached objects, and what belongs to them."""

import gc
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from samestep._integrations import deepspeed_limits, host
from samestep._integrations.attributes import Attributes
from samestep._integrations.deepspeed_zero import Stage2Part, Stage3Part, ZeroOptimizerPart
from samestep._protocol.errors import AttachError

# In a worker: those whose weights are partitioned, and so were never whole in this process.
partitioned_engines: weakref.WeakSet[Any] = weakref.WeakSet()
_has_attached_engine = False

_OTHER_ENGINE = (
    "samestep can't protect a second model under DeepSpeed's ZeRO 3 that is not attached, such as a reference model; "
    "keep that model out of DeepSpeed, or use ZeRO 2"
)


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
    if _has_other_partitioned_engine(known):
        raise AttachError(f"samestep.attach(): {_OTHER_ENGINE}")
    return adapted


def _parts_of_engine(key: str, engine: Any) -> dict[str, Any]:
    global _has_attached_engine
    reason = deepspeed_limits.why_release_refused() if host.is_in_worker() else ""
    reason = reason or deepspeed_limits.why_engine_refused(engine)
    if reason:
        raise _refusal(key, reason)
    _has_attached_engine = True
    part = Stage3Part(engine, key) if engine.zero_optimization_partition_weights() else Stage2Part(engine, key)
    # Checkpoints store these keys.
    parts: dict[str, Any] = {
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


def _has_other_partitioned_engine(known: set[int]) -> bool:
    if any(id(engine) not in known for engine in partitioned_engines):
        gc.collect()
    return any(id(engine) not in known for engine in partitioned_engines)


def why_training_refused(config: Mapping[str, Any] | None) -> str:
    """For a trainer that is about to make its engine from `config`, or to train without DeepSpeed."""
    if host.has_begun_training() and (config is not None or _has_attached_engine):
        return "samestep protects only a script's first training if DeepSpeed takes part; give each a job of its own"
    if config is None:
        return ""
    reason = deepspeed_limits.why_release_refused() or deepspeed_limits.why_config_refused(config)
    return reason or (_OTHER_ENGINE if _has_other_partitioned_engine(set()) else "")
