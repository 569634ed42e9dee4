"""Which releases of torch we have tested, and a check of the private names that we use in any other."""

import dis
import inspect
import pkgutil
import re
from collections.abc import Iterable
from typing import Any

OLDEST_TESTED = (2, 11)
NEWEST_TESTED = (2, 14)

_C10D = "torch.distributed.distributed_c10d"
_FSDP = "torch.distributed.fsdp._fully_shard"
_LOADER = "torch.utils.data.dataloader"

# By their owner. An attribute of a class's instances counts if one of the class's methods sets it.
PRIVATE_NAMES = {
    "torch._C": "_AutoDispatchBelowADInplaceOrView _last_executed_optimized_graph _len_torch_dispatch_stack",
    "torch._C:_dynamo.eval_frame": "set_code_exec_strategy _FrameAction _FrameExecStrategy",
    "torch._dynamo.convert_frame": "FRAME_COMPILE_COUNTER",
    "torch:Tensor": "_backward_hooks _post_accumulate_grad_hooks _version _values _is_view",
    "torch.amp:GradScaler": "_per_optimizer_states _maybe_opt_step _scale _growth_tracker",
    "torch.cuda": "_is_in_bad_fork",
    "torch.nn:Module": "_buffers _save_to_state_dict _state_dict_hooks _state_dict_pre_hooks",
    "torch.optim:Optimizer": (
        "_optimizer_step_pre_hooks _optimizer_step_post_hooks _optimizer_state_dict_pre_hooks "
        "_optimizer_state_dict_post_hooks"
    ),
    _C10D: "_new_process_group_helper _check_p2p_op_list _get_default_group _set_pg_timeout BackendConfig",
    f"{_C10D}:_world": "pg_map pg_names pg_group_ranks pg_backend_config group_count",
    f"{_C10D}:Backend": "_plugins _BackendPlugin",
    "torch.distributed:ProcessGroup": (
        "_set_default_backend _register_backend _get_backend _set_group_name _set_group_desc _device_types "
        "_start_coalescing _end_coalescing"
    ),
    "torch.distributed:ProcessGroupGloo": "_Options _set_default_timeout",
    "torch.distributed:ProcessGroupGloo._Options": "_devices _threads _timeout",
    "torch.distributed:Work": "_source_rank",
    "torch.distributed:Reducer": "_check_reducer_finalized _rebuild_buckets",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint._async_thread_executor": "save_wrapper",
    "torch.distributed.checkpoint.state_dict_saver": (
        "_save_state_dict _ThreadBasedAsyncCheckpointExecutor _ProcessBasedAsyncCheckpointExecutor"
    ),
    "torch.distributed.checkpoint.utils": "_DistWrapper",
    "torch.distributed.device_mesh:DeviceMesh": "_root_mesh _flatten_mapping _dim_group_names _hash",
    "torch.distributed.tensor:DTensor": "_local_tensor _spec __create_chunk_list__",
    "torch.nn.parallel:DistributedDataParallel": (
        "_module_parameters _has_rebuilt_buckets _join_config require_forward_param_sync require_backward_grad_sync "
        "_sync_buffers named_module_buffers _comm_hooks"
    ),
    "torch.distributed.utils": "_sync_module_states _sync_params_and_buffers _verify_param_shape_across_processes",
    f"{_FSDP}:FSDPModule": "_get_fsdp_state",
    f"{_FSDP}._fsdp_state:FSDPState": "_is_root _comm_ctx _state_ctx",
    f"{_FSDP}._fsdp_param_group:FSDPCommContext": "post_forward_order",
    f"{_FSDP}._fsdp_param_group:FSDPParamGroup": "fsdp_params reduce_grads all_reduce_grads _partial_reduce_output",
    f"{_FSDP}._fsdp_param:FSDPParam": "_unsharded_param unsharded_accumulated_grad",
    f"{_LOADER}:DataLoader": "_iterator _get_iterator",
    f"{_LOADER}:_BaseDataLoaderIter": "_sampler_iter _num_yielded _num_workers",
    f"{_LOADER}:_SingleProcessDataLoaderIter": "_dataset_fetcher",
    f"{_LOADER}:_MultiProcessingDataLoaderIter": (
        "_send_idx _rcvd_idx _worker_queue_idx_cycle _prefetch_factor _try_put_index _shutdown_workers"
    ),
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher": "dataset_iter ended",
    "torch.utils.data._utils.fetch": "_BaseDatasetFetcher _MapDatasetFetcher _IterableDatasetFetcher",
    "torch.serialization": "_open_zipfile_writer",
    "torch.utils._pytree": "tree_map",
    "torch.utils.data._utils.signal_handling": "_set_worker_signal_handlers",
}
# From torch 2.13 on.
NEWER_NAMES = {f"{_FSDP}._fsdp_state:FSDPState": "_reset_iter_state"}


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def _tested_range() -> str:
    return " to ".join(".".join(map(str, release)) for release in (OLDEST_TESTED, NEWEST_TESTED))


def is_tested(release: str) -> bool:
    return OLDEST_TESTED <= _numbers(release) <= NEWEST_TESTED


def describe_untested(release: str) -> str:
    return (
        f"torch {release} has every private name that samestep uses, but only {_tested_range()} are tested; "
        "try your script with `samestep drill`"
    )


def why_refused(release: str) -> str:
    """Empty if samestep can work with this torch. The check imports much of torch, so a tested release skips it."""
    missing = [] if is_tested(release) else find_missing(release)
    if not missing:
        return ""
    return (
        f"samestep can't protect a job on torch {release}, which lacks {', '.join(missing)}; "
        f"use torch {_tested_range()}, or a newer samestep"
    )


def find_missing(release: str) -> list[str]:
    wanted = [*PRIVATE_NAMES.items(), *(NEWER_NAMES.items() if _numbers(release) >= (2, 13) else ())]
    return find_missing_names(wanted)


def find_missing_names(wanted: Iterable[tuple[str, str]]) -> list[str]:
    """Takes pairs like those of `PRIVATE_NAMES`."""
    missing = []
    for path, names in wanted:
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            missing.append(path.replace(":", "."))
            continue
        missing += [f"{path.replace(':', '.')}.{name}" for name in names.split() if not _has(owner, name)]
    return missing


def _has(owner: Any, name: str) -> bool:
    if hasattr(owner, name):
        return True
    classes = owner.__mro__ if inspect.isclass(owner) else ()
    methods = [
        inspect.unwrap(member) for each in classes for member in vars(each).values() if inspect.isfunction(member)
    ]
    steps = (step for method in methods for step in dis.get_instructions(method))
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in steps)
