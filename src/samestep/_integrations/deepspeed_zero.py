"""The state of a DeepSpeed engine under ZeRO 1, 2 or 3.

Each rank's flat shards of the master weights are units, with the inner optimizer's state. ZeRO's `step()` first sums
the overflow flag and the gradients' norm over all ranks, then updates its shards, and then gathers the new weights. The
commit lies between the first two, where it updates the loss scale. So a step that overflows commits there too.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch

from samestep._integrations import host
from samestep._integrations.deepspeed_trace import ModuleTrace
from samestep._integrations.patching import replaced

# Checkpoints store these names.
_OF_THE_ENGINE = (
    "global_steps", "global_samples", "micro_steps", "skipped_steps", "losses", "_step_applied", "_global_grad_norm",
    "_is_gradient_accumulation_boundary",
)  # fmt: skip
_OF_ZERO = ("overflow", "clip_grad", "micro_step_id", "_global_grad_norm", "_is_gradient_accumulation_boundary")


def capture_counters(engine: Any) -> tuple[dict[str, Any], ...]:
    zero = engine.optimizer
    scaler = {name: value for name, value in vars(zero.loss_scaler).items() if isinstance(value, int | float)}
    return (
        {name: vars(engine)[name] for name in _OF_THE_ENGINE},
        {name: vars(zero)[name] for name in _OF_ZERO if name in vars(zero)},
        scaler,
    )


def restore_counters(engine: Any, counters: tuple[dict[str, Any], ...]) -> None:
    for owner, fields in zip((engine, engine.optimizer, engine.optimizer.loss_scaler), counters, strict=True):
        vars(owner).update(fields)


class EnginePart(host.FrameworkPart):
    """What the three stages have in common."""

    masters: list[torch.Tensor]

    def __init__(self, engine: Any, key: str) -> None:
        self.engine = engine
        self.zero = engine.optimizer
        self.is_updating = False  # from the commit until ZeRO's step() returns
        self._key = key

    def covered(self) -> Iterable[object]:
        return [self.engine, self.zero, self.zero.loss_scaler]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"{self._key}.zero_master{index}": master for index, master in enumerate(self.masters)}

    def capture(self) -> Any:
        # At the commit, the gradients are backed up with their units instead.
        return capture_counters(self.engine), None if self.is_updating else self._capture_gradients()

    def restore(self, state: Any) -> None:
        counters, gradients = state
        restore_counters(self.engine, counters)
        if gradients is not None:
            self._restore_gradients(gradients)

    def _capture_gradients(self) -> dict[str, Any]:
        """What earlier micro-batches have added up, if each is a marked call of its own."""
        raise NotImplementedError

    def _restore_gradients(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def forget_unfinished_step(self) -> None:
        self.engine._running_engine_step = False
        for timer in self.engine.timers.get_timers().values():
            timer.reset()

    def clean_after_exception(self) -> bool:
        self.forget_unfinished_step()
        self.zero._backward_hook_state.backward_active_depth = 0
        self.zero._backward_hook_state.reset_for_new_step()
        self.zero.zero_grad()
        return True


class Stage2Part(EnginePart):
    """ZeRO 1 too, which leaves unfinished sums in the parameters' `grad`. All ranks have the model's whole weights."""

    def __init__(self, engine: Any, key: str) -> None:
        super().__init__(engine, key)
        self.masters = self.zero.single_partition_of_fp32_groups
        self._ranks = tuple(sorted(torch.distributed.get_process_group_ranks(self.zero.dp_process_group)))
        self._shared = {id(param) for param in engine.module.parameters()}
        self._trained = {id(param) for group in self.zero.bit16_groups for param in group}

    def replicas(self, param: torch.Tensor) -> tuple[int, ...]:
        return self._ranks if id(param) in self._shared else ()

    def is_gathered(self, param: torch.Tensor) -> bool:
        return id(param) in self._trained

    def restore(self, state: Any) -> None:
        super().restore(state)
        # safe_get_full_optimizer_state() reads through views of the state, which may be other tensors by now.
        self.zero._hp_optimizer_states_linked = False
        if all(self.zero.optimizer.state.get(master) for master in self.masters):
            self.zero._lazy_init_hp_params_optimizer_state()

    def _capture_gradients(self) -> dict[str, Any]:
        zero = self.zero
        shares = {index: pieces for index, pieces in zero.averaged_gradients.items() if pieces}
        flat = {index: pieces.flat_partition for index, pieces in shares.items() if hasattr(pieces, "flat_partition")}
        return {
            "sums": {index: sums for index, sums in zero.all_grad_tensors.items() if sums is not None},
            "flat shares": flat,
            "shares": {
                index: [(piece, getattr(piece, "_zero_padding", False)) for piece in pieces]
                for index, pieces in shares.items()
                if index not in flat
            },
        }

    def _restore_gradients(self, saved: dict[str, Any]) -> None:
        zero = self.zero
        for index in range(len(self.masters)):
            zero.all_grad_tensors[index] = saved["sums"].get(index)
            zero.averaged_gradients[index] = None
        for index, flat in saved["flat shares"].items():
            zero.averaged_gradients[index] = zero._build_compact_grad_partition_buffer(index)
            zero.averaged_gradients[index].flat_partition.copy_(flat)
        for index, pieces in saved["shares"].items():
            zero.averaged_gradients[index] = [piece for piece, _ in pieces]
            for piece, is_padding in pieces:
                piece._zero_padding = is_padding

    def clean_after_exception(self) -> bool:
        zero = self.zero
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero.extra_large_param_to_reduce.clear()
        zero.params_already_reduced = [False] * len(zero.params_already_reduced)
        zero._release_ipg_buffers()
        return super().clean_after_exception()


class Stage3Part(EnginePart):
    """The model's parameters are empty between uses. Their data is in flat shards, or if frozen in one shard each."""

    def __init__(self, engine: Any, key: str) -> None:
        super().__init__(engine, key)
        self.masters = self.zero.fp32_partitioned_groups_flat
        self._trace = ModuleTrace(self.zero._get_param_coordinator(), engine.module)
        self._placeholders = {id(param) for param in engine.module.parameters()}

    def is_placeholder(self, param: torch.Tensor) -> bool:
        return id(param) in self._placeholders

    def tensors(self) -> dict[str, torch.Tensor]:
        # In fp32, each of these is its master as well, and keeps that name.
        shards = {f"{self._key}.zero_shard{i}": flat for i, flat in enumerate(self.zero.fp16_partitioned_groups_flat)}
        trained = {id(param) for group in self.zero.fp16_groups for param in group}
        frozen = {
            f"{self._key}.zero_shard.{path}": param.ds_tensor
            for path, param in self.engine.module.named_parameters()
            if id(param) not in trained
        }
        return super().tensors() | shards | frozen

    def capture(self) -> Any:
        return super().capture(), self._trace.capture()

    def restore(self, state: Any) -> None:
        common, trace = state
        super().restore(common)
        self._trace.restore(trace)

    def _capture_gradients(self) -> dict[str, Any]:
        written = self.zero._offload_boundary_param_ids  # despite its name, also without offload
        sums = list(self.zero.grad_partitions_flat_buffers.values()) if written else []
        return {"written": sorted(written), "sums": sums}

    def _restore_gradients(self, saved: dict[str, Any]) -> None:
        zero = self.zero
        zero._offload_boundary_param_ids = set(saved["written"])
        for buffer, sums in zip(zero.grad_partitions_flat_buffers.values(), saved["sums"], strict=False):
            buffer.copy_(sums)
        views = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for index, group in enumerate(zero.fp16_groups):
            zero.averaged_gradients[index] = [views[param.ds_id] for param in group] if saved["written"] else None

    def settle(self) -> None:
        self._trace.free_gathered()

    def clean_after_exception(self) -> bool:
        zero = self.zero
        self._trace.forget_unfinished_pass()
        for bucket in zero.ipg_buckets.values():
            bucket.clear_params()
        zero.params_already_reduced = dict.fromkeys(zero.params_already_reduced, False)
        return super().clean_after_exception()


class ZeroOptimizerPart(host.ShardedOptimizerPart):
    def __init__(self, engine: EnginePart, key: str) -> None:
        super().__init__(engine.zero.optimizer, key)
        self._engine = engine

    def params(self, layer: Any) -> Iterable[torch.Tensor]:
        """ZeRO 3 lends each master to the inner optimizer only for its `step()`."""
        return self._engine.masters

    def gradients(self, param: torch.Tensor) -> list[torch.Tensor]:
        engine = self._engine
        index = next(index for index, master in enumerate(engine.masters) if master is param)
        return list(engine.zero.averaged_gradients.get(index) or ()) if engine.is_updating else []

    def hook(self, before: host.StepHook, after: host.StepHook) -> list[host.Hooked]:
        arguments: tuple[Any, ...] = self.optimizer, (self.optimizer,), {}
        update = _HookedUpdate(
            self._engine, functools.partial(before, *arguments), functools.partial(after, *arguments)
        )
        return [update, *super().hook(before, after)]


class _HookedUpdate:
    def __init__(self, engine: EnginePart, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._engine = engine
        self._before = before
        self._after = after
        self._native_step = engine.zero.step
        self._native_update_scale = engine.zero._update_scale
        self._patches = ExitStack()
        self._patches.enter_context(replaced(engine.zero, step=self._step, _update_scale=self._update_scale))

    def _update_scale(self, has_overflow: bool = False) -> None:
        self._engine.is_updating = True
        self._before()
        # Not the argument: a replacement has only now got the lost worker's flag.
        self._native_update_scale(self._engine.zero.overflow)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._native_step(*args, **kwargs)
        except BaseException:
            self._engine.forget_unfinished_step()
            raise
        finally:
            self._engine.is_updating = False
        self._after()
        return result

    def run_last(self) -> None:
        pass  # a script can't hook into ZeRO's step()

    def remove(self) -> None:
        self._patches.close()
