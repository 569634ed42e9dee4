"""The environment variables that a protected job sets for NCCL. docs/gpus.md lists them for users."""

# torch reads these as each backend is built. Launchers and trainers set them to values that end a survivor.
FORCED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_NAN_CHECK": "0",  # a step that is being dropped may send NaN
}

# These can change the order of a sum, so a run that ours is compared with needs them too.
ARITHMETIC = {
    "NCCL_NVLS_ENABLE": "0",  # NVIDIA's own in-process restart requires this
}

DEFAULTS = {
    **ARITHMETIC,
    "NCCL_RUNTIME_CONNECT": "0",  # connect rings and trees at once, and not in the first collective that needs them
    "NCCL_IB_RESILIENCY_PORT_FAILOVER": "1",  # from NCCL 2.29.7; earlier ones ignore it
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "600",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
}
