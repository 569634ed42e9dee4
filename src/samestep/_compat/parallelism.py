"""DDP, FSDP2 and ZeRO."""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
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
    "megatron": "this object of Megatron's; attach its model chunks, with their optimizers and schedulers",
    "deepspeed": "this part of DeepSpeed by itself; attach the engine that deepspeed.initialize() returns",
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


def is_comm_hook_state(obj: object) -> bool:
    if any(kind.__module__.startswith("torch.distributed.algorithms.") for kind in type(obj).__mro__):
        return True
    # Not from `_live_ddps`, which is empty under plain torchrun.
    ddps = (each for each in gc.get_objects() if DistributedDataParallel in type(each).__mro__)
    return any(state is obj for ddp in ddps for state in _hook_states(ddp))


def _hook_states(ddp: Any) -> list[object]:
    """A hook that is a method may keep its state in its own object."""
    found = [
        each for hook, state in vars(ddp).get("_comm_hooks", ()) for each in (state, getattr(hook, "__self__", None))
    ]
    return [each for each in found if not isinstance(each, torch.distributed.ProcessGroup | type | None)]


def is_local_sgd(obj: object) -> bool:
    """Whether it is the optimizer or the hook's state of post-local SGD, under which DDP's ranks part on purpose."""
    return any(kind.__name__ in ("PostLocalSGDOptimizer", "PostLocalSGDState") for kind in type(obj).__mro__)


class Wrappers:
    """The DDP and FSDP wrappers around a set of parameters."""

    def __init__(self, modules: Iterable[torch.nn.Module], params: Iterable[torch.Tensor]) -> None:
        ids = {id(param) for param in params}
        live = [ddp for ref in _live_ddps if (ddp := ref()) is not None]
        self._ddps = [ddp for ddp in live if any(id(param) in ids for param in ddp._module_parameters)]
        self._fsdps: list[Any] = [module for module in modules if hasattr(module, "_get_fsdp_state")]
        self._replicas: dict[int, tuple[int, ...]] = {}
        parting = [ddp for ddp in self._ddps if any(map(is_local_sgd, _hook_states(ddp)))]
        self.has_local_sgd = bool(parting)
        for ddp in self._ddps:
            if ddp in parting:
                continue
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

    def hook_states(self) -> list[object]:
        return [state for ddp in self._ddps for state in _hook_states(ddp)]

    def flags(self) -> list[tuple[bool, bool]]:
        return [(ddp.require_forward_param_sync, ddp.require_backward_grad_sync) for ddp in self._ddps]

    def restore_flags(self, flags: list[tuple[bool, bool]]) -> None:
        for ddp, (forward, backward) in zip(self._ddps, flags, strict=False):
            ddp.require_forward_param_sync = forward
            ddp.require_backward_grad_sync = backward

    def unbuilt(self) -> int:
        """How many DDP wrappers have yet to settle their buckets, and with them the order of their sums."""
        return sum(map(_is_unbuilt, self._ddps))

    def has_only_plain_ddps(self) -> bool:
        """Whether the buckets are all that they change in their second step."""
        return all(
            type(ddp) is DistributedDataParallel
            and not (ddp.static_graph or ddp.gradient_as_bucket_view or vars(ddp).get("_comm_hooks"))
            for ddp in self._ddps
        )

    def rebuild_buckets(self) -> bool:
        """As the next forward pass would, with the same collectives. Returns whether all are now settled."""
        for ddp in filter(_is_unbuilt, self._ddps):
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        return not self.unbuilt()

    @contextmanager
    def noting_reductions(self, as_before: list[list[bool]] | None = None) -> Iterator[list[list[bool]]]:
        """For each DDP wrapper that has yet to settle its buckets: which forward passes were outside `no_sync()`.

        It settles them in the forward pass after the first of those, with collectives that all ranks must join. With
        `as_before`, the passes are as they were in that list, whatever the script asks for.
        """
        wanted = dict(enumerate(as_before or []))
        spies = [_ReducerSpy(ddp, wanted.get(index, [])) for index, ddp in enumerate(self._ddps)]
        with ExitStack() as stack:
            for ddp, spy in zip(self._ddps, spies, strict=True):
                if _is_unbuilt(ddp):
                    stack.callback(setattr, ddp, "reducer", ddp.reducer)
                    ddp.reducer = spy
            yield [spy.reductions for spy in spies]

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


def _is_unbuilt(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets and bool(ddp.static_graph or not ddp.find_unused_parameters)


class _ReducerSpy:
    """Stands in for DDP's reducer, whose `_rebuild_buckets` is called in every forward pass that has gradients."""

    def __init__(self, ddp: Any, wanted: list[bool]) -> None:
        self.reductions: list[bool] = []
        self._ddp = ddp
        self._wanted = wanted
        self._reducer = getattr(ddp, "reducer", None)
        # As attributes, so that torch.compile finds no frame of ours to trace.
        names = [name for name in dir(self._reducer) if not name.startswith("__")]
        vars(self).update({name: getattr(self._reducer, name) for name in names})
        self._rebuild_buckets = torch.compiler.disable(self._begin_pass)

    def _begin_pass(self) -> Any:
        assert self._reducer
        if len(self.reductions) < len(self._wanted):
            reduces = self._wanted[len(self.reductions)]
            if reduces and not self._ddp.require_backward_grad_sync:
                self._reducer.prepare_for_forward()
            self._ddp.require_backward_grad_sync = reduces
        self.reductions.append(bool(self._ddp.require_backward_grad_sync))
        return self._reducer._rebuild_buckets()


class UnreducedGradients:
    """What FSDP has accumulated under `set_requires_gradient_sync(False)`. It is in no parameter's `grad`."""

    def __init__(self, modules: Iterable[Any]) -> None:
        states = [module._get_fsdp_state() for module in modules if hasattr(module, "_get_fsdp_state")]
        self._groups = list(dict.fromkeys(group for state in states for group in _param_groups(state)))
        self._params = [param for group in self._groups for param in group.fsdp_params]

    def capture(self) -> dict[tuple[str, int], Any]:
        found: dict[tuple[str, int], Any] = {}
        for index, group in enumerate(self._groups):
            if not (group.reduce_grads and group.all_reduce_grads):
                found["switches", index] = group.reduce_grads, group.all_reduce_grads
            if group._partial_reduce_output is not None:
                found["partial", index] = group._partial_reduce_output
        for index, param in enumerate(self._params):
            whole = getattr(param, "_unsharded_param", None)
            if whole is not None and whole.grad is not None:
                found["whole", index] = whole.grad
            if param.unsharded_accumulated_grad is not None:
                found["cast", index] = param.unsharded_accumulated_grad
        return found

    def restore(self, saved: dict[tuple[str, int], Any]) -> None:
        for index, group in enumerate(self._groups):
            group.reduce_grads, group.all_reduce_grads = saved.get(("switches", index), (True, True))
            group._partial_reduce_output = saved.get(("partial", index))
        for index, param in enumerate(self._params):
            whole = saved.get(("whole", index))
            param.unsharded_accumulated_grad = saved.get(("cast", index))
            if hasattr(param, "_unsharded_param"):
                param._unsharded_param.grad = whole
            elif whole is not None:  # there has been no forward pass yet, and FSDP adds to either in the same way
                param.unsharded_accumulated_grad = whole


def _param_groups(state: Any) -> Iterable[Any]:
    return getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])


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
        for group in _param_groups(state):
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
