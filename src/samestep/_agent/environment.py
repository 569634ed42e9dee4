"""The variables that torchrun gives a worker."""

import os

from samestep._agent.settings import AgentSettings
from samestep._protocol import rank_variables
from samestep._protocol.messages import Layout


def shared(settings: AgentSettings, nodes: int) -> dict[str, str]:
    """The variables that don't depend on the rank. Spares get them too: sums differ with the number of threads."""
    size = str(settings.workers * nodes)
    variables = {
        "ROLE_NAME": settings.role,
        "LOCAL_WORLD_SIZE": str(settings.workers),
        "WORLD_SIZE": size,
        "ROLE_WORLD_SIZE": size,
        "GROUP_WORLD_SIZE": str(nodes),
        "TORCHELASTIC_MAX_RESTARTS": str(settings.max_restarts),
        "TORCHELASTIC_RUN_ID": settings.run_id,
        # Exactly "True", or rank 0 hosts the store and takes it down with it.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(settings.signals),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if settings.is_alone:
        variables["MASTER_ADDR"] = settings.master_addr
    if settings.workers > 1:
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return variables | rank_variables.translate(os.environ, variables)


def of_rank(settings: AgentSettings, layout: Layout, rank: int, error_file: str) -> dict[str, str]:
    assert layout.routes
    group, local_rank = divmod(rank, settings.workers)
    variables = {
        "MASTER_ADDR": layout.routes.store[0],
        **shared(settings, layout.nodes),
        "RANK": str(rank),
        "ROLE_RANK": str(rank),
        "LOCAL_RANK": "0" if settings.virtual_local_rank else str(local_rank),
        "GROUP_RANK": str(group),
        "MASTER_PORT": str(layout.routes.store[1]),
        "TORCHELASTIC_RESTART_COUNT": str(layout.attempt),
        "TORCHELASTIC_ERROR_FILE": error_file,
    }
    return variables | rank_variables.translate(os.environ, variables)
