"""Megatron-Core's state beside its weights: generators, loss scales, gradient buffers and the gather of weights."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samestep._integrations import host
from samestep._integrations.megatron_objects import (
    bucket_groups_of,
    buffers_of,
    configs_in,
    is_distributed,
    links_of,
    main_weights_of,
)
from samestep._integrations.patching import replaced

_RANDOM = "megatron.core.tensor_parallel.random"
_RERUNS = "megatron.core.rerun_state_machine"
_EXPERTS = "megatron.core.transformer.moe.moe_utils"
_MULTI_TOKEN = "megatron.core.transformer.multi_token_prediction"


class MegatronPart(host.FrameworkPart):
    """One for all attached chunks and optimizers. Checkpoints store the keys of what it captures."""

    def __init__(self, models: dict[str, nn.Module], chunks: list[Any], optimizers: dict[str, Any]) -> None:
        self._optimizers = list(optimizers.values())
        self._links = [link for optimizer in self._optimizers for link in links_of(optimizer)]
        self._scalers = [link.grad_scaler for link in self._links if getattr(link, "grad_scaler", None)]
        self._chunks = [_Chunk(chunk) for chunk in chunks]
        self._configs = [config for model in models.values() for config in configs_in(model)]
        self._param_sync_funcs = [config.param_sync_func for config in self._configs]
        self._mains: dict[str, torch.Tensor] = {}
        self._replicas = {id(param): ranks for chunk in chunks for param, ranks in _replicas_in(chunk)}
        self._gathered = {id(p) for chunk in chunks for p in _params_if(chunk, "use_distributed_optimizer")}
        self._gathered_late = {id(p) for chunk in chunks for p in _params_if(chunk, "overlap_param_gather")}
        self._find_main_weights(models, optimizers)
        self._forcing = ExitStack()
        self._are_shards_in_doubt = False
        if host.is_in_protected_worker():
            self._watch()

    def _find_main_weights(self, models: dict[str, nn.Module], optimizers: dict[str, Any]) -> None:
        names = {id(p): f"{key}.{path}" for key, model in models.items() for path, p in model.named_parameters()}
        for key, optimizer in optimizers.items():
            for link in links_of(optimizer):
                for param, main in main_weights_of(link):
                    self._mains[f"{key}.main.{names.get(id(param), len(self._mains))}"] = main
                    self._gathered.add(id(param))
                    self._replicas[id(main)] = () if is_distributed(link) else self.replicas(param)

    def _watch(self) -> None:
        for chunk in self._chunks:
            chunk.watch(self._before_gather)
        for link in self._links:
            link.prepare_grads = partial(self._prepare_grads, link.prepare_grads)

    def _prepare_grads(self, native: Callable[[], bool]) -> bool:
        for chunk in self._chunks:
            chunk.note_gradients_used()
        return native()

    def _before_gather(self) -> None:
        """A dropped gather may have spoiled this rank's shard of the model, and a replica's copy may lack it."""
        if self._are_shards_in_doubt:
            self._are_shards_in_doubt = False
            for link in filter(is_distributed, self._links):
                link._copy_main_params_to_model_params()

    # What the weights are.

    def covered(self) -> Iterable[object]:
        return [*self._optimizers, *self._links, *self._scalers, _global(_RANDOM, "_CUDA_RNG_STATE_TRACKER")]

    def tensors(self) -> dict[str, torch.Tensor]:
        return self._mains

    def is_gathered(self, param: torch.Tensor) -> bool:
        return id(param) in self._gathered

    def is_gathered_late(self, param: torch.Tensor) -> bool:
        return id(param) in self._gathered_late

    def replicas(self, param: torch.Tensor) -> tuple[int, ...]:
        return self._replicas.get(id(param), ())

    def force_update(self, forced: bool) -> None:
        """`prepare_grads` returns whether the gradients have overflowed."""
        self._forcing.close()
        for optimizer in self._optimizers if forced else ():
            self._forcing.enter_context(
                replaced(optimizer, prepare_grads=partial(_without_overflow, optimizer.prepare_grads))
            )

    # The small state.

    def capture(self) -> dict[str, Any]:
        return {
            "generators": _capture_generators(),
            "scalers": [scaler.state_dict() for scaler in self._scalers],
            "chunks": [chunk.capture() for chunk in self._chunks],
            "aligned gathers": [config.param_sync_func is not None for config in self._configs],
            "timers": [name for name, timer in self._timers().items() if timer._started],
            "reruns": _capture_reruns(),
            "losses": {name: log["values"] for name, log in _loss_logs().items() if "values" in log},
        }

    def restore(self, state: dict[str, Any]) -> None:
        _restore_generators(state["generators"])
        for scaler, saved in zip(self._scalers, state["scalers"], strict=True):
            scaler.load_state_dict(saved)
        for chunk, saved in zip(self._chunks, state["chunks"], strict=True):
            chunk.restore(saved)
        self._restore_aligned_gathers(state["aligned gathers"])
        for name, timer in self._timers().items():  # it would refuse to start again after a dropped step
            timer._started = name in state["timers"]
        _restore_reruns(*state["reruns"])
        _restore_loss_logs(state["losses"])
        self._are_shards_in_doubt = True

    def _restore_aligned_gathers(self, are_on: list[bool]) -> None:
        """Megatron's own loops turn them off for the first step, and on again in code that a replacement skips."""
        for index, config in enumerate(self._configs):
            self._param_sync_funcs[index] = config.param_sync_func or self._param_sync_funcs[index]
            config.param_sync_func = self._param_sync_funcs[index] if are_on[index] else None
            if are_on[index] and config.param_sync_func is None:
                starts = [chunk.ddp.start_param_sync for chunk in self._chunks]
                config.param_sync_func = starts if len(starts) > 1 else starts[0]

    def _timers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for config in (*self._configs, *(link.config for link in self._links)):
            found |= getattr(config.timers, "_timers", {})
        return found


class _Chunk:
    """One of Megatron's DDP wrappers. Its gradients are state only between a backward pass and the update."""

    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        self._buffers = buffers_of(ddp)
        self._groups = bucket_groups_of(ddp)
        self._has_unused_gradients = False

    def watch(self, before_gather: Callable[[], None]) -> None:
        self.ddp.register_forward_pre_hook(self._on_forward)
        self.ddp.zero_grad_buffer = partial(self._zero_gradients, self.ddp.zero_grad_buffer)
        for group in self._groups:
            group.start_param_sync = partial(_gather, group, group.start_param_sync, before_gather)

    def _on_forward(self, *_: object) -> None:
        self._has_unused_gradients |= torch.is_grad_enabled()

    def _zero_gradients(self, native: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.note_gradients_used()
        native(*args, **kwargs)

    def note_gradients_used(self) -> None:
        self._has_unused_gradients = False

    def capture(self) -> tuple[bytes, bool, list[torch.Tensor]]:
        are_gathered = bytes(group.param_gather_dispatched for group in self._groups)
        gathers_in_forward = bool(self.ddp.remove_forward_pre_hook_handles)
        gradients = [buffer.grad_data for buffer in self._buffers] if self._has_unused_gradients else []
        return are_gathered, gathers_in_forward, gradients

    def restore(self, state: tuple[bytes, bool, list[torch.Tensor]]) -> None:
        are_gathered, gathers_in_forward, gradients = state
        for group, is_gathered in zip(self._groups, are_gathered, strict=False):
            group.param_gather_dispatched = bool(is_gathered)
            # What a call that raised half way may have left.
            group.param_gather_handle = None
            group.grad_reduce_handle = None
            group.is_last_microbatch = True
            if not group.is_first_batch:  # the first step's counts tell later steps when a bucket is ready
                group.per_param_grad_ready_counts = {}
        if gathers_in_forward and not self.ddp.remove_forward_pre_hook_handles:
            self.ddp.enable_forward_pre_hook()
        elif self.ddp.remove_forward_pre_hook_handles and not gathers_in_forward:
            self.ddp.disable_forward_pre_hook(param_sync=False)
        self._has_unused_gradients = bool(gradients)
        for index, buffer in enumerate(self._buffers):
            if gradients:
                buffer.grad_data.copy_(gradients[index])
            else:
                buffer.grad_data.zero_()


def _gather(group: Any, native: Callable[..., None], before: Callable[[], None], *args: Any, **kwargs: Any) -> None:
    if host.is_catching_up():  # it has its peers' weights already, and would overwrite them with placeholders
        group.param_gather_dispatched = True
        return
    before()
    native(*args, **kwargs)


def _without_overflow(prepare_grads: Callable[[], bool]) -> bool:
    prepare_grads()
    return False


def _params_if(chunk: Any, option: str) -> list[torch.Tensor]:
    buffers = buffers_of(chunk) if getattr(chunk.ddp_config, option) else []
    return [param for buffer in buffers for param in buffer.params]


def _replicas_in(chunk: Any) -> Iterable[tuple[torch.Tensor, tuple[int, ...]]]:
    dense = tuple(sorted(dist.get_process_group_ranks(chunk.dp_cp_group)))
    experts = tuple(sorted(dist.get_process_group_ranks(chunk.expt_dp_group)))
    return ((param, dense if getattr(param, "allreduce", True) else experts) for param in chunk.parameters())


def _global(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _capture_generators() -> dict[str, bytes]:
    """The tracker holds a generator's state, or with Transformer Engine's tracker the generator itself."""
    tracker = _global(_RANDOM, "_CUDA_RNG_STATE_TRACKER")
    states = tracker.get_states() if tracker else {}
    return {
        name: (state.get_state() if isinstance(state, torch.Generator) else state).numpy().tobytes()
        for name, state in states.items()
    }


def _restore_generators(saved: dict[str, bytes]) -> None:
    tracker = _global(_RANDOM, "_CUDA_RNG_STATE_TRACKER")
    if not (tracker and saved):
        return
    states = tracker.get_states()
    for name, data in saved.items():
        state = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        current = states.get(name)
        states[name] = current.set_state(state) if isinstance(current, torch.Generator) else state
    tracker.set_states(states)


def _capture_reruns() -> tuple[str, int]:
    """Even when it is disabled, Megatron's loops ask this machine whether the step's passes have yet to run."""
    machine = _global(_RERUNS, "_GLOBAL_RERUN_STATE_MACHINE")
    return (machine.state.name, machine.current_iteration) if machine else ("NOT_RUNNING_YET", 0)


def _restore_reruns(state: str, iteration: int) -> None:
    machine = _global(_RERUNS, "_GLOBAL_RERUN_STATE_MACHINE")
    if machine:
        machine.state = type(machine.state)[state]
        machine.current_iteration = iteration


def _loss_logs() -> dict[str, dict[str, Any]]:
    """The sums of the auxiliary losses, which each forward pass adds to until the script logs them."""
    multi_token = _global(_MULTI_TOKEN, "MTPLossLoggingHelper")
    experts = _global(_EXPERTS, "_MOE_LAYER_WISE_LOGGING_TRACKER") or {}
    return {**experts, **({_MULTI_TOKEN: multi_token.tracker} if multi_token else {})}


def _restore_loss_logs(saved: dict[str, torch.Tensor]) -> None:
    logs = _loss_logs()
    for name in logs.keys() - saved.keys():
        if "values" in logs[name]:
            logs[name]["values"].zero_()
    for name, values in saved.items():
        log = logs[name] if name in logs else _global(_EXPERTS, "_MOE_LAYER_WISE_LOGGING_TRACKER").setdefault(name, {})
        log["values"] = values


class SchedulerPart:
    """Its `load_state_dict` adds the saved count of steps to its own, and so can't undo a step."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def capture(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._scheduler).items() if isinstance(value, int | float | str)}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self._scheduler).update(state)

    def covered(self) -> Iterable[object]:
        return [self._scheduler]
