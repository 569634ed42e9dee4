"""torch.distributed: building native backends, and process groups that are written in Python."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as _c10d

from samestep._import_hooks import after_import

c10d: Any = _c10d
_TCP_STORE: Any = dist.TCPStore

# The ProcessGroup methods, by which arguments they read and write. Names differ between releases, so all are here.
IN_PLACE_COLLECTIVES = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
OUTPUT_THEN_INPUT_COLLECTIVES = (
    "allgather", "allgather_coalesced", "_allgather_base", "all_gather_single", "all_gather_single_coalesced",
    "allgather_into_tensor_coalesced", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single",
    "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", "alltoall", "alltoall_base",
    "all_to_all_single", "gather", "gather_single", "gather_into_tensor", "scatter",
)  # fmt: skip
# The functions in which DDP and FSDP broadcast weights and buffers.
WEIGHT_SYNC_FUNCTIONS = frozenset({
    "_sync_module_states", "_sync_params_and_buffers", "_broadcast_tensors", "_sync_buffers",
    "_verify_param_shape_across_processes",
})  # fmt: skip

_BACKEND_NAME = "samestep"
_CONNECTION_ERROR = re.compile(
    r"gloo/transport|[Cc]onnection|[Ss]ocket|[Tt]imed out|Broken pipe|[Aa]bort|NCCL (error|communicator|timeout)"
)


def is_connection_error(error: RuntimeError) -> bool:
    """As opposed to a wrong argument. gloo raises a plain RuntimeError for both, so only its text can tell."""
    return isinstance(error, dist.DistNetworkError) or _CONNECTION_ERROR.search(str(error)) is not None


# Native backends.


def new_gloo(
    store: dist.Store, rank: int, size: int, devices: list[Any], connect_timeout: timedelta, timeout: timedelta
) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = devices
    options._threads = 2 * len(devices)
    options._timeout = connect_timeout
    backend = gloo(store, rank, size, options)
    backend._set_default_timeout(timeout)
    return backend


def set_nccl_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def new_native_group(rank: int, size: int, backend_names: dict[str, str], backends: dict[str, Any]) -> Any:
    """`backend_names` has "gloo" or "nccl" for each device type, and `backends` an object for each of those."""
    types = {"gloo": dist.ProcessGroup.BackendType.GLOO, "nccl": dist.ProcessGroup.BackendType.NCCL}
    group: Any = dist.ProcessGroup(dist.HashStore(), rank, size)
    group._set_default_backend(types["nccl" if "nccl" in backends else "gloo"])
    for device_type, name in backend_names.items():
        group._register_backend(torch.device(device_type), types[name], backends[name])
    return group


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def run_coalesced(group: Any, device: torch.device, issue: Callable[[], object]) -> Any:
    """Returns one Work for all that `issue` starts."""
    group._start_coalescing(device)
    try:
        issue()
    finally:
        # NCCL's group belongs to the thread. Left open, it would hold back all later work, on any communicator.
        work = group._end_coalescing(device)
    return work


def source_rank(work: Any) -> int:
    return int(work._source_rank())


@contextmanager
def unseen_by_autograd(is_inference: bool) -> Iterator[None]:
    """gloo's reduce-scatter copies its result inside `wait`, and autograd must not take that for a change."""
    with torch.inference_mode(is_inference), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


# Groups in Python.


class PythonWork(dist.Work):
    def source_rank(self) -> int:
        raise NotImplementedError

    def _source_rank(self) -> int:
        return self.source_rank()


class PythonGroup(dist.ProcessGroup):
    """Answers torch's private calls on a group, and passes those that matter to methods with public names."""

    def __init__(self, rank: int, size: int, device_types: list[str]) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._devices = [torch.device(name) for name in device_types]
        self._name = ""
        self._description = ""

    def start_coalescing(self) -> None:
        raise NotImplementedError

    def end_coalescing(self) -> dist.Work:
        raise NotImplementedError

    def native_backend(self, device: torch.device) -> Any:
        raise NotImplementedError

    def issue_batch(self, p2p_ops: list[Any]) -> list[dist.Work]:
        raise NotImplementedError

    def getBackendName(self) -> str:
        return _BACKEND_NAME  # given "gloo" or "nccl", DDP's logger looks for a native backend and raises

    def getGroupName(self) -> str:
        return self._name

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_coalescing()

    def _get_backend(self, device: torch.device) -> Any:
        return self.native_backend(device)

    def _set_group_name(self, name: str) -> None:
        self._name = name
        dist.ProcessGroup._set_group_name(self, name)  # type: ignore[arg-type]

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)
    _device_types = property(lambda self: self._devices)


@dataclass(frozen=True)
class GroupRequest:
    """What the script asked of `init_process_group` or `new_group`."""

    name: str
    ranks: tuple[int, ...]
    rank: int
    backend: str  # as the script named it
    backends: dict[str, str]  # by device type
    options: Any
    device: torch.device | None


GroupFactory = Callable[[dist.Store, timedelta], PythonGroup]


def before_first_group(action: Callable[[], None]) -> None:
    """Calls `action` when the script makes its first process group. It may still call `replace_groups`."""
    native = c10d._new_process_group_helper

    def helper(*args: Any, **kwargs: Any) -> Any:
        c10d._new_process_group_helper = native
        try:
            action()
        except BaseException:
            c10d._new_process_group_helper = helper  # the script may catch the error and try again
            raise
        return c10d._new_process_group_helper(*args, **kwargs)

    c10d._new_process_group_helper = helper


def replace_groups(prepare: Callable[[GroupRequest], GroupFactory]) -> None:
    """Has torch make every process group through `prepare`, which may refuse it before torch records anything."""
    native = c10d._new_process_group_helper
    dist.Backend.register_backend(_BACKEND_NAME, lambda *_: None, devices=["cpu"])

    def helper(
        size: int, rank: int, ranks: list[int], backend: Any, store: dist.Store, group_name: str, *args: Any, **kw: Any
    ) -> Any:
        if backend == "fake":  # it reaches no one: device meshes use it for dimensions that are never communicated on
            return native(size, rank, ranks, backend, store, group_name, *args, **kw)
        config = c10d.BackendConfig(backend)
        backends = {device: str(name) for device, name in config.get_device_backend_map().items()}
        # With no bound device, torch makes subgroups afresh instead of splitting a communicator that may be replaced.
        device = kw.pop("device_id", None)
        options = kw.pop("backend_options", None)
        members = tuple(ranks or range(size))
        create = prepare(GroupRequest(group_name, members, rank, str(backend), backends, options, device))
        c10d.Backend._plugins[_BACKEND_NAME.upper()] = c10d.Backend._BackendPlugin(
            lambda prefixed, _rank, _size, timeout: create(prefixed, timeout), False
        )
        group, prefixed = native(size, rank, ranks, _BACKEND_NAME, store, group_name, *args, **kw)
        if isinstance(group, PythonGroup):
            c10d._world.pg_map[group] = (backend, prefixed)
            c10d._world.pg_backend_config[group] = str(config)
        return group, prefixed

    c10d._new_process_group_helper = helper
    _route_batches()
    _route_timeouts()


def _route_batches() -> None:
    """torch's own `batch_isend_irecv` either does not group our batches, or needs a backend that may be gone.

    Its code is replaced, and not its name, because modules that were imported earlier hold the function itself.
    """
    public = c10d.batch_isend_irecv
    native = FunctionType(public.__code__, public.__globals__)

    def batch_isend_irecv(p2p_op_list: list[Any]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group or dist.group.WORLD
        return group.issue_batch(p2p_op_list) if isinstance(group, PythonGroup) else native(p2p_op_list)

    c10d._samestep_batch_isend_irecv = batch_isend_irecv
    public.__code__ = _forward_batch.__code__


def _forward_batch(p2p_op_list: list[Any]) -> Any:
    return globals()["_samestep_batch_isend_irecv"](p2p_op_list)  # these are c10d's globals


def _route_timeouts() -> None:
    native = c10d._set_pg_timeout

    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        group = group or c10d._get_default_group()
        if isinstance(group, PythonGroup):
            group.set_timeout(timeout)
        else:  # a device mesh's fake group, which has no timeout to set
            native(timeout, group)

    c10d._set_pg_timeout = set_timeout


def keep_out_of_graphs(owner: type, methods: list[str]) -> None:
    """For methods that C++ calls while a compiled function is running, which Dynamo would try to trace.

    It marks their code, because the wrapper of `torch.compiler.disable` costs as much as the rest of a collective.
    """

    def patch(_dynamo: Any) -> None:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for name in methods:
            method = getattr(owner, name)
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))  # and all it calls
            method._torchdynamo_disable = True  # traced code that calls it gets a graph break

    after_import("torch._dynamo", patch)


def load_checkpoints_locally(when: Callable[[], bool]) -> None:
    """Makes `torch.distributed.checkpoint` work without collectives whenever `when` says so."""

    def patch(module: Any) -> None:
        native = module._DistWrapper.__init__

        def init(self: Any, group: Any, use_dist: bool, coordinator_rank: int) -> None:
            native(self, group, use_dist and not when(), coordinator_rank)

        module._DistWrapper.__init__ = init

    after_import("torch.distributed.checkpoint.utils", patch)


def route_saves(
    around_save: Callable[[Any, str, Callable[[], Any]], Any],
    on_started: Callable[[Future[Any], str], None],
    in_place_of_process: Callable[[Any, Callable[[Any], Any]], Future[Any]],
) -> None:
    """For the saves of `torch.distributed.checkpoint` that communicate.

    `around_save` gets each one's group, its name, and the function that does it. `on_started` hears of `async_save`.
    `in_place_of_process` gets the group, and a function that saves over another group of the same ranks.
    """

    def name_of(options: dict[str, Any]) -> str:
        return str(options.get("checkpoint_id") or getattr(options.get("storage_writer"), "checkpoint_id", "(unnamed)"))

    def patch(saver: Any) -> None:
        native_save = saver._save_state_dict
        in_thread = sys.modules[saver._ThreadBasedAsyncCheckpointExecutor.__module__].save_wrapper

        def save(*args: Any, **kwargs: Any) -> Any:
            options = inspect.signature(native_save).bind(*args, **kwargs).arguments
            group = None if options.get("no_dist") else options.get("process_group") or dist.group.WORLD
            return around_save(group, name_of(options), lambda: native_save(*args, **kwargs))

        def patch_executor(executor: Any, is_process: bool) -> None:
            native_start = executor.execute_save

            def start(self: Any, state: Any, **options: Any) -> Future[Any]:
                group = options.get("process_group") or dist.group.WORLD
                future: Future[Any]
                if is_process and isinstance(group, PythonGroup):
                    future = in_place_of_process(
                        group, lambda own: in_thread(state, **options | {"process_group": own})
                    )
                else:
                    future = native_start(self, state, **options)
                on_started(future, name_of(options))
                return future

            executor.execute_save = start

        saver._save_state_dict = save
        patch_executor(saver._ThreadBasedAsyncCheckpointExecutor, is_process=False)
        patch_executor(saver._ProcessBasedAsyncCheckpointExecutor, is_process=True)

    after_import("torch.distributed.checkpoint.state_dict_saver", patch)


def replace_store(create: Callable[[int, timedelta], dist.Store | None]) -> None:
    """`create` gets the port and the timeout of each store that torch wants, and may leave it to torch with None."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    native = rendezvous._create_c10d_store

    def create_store(hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, *more: Any) -> Any:
        store = create(port, timeout)
        return native(hostname, port, rank, world_size, timeout, *more) if store is None else store

    rendezvous._create_c10d_store = create_store


def connect_to_store(address: tuple[str, int], timeout: timedelta) -> Any:
    return _TCP_STORE(*address, timeout=timeout)


def route_store_clients(create: Callable[[str, int, timedelta], dist.Store | None]) -> None:
    """`create` gets the host, port and timeout of each client of a TCPStore, and may leave it to torch with None."""

    def create_if_client(
        host_name: str = "",
        port: int = 0,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = timedelta(minutes=5),
        *_: Any,
        **__: Any,
    ) -> dist.Store | None:
        return None if is_master else create(host_name, port, timeout)

    class TCPStore(_TCP_STORE):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            ours = create_if_client(*args, **kwargs) if cls is TCPStore else None
            return super().__new__(cls) if ours is None else ours

    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        vars(module)["TCPStore"] = TCPStore


def group_count() -> int:
    return int(c10d._world.group_count)


def catch_up_group_count(count: int) -> None:
    """Groups are named by a counter, which a replacement's skipped iterations would leave behind."""
    c10d._world.group_count = max(count, c10d._world.group_count)


def open_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def make_group_alone(
    name: str, ranks: tuple[int, ...], backend: str, timeout: timedelta, options: Any, description: str
) -> Any:
    """What `new_group` does in one of the group's members, without its barrier, and under `name` if that is free."""
    if name.isdigit():
        catch_up_group_count(int(name) + 1)
    while name in c10d._world.pg_names.values():
        name += "+"
    _, store = c10d._world.pg_map[c10d._get_default_group()]
    rank = ranks.index(dist.get_rank())
    more = {"backend_options": options, "timeout": timeout, "group_desc": description}
    group, _ = c10d._new_process_group_helper(len(ranks), rank, list(ranks), dist.Backend(backend), store, name, **more)
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    return group


def _related_meshes(mesh: Any) -> list[Any]:
    root = mesh._root_mesh or mesh
    related = {id(each): each for each in (mesh, root, *root._flatten_mapping.values())}
    return [each for each in related.values() if hasattr(each, "_dim_group_names")]


def groups_of_mesh(mesh: Any) -> list[Any]:
    """With those of the mesh that it is a slice of."""
    names = {name for each in _related_meshes(mesh) for name in each._dim_group_names}
    return [group for group, name in c10d._world.pg_names.items() if name in names]


def rename_groups_of_mesh(mesh: Any, names: dict[str, str]) -> None:
    """For a mesh that another process has pickled."""
    for each in _related_meshes(mesh):
        state = each.__getstate__()
        renamed = [names.get(name, name) for name in each._dim_group_names]
        state |= {"_dim_group_names": renamed, "_hash": None}  # the hash of a string differs between processes
        getattr(each, "__setstate__", vars(each).update)(state)
