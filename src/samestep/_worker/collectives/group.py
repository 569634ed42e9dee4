"""The process group that scripts, DDP, FSDP and device meshes hold. It stays the same through every recovery."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from samestep import _accelerator as accelerator
from samestep._compat import c10d
from samestep._protocol.errors import SamestepError
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.identities import GroupIdentity, Identities
from samestep._worker.collectives.ops import BATCH, LAYOUTS, POINT_TO_POINT, Op
from samestep._worker.collectives.specs import GroupSpec

_NEVER_DIRECT = frozenset({*POINT_TO_POINT, "barrier"})
_carried: ContextVar[tuple[str, str, int, bool] | None] = ContextVar("carried", default=None)


class StableWork(c10d.PythonWork):
    def __init__(self, dispatcher: Dispatcher, ops: list[Op], outputs: list[torch.Tensor] | None) -> None:
        """`outputs` is None for a lone collective that keeps its own."""
        super().__init__()
        self._dispatcher = dispatcher
        self._ops = ops
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in torch, a timeout of zero is none. After a failure, the wait lasts through the recovery."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            if not all(self._dispatcher.completes_by(op, deadline) for op in self._ops):
                raise RuntimeError(f"Operation timed out! The collective did not finish within {timeout}")
        for op in self._ops:
            self._dispatcher.wait(op)
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        for op in self._ops[:-1]:
            self._dispatcher.wait(op)
        return self._dispatcher.future(self._ops[-1], self.result())

    def is_completed(self) -> bool:
        is_aborting = self._dispatcher.pool.is_aborted and any(op.is_nccl for op in self._ops)  # asking would block
        if is_aborting or all(op.has_completed() for op in self._ops):
            self.wait()  # it may have completed by failing
        return all(op.is_done for op in self._ops)

    def is_success(self) -> bool:
        return self.is_completed()

    def result(self) -> list[torch.Tensor]:
        return self._ops[0].outputs if self._outputs is None else self._outputs

    def source_rank(self) -> int:
        return self._ops[0].source_rank

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream


class StableGroup(c10d.PythonGroup):
    """Turns each collective into an Op for the dispatcher. It never keeps a native backend, which may be replaced."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        identities: Identities | None,
        request: c10d.GroupRequest,
        spec: GroupSpec,
        store: dist.Store,
    ) -> None:
        """A job whose processes are never replaced needs no `identities`."""
        super().__init__(spec.rank, len(spec.ranks), list(spec.backends))
        self.request = request
        self.identity: GroupIdentity | None = None
        if identities is None:
            dispatcher.pool.add(spec)
        elif carried := _carried.get():
            self.identity = identities.for_carried_group(spec, *carried)
        else:
            self.identity = identities.for_new_group(spec, request.backends)
        self._first_spec = spec
        identity = self.identity
        # Only a group from the set-up is known to be the same in every process, so that it needs no questions.
        self._setup_spec = identity.spec if identity and identity.is_settled and not identity.site else None
        self._identities = identities
        self._dispatcher = dispatcher
        self._store = store
        self._device = request.device
        self._coalesced: list[Op] | None = None
        self._batch: list[tuple[str, torch.Tensor, int, int]] = []

    @property
    def spec(self) -> GroupSpec:
        return self.identity.spec if self.identity else self._first_spec

    def settled_spec(self, peer: int | None = None, is_in_order: bool = False) -> GroupSpec:
        """A replacement may first have to ask `peer`, or any member, which group this is."""
        if self._identities and self.identity and not self.identity.is_settled:
            self._dispatcher.ask_peers(self.spec, partial(self._identities.settle, self.identity, peer, is_in_order))
        return self.spec

    def _make_op(self, name: str, args: list[Any], kwargs: dict[str, Any], peer: int | None) -> Op:
        identity = self.identity
        if not (self._identities and identity and identity.site):
            return Op(self.spec, name, args, kwargs)
        is_in_order = name not in POINT_TO_POINT and not self._dispatcher.is_in_other_thread()
        spec = self.settled_spec(peer, is_in_order)
        return Op(spec, name, args, kwargs, partial(self._identities.announce_use, identity, is_in_order))

    def _issue(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work | None:
        if self._setup_spec and self._coalesced is None and name not in _NEVER_DIRECT:
            op = Op(self._setup_spec, name, args, kwargs)
            if self._dispatcher.issue_directly(op):
                return StableWork(self._dispatcher, [op], None)
        if self._coalesced is not None and name in ("send", "recv"):
            (tensor,), peer, tag = args
            self._batch.append((name, tensor, peer, tag))
            return None
        if name == "barrier":
            kwargs = {"opts": self._barrier_options(*args, *kwargs.values())}
            args = ()
        op = self._make_op(name, list(args), kwargs, args[1] if name in ("send", "recv") else None)
        outputs = op.outputs
        self._dispatcher.issue(op)
        if self._coalesced is not None:
            self._coalesced.append(op)
        return StableWork(self._dispatcher, [op], outputs)

    def _barrier_options(self, given: Any = None) -> Any:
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

        def issue_each() -> list[Any]:
            return [each.op(each.tensor, each.peer, group=self, tag=each.tag) for each in p2p_ops]

        if self.spec.backends.get(p2p_ops[0].tensor.device.type) != "nccl":
            return issue_each()
        self.start_coalescing()
        try:
            issue_each()
        except BaseException:
            self._coalesced = None
            raise
        return [self.end_coalescing()]

    def start_coalescing(self) -> None:
        self._coalesced = []
        self._batch = []

    def end_coalescing(self) -> dist.Work:
        ops = self._coalesced or []
        batch = self._batch
        self._coalesced = None
        self._batch = []
        if batch:
            received = [tensor for name, tensor, _, _ in batch if name == "recv"]
            sent = [tensor for name, tensor, _, _ in batch if name == "send"]
            plan = [(name, peer, tag) for name, _, peer, tag in batch]
            ops.append(self._make_op(BATCH, [received, sent, plan], {}, plan[0][1]))
            self._dispatcher.issue(ops[-1])
        return StableWork(self._dispatcher, ops, [])

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        # The coordinator does the monitoring, and a rank that is being replaced is not an error.
        self.barrier(dist.BarrierOptions()).wait()

    def get_group_store(self) -> dist.Store:
        return self._store

    def native_backend(self, device: torch.device) -> Any:
        if self._dispatcher.pool.is_aborted:
            raise RuntimeError("the native backend is being replaced")
        return c10d.backend_of(self._dispatcher.pool.connected(self.spec).native, device)

    def set_timeout(self, timeout: timedelta) -> None:
        self.spec.set_timeout(timeout)

    def shutdown(self) -> None:
        # The backend stays for now: a peer that fails in its last barrier needs this group again.
        self.spec.close()

    abort = shutdown


def _collective(name: str) -> Callable[..., dist.Work | None]:
    def method(self: StableGroup, *args: Any, **kwargs: Any) -> dist.Work | None:
        return self._issue(name, args, kwargs)

    method.__name__ = name
    return method


_COLLECTIVES = [name for name in LAYOUTS if hasattr(dist.ProcessGroup, name)]
for _name in _COLLECTIVES:
    setattr(StableGroup, _name, _collective(_name))


def _usable_backends(backends: dict[str, str]) -> dict[str, str]:
    if getattr(sys.modules.get("torch.distributed.config"), "use_torchcomms", False):
        raise SamestepError("samestep can't protect TorchComms; unset TORCH_DISTRIBUTED_USE_TORCHCOMMS")
    unknown = set(backends.values()) - {"gloo", "nccl"}
    if unknown:
        raise SamestepError(f"samestep can't protect the {unknown.pop()!r} backend; use 'nccl' or 'gloo'")
    if "nccl" in backends.values() and not dist.is_nccl_available():
        raise RuntimeError("Distributed package doesn't have NCCL built in")
    present = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    return {device: name for device, name in backends.items() if device in present}


@contextmanager
def carried_identity(family: str, site: str, number: int, is_open: bool) -> Iterator[None]:
    """The group that is made in this block is one that the lost worker had."""
    token = _carried.set((family, site, number, is_open))
    try:
        yield
    finally:
        _carried.reset(token)


def install(dispatcher: Dispatcher, identities: Identities | None = None) -> None:
    """From here on, every process group that the script makes is a StableGroup."""

    def prepare(request: c10d.GroupRequest) -> c10d.GroupFactory:
        if request.device:
            accelerator.claim(request.device)
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        backends = _usable_backends(request.backends)

        def create(store: dist.Store, timeout: timedelta) -> StableGroup:
            spec = GroupSpec(request.name, request.ranks, request.rank, backends, request.options, timeout)
            return StableGroup(dispatcher, identities, request, spec, store)

        return create

    c10d.replace_groups(prepare)
    c10d.keep_out_of_graphs(StableGroup, [*_COLLECTIVES, "getBackendName", "getGroupName"])
    c10d.keep_out_of_graphs(StableWork, ["wait", "get_future"])
    # A replacement's set-up may find a checkpoint that the lost worker's did not, and no peer will load it along.
    c10d.load_checkpoints_locally(when=partial(_is_alone, dispatcher))


def _is_alone(dispatcher: Dispatcher) -> bool:
    return dispatcher.mode is Mode.OFFLINE and not (dispatcher.threads and dispatcher.threads.is_in_whole_turn)
