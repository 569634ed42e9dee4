"""DDP, FSDP2 and ZeRO."""

import sys
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from samestep import _accelerator as accelerator
from samestep._compat.tensors import is_dtensor

# A script may attach the module inside a DDP wrapper, which has no way back to it.
_live_ddps: list[weakref.ref[Any]] = []

_REFUSED = {
    "torch.distributed.fsdp.fully_sharded_data_parallel": "FSDP1 (FullyShardedDataParallel); use fully_shard (FSDP2)",
    "deepspeed": "DeepSpeed; use DDP, ZeroRedundancyOptimizer or fully_shard (FSDP2)",
    "megatron": "Megatron; use torch's own tensor and pipeline parallelism",
    "fairscale": "FairScale; use ZeroRedundancyOptimizer or fully_shard (FSDP2)",
}


def track_ddp() -> None:
    native = DistributedDataParallel.__init__

    def init(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)
        _live_ddps.append(weakref.ref(self))

    init.__wrapped__ = native  # type: ignore[attr-defined]
    DistributedDataParallel.__init__ = init  # type: ignore[method-assign]


def forget_other_ddps(objects: Iterable[object]) -> None:
    """The wrapper of an earlier training may live on around the same parameters."""
    modules = (module for obj in objects if isinstance(obj, torch.nn.Module) for module in obj.modules())
    _live_ddps[:] = [weakref.ref(module) for module in modules if isinstance(module, DistributedDataParallel)]


def why_refused(obj: object) -> str | None:
    for part in obj.modules() if isinstance(obj, torch.nn.Module) else [obj]:
        for base in type(part).__mro__:
            for prefix, reason in _REFUSED.items():
                if f"{base.__module__}.".startswith(f"{prefix}."):
                    return reason
    if getattr(obj, "_overlap_with_ddp", False):
        return "ZeroRedundancyOptimizer(overlap_with_ddp=True), which updates during backward; turn that off"
    return None


def is_zero(optimizer: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


class Wrappers:
    """The DDP and FSDP wrappers around a set of parameters."""

    def __init__(self, modules: Iterable[torch.nn.Module], params: Iterable[torch.Tensor]) -> None:
        ids = {id(param) for param in params}
        live = [ddp for ref in _live_ddps if (ddp := ref()) is not None]
        self._ddps = [ddp for ddp in live if any(id(param) in ids for param in ddp._module_parameters)]
        self._fsdps: list[Any] = [module for module in modules if hasattr(module, "_get_fsdp_state")]
        self._replicas: dict[int, tuple[int, ...]] = {}
        for ddp in self._ddps:
            ranks = tuple(sorted(getattr(getattr(ddp.process_group, "spec", None), "ranks", ())))
            self._replicas.update(dict.fromkeys(map(id, ddp._module_parameters), ranks))
        self._viewing = {id(p) for ddp in self._ddps if ddp.gradient_as_bucket_view for p in ddp._module_parameters}
        self._by_placement: dict[Any, tuple[int, ...]] = {}

    def replicas(self, param: Any) -> tuple[int, ...]:
        """The ranks that the layout says hold this same piece, this one included; or none if it is alone."""
        if not is_dtensor(param):
            ranks = self._replicas.get(id(param), ())
        elif not torch.distributed.is_initialized():  # a drill looks at the state after the script has ended
            ranks = ()
        else:
            key = param.device_mesh, param.placements
            if key not in self._by_placement:
                self._by_placement[key] = _replicas_on_mesh(*key)
            ranks = self._by_placement[key]
        return ranks if len(ranks) > 1 else ()

    def has_bucket_view(self, param: torch.Tensor) -> bool:
        return id(param) in self._viewing

    def flags(self) -> list[tuple[bool, bool]]:
        return [(ddp.require_forward_param_sync, ddp.require_backward_grad_sync) for ddp in self._ddps]

    def restore_flags(self, flags: list[tuple[bool, bool]]) -> None:
        for ddp, (forward, backward) in zip(self._ddps, flags, strict=False):
            ddp.require_forward_param_sync = forward
            ddp.require_backward_grad_sync = backward

    def unbuilt(self) -> int:
        """How many DDP wrappers have yet to settle their buckets, and with them the order of their sums."""
        return sum(
            not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters) for ddp in self._ddps
        )

    def uses_join(self) -> bool:
        return any(ddp._join_config.enable for ddp in self._ddps)

    def reshard(self) -> None:
        """An evaluation leaves FSDP's root gathered, and so one collective out of step with a replacement."""
        for module in self._fsdps:
            module.reshard()
            state = module._get_fsdp_state()
            if state._is_root and state._comm_ctx.post_forward_order:
                _reset_fsdp(state)

    def clean_after_exception(self) -> bool:
        """Whether a call that raised half way can be done again in this process."""
        for module in self._fsdps:
            state = module._get_fsdp_state()
            if state._is_root:
                _reset_fsdp(state)
        try:
            for ddp in self._ddps:
                ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return True


def is_syncing_only_counters() -> bool:
    """Whether the caller is DDP's broadcast of buffers, and the only integers among them are batch norms' counters."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_sync_buffers":
        frame = frame.f_back
    ddp = frame.f_locals.get("self") if frame else None
    return isinstance(ddp, torch.nn.parallel.DistributedDataParallel) and all(
        buffer.is_floating_point() or buffer.is_complex() or name.rpartition(".")[2] == "num_batches_tracked"
        for name, buffer in ddp.named_module_buffers.items()
    )


def _replicas_on_mesh(mesh: Any, placements: Any) -> tuple[int, ...]:
    here = mesh.get_coordinate()
    if not here:
        return ()
    index = tuple(slice(None) if each.is_replicate() else at for each, at in zip(placements, here, strict=False))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def _reset_fsdp(root: Any) -> None:
    """Forgets a forward pass that no backward pass will finish."""
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
        return
    # torch 2.11 and 2.12 have no such method. With the device idle, no event of theirs needs waiting for.
    accelerator.synchronize()
    idle = type(root._training_state).IDLE
    shared = root._comm_ctx
    shared.post_forward_order.clear()
    shared.all_gather_state = None
    shared.reduce_scatter_state = None
    getattr(shared, "reduce_scatter_states", []).clear()
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = idle
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            group._training_state = idle
            group._all_gather_result = None
            group._post_reduce_event = None
            group._all_reduce_state = None
            group._reshard_after_forward_event = None
            group._partial_reduce_output = None
            group._post_forward_indices.clear()
            group._to_sharded()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
