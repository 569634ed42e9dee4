"""The process group that scripts, DDP, FSDP and device meshes hold. All private calls into c10d are here."""

import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as _c10d

from samestep import _accelerator as accelerator
from samestep._import_hooks import after_import
from samestep._protocol.errors import SamestepError
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.ops import BATCH, LAYOUTS, Op
from samestep._worker.collectives.specs import GroupSpec

c10d: Any = _c10d
_PLUGIN = "samestep"


class StableWork(dist.Work):
    def __init__(self, dispatcher: Dispatcher, ops: list[Op], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._dispatcher, self._ops, self._outputs = dispatcher, ops, outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        for op in self._ops:
            self._dispatcher.wait(op)
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        for op in self._ops[:-1]:
            self._dispatcher.wait(op)
        return self._dispatcher.future(self._ops[-1], self._outputs)

    def is_completed(self) -> bool:
        is_aborting = self._dispatcher.pool.is_cut and any(op.is_nccl for op in self._ops)  # asking would block then
        if is_aborting or all(work.is_completed() for op in self._ops for work in op.works):
            self.wait()  # it may have completed by failing
        return all(op.done for op in self._ops)

    def is_success(self) -> bool:
        return self.is_completed()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return self._ops[0].source_rank

    source_rank = _source_rank

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream


class StableGroup(dist.ProcessGroup):
    def __init__(self, dispatcher: Dispatcher, spec: GroupSpec, store: dist.Store, device: torch.device | None) -> None:
        super().__init__(spec.rank, len(spec.ranks))  # type: ignore[call-arg]
        self.spec = spec
        self._dispatcher, self._store, self._device = dispatcher, store, device
        self._name = self._description = ""
        self._coalesced: list[Op] | None = None
        self._batch: list[tuple[str, torch.Tensor, int, int]] = []

    def _issue(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work | None:
        if self._coalesced is not None and name in ("send", "recv"):
            self._batch.append((name, args[0][0], args[1], args[2]))
            return None
        if name == "barrier":
            kwargs = {"opts": self._place_barrier(*args, *kwargs.values())}
            args = ()
        op = Op(self.spec, name, list(args), kwargs)
        outputs = op.outputs
        self._dispatcher.issue(op)
        if self._coalesced is not None:
            self._coalesced.append(op)
        return StableWork(self._dispatcher, [op], outputs)

    def _place_barrier(self, given: Any = None) -> Any:
        """Names its device. A new NCCL backend has seen no tensor yet, and would guess the GPU from the rank."""
        options: Any = given if isinstance(given, dist.BarrierOptions) else dist.BarrierOptions()
        backends = self.spec.backends
        asks_for_gpu = options.device_ids or self._device or (options.device and options.device.type == "cuda")
        if backends.get("cuda") != "nccl" or ("cpu" in backends and not asks_for_gpu):
            options.device = torch.device("cpu" if "cpu" in backends else "cuda")
            return options
        options.device_ids = options.device_ids or [accelerator.device_for_barrier().index]
        options.device = torch.device("cuda", options.device_ids[0])
        return options

    def issue_batch(self, p2p_ops: list[Any]) -> list[dist.Work]:
        """What `batch_isend_irecv` does. Unless they are grouped, its sends and receives can deadlock on NCCL."""
        device = p2p_ops[0].tensor.device

        def issue_each() -> list[Any]:
            return [each.op(each.tensor, each.peer, group=self, tag=each.tag) for each in p2p_ops]

        if self.spec.backends.get(device.type) != "nccl":
            return issue_each()
        self._start_coalescing(device)
        try:
            issue_each()
        except BaseException:
            self._coalesced = None
            raise
        return [self._end_coalescing(device)]

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced, self._batch = [], []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        ops, batch = self._coalesced or [], self._batch
        self._coalesced, self._batch = None, []
        if batch:
            received, sent = ([tensor for name, tensor, *_ in batch if name == kind] for kind in ("recv", "send"))
            ops.append(Op(self.spec, BATCH, [received, sent, [(name, peer, tag) for name, _, peer, tag in batch]], {}))
            self._dispatcher.issue(ops[-1])
        return StableWork(self._dispatcher, ops, [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        # The coordinator does the monitoring, and a rank that is being replaced is not an error.
        self.barrier(dist.BarrierOptions()).wait()

    def getBackendName(self) -> str:
        return _PLUGIN  # given "gloo" or "nccl", DDP's logger looks for a native backend and raises

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = name
        dist.ProcessGroup._set_group_name(self, name)  # type: ignore[arg-type]

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        if self._dispatcher.pool.is_cut:
            raise RuntimeError("the native backend is being replaced")
        return self._dispatcher.pool.connected(self.spec).native._get_backend(device)

    def set_timeout(self, timeout: timedelta) -> None:
        self.spec.timeout = timeout

    def shutdown(self) -> None:
        # Not yet: a peer that fails in its last barrier needs this group again.
        self.spec.close()

    abort = shutdown
    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)
    _device_types = property(lambda self: [torch.device(name) for name in self.spec.backends])


def _collective(name: str) -> Callable[..., dist.Work | None]:
    def method(self: StableGroup, *args: Any, **kwargs: Any) -> dist.Work | None:
        return self._issue(name, args, kwargs)

    method.__name__ = name
    return method


for _name in LAYOUTS:
    if hasattr(dist.ProcessGroup, _name):
        setattr(StableGroup, _name, _collective(_name))


def _device_backends(backend: Any) -> dict[str, str]:
    backends = {device: str(name) for device, name in c10d.BackendConfig(backend).get_device_backend_map().items()}
    if getattr(sys.modules.get("torch.distributed.config"), "use_torchcomms", False):
        raise SamestepError("samestep can't protect TorchComms; unset TORCH_DISTRIBUTED_USE_TORCHCOMMS")
    if unknown := set(backends.values()) - {"gloo", "nccl"}:
        raise SamestepError(f"samestep can't protect the {unknown.pop()!r} backend; use 'nccl' or 'gloo'")
    if "nccl" in backends.values() and not dist.is_nccl_available():
        raise RuntimeError("Distributed package doesn't have NCCL built in")
    present = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    return {device: name for device, name in backends.items() if device in present}


def install(dispatcher: Dispatcher, native_helper: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what torch should call in place of `native_helper`, its `_new_process_group_helper`."""
    dist.Backend.register_backend(_PLUGIN, lambda *_: None, devices=["cpu"])

    def helper(
        size: int, rank: int, ranks: list[int], backend: Any, store: dist.Store, group_name: str, *args: Any, **kw: Any
    ) -> Any:
        if backend == "fake":  # it reaches no one: device meshes use it for dimensions that are never communicated on
            return native_helper(size, rank, ranks, backend, store, group_name, *args, **kw)
        # With no bound device, torch makes subgroups afresh instead of splitting a communicator that may be replaced.
        if device := kw.pop("device_id", None):
            accelerator.claim(device)
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        options, backends = kw.pop("backend_options", None), _device_backends(backend)

        def create(prefixed: dist.Store, _rank: int, _size: int, timeout: timedelta) -> StableGroup:
            spec = GroupSpec(group_name, tuple(ranks or range(size)), rank, backends, options, timeout)
            dispatcher.pool.add(spec)
            return StableGroup(dispatcher, spec, prefixed, device)

        c10d.Backend._plugins[_PLUGIN.upper()] = c10d.Backend._BackendPlugin(create, False)
        group, prefixed = native_helper(size, rank, ranks, _PLUGIN, store, group_name, *args, **kw)
        if isinstance(group, StableGroup):
            c10d._world.pg_map[group] = (backend, prefixed)
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
        return group, prefixed

    after_import("torch._dynamo", _keep_out_of_graphs)
    _keep_batches_grouped()
    _keep_timeouts_ours()
    _let_checkpoints_load_alone(dispatcher)
    return helper


def _keep_out_of_graphs(dynamo: Any) -> None:
    """C++ calls these while a compiled function is running, and Dynamo would try to trace them."""
    for owner, names in (
        (StableGroup, [*LAYOUTS, "getBackendName", "getGroupName"]),
        (StableWork, ["wait", "get_future"]),
    ):
        for name in set(names) & vars(owner).keys():
            setattr(owner, name, dynamo.disable(vars(owner)[name]))


def _keep_batches_grouped() -> None:
    """torch's own `batch_isend_irecv` either does not group our batches, or needs a backend that may be gone.

    Its code is replaced, and not its name, because modules that were imported earlier hold the function itself.
    """
    public = c10d.batch_isend_irecv
    native = FunctionType(public.__code__, public.__globals__)

    def batch_isend_irecv(p2p_op_list: list[Any]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group or dist.group.WORLD
        return group.issue_batch(p2p_op_list) if isinstance(group, StableGroup) else native(p2p_op_list)

    c10d._samestep_batch_isend_irecv = batch_isend_irecv
    public.__code__ = _forward_batch.__code__


def _forward_batch(p2p_op_list: list[Any]) -> Any:
    return globals()["_samestep_batch_isend_irecv"](p2p_op_list)  # these are c10d's globals


def _keep_timeouts_ours() -> None:
    native = c10d._set_pg_timeout

    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        group = group or c10d._get_default_group()
        if isinstance(group, StableGroup):
            group.set_timeout(timeout)
        else:  # a device mesh's fake group, which has no timeout to set
            native(timeout, group)

    c10d._set_pg_timeout = set_timeout


def _let_checkpoints_load_alone(dispatcher: Dispatcher) -> None:
    """A replacement's set-up may find a checkpoint that the lost rank's did not, and no peer will load it along."""

    def patch(module: Any) -> None:
        native = module._DistWrapper.__init__

        def init(self: Any, group: Any, use_dist: bool, coordinator_rank: int) -> None:
            native(self, group, use_dist and dispatcher.mode is not Mode.ALONE, coordinator_rank)

        module._DistWrapper.__init__ = init

    after_import("torch.distributed.checkpoint.utils", patch)


def group_count() -> int:
    return int(c10d._world.group_count)


def catch_up_group_count(count: int) -> None:
    """Groups are named by a counter, which a replacement's skipped iterations would leave behind."""
    c10d._world.group_count = max(count, c10d._world.group_count)
