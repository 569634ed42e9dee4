"""The variables in which Slurm and Open MPI tell a task its place.

They start one agent on each node, so what a worker would inherit describes its node and not its rank. A spare node
even has a number beyond the job's. Each entry is the worker's value, in terms of torchrun's variables.
"""

from collections.abc import Mapping

_PER_NODE = "{LOCAL_WORLD_SIZE}(x{GROUP_WORLD_SIZE})"
# By the variable that shows that this launcher has started the agent.
_OF_LAUNCHERS = {
    "SLURM_PROCID": {
        "SLURM_PROCID": "{RANK}",
        "SLURM_LOCALID": "{LOCAL_RANK}",
        "SLURM_NODEID": "{GROUP_RANK}",
        "SLURM_NTASKS": "{WORLD_SIZE}",
        "SLURM_NPROCS": "{WORLD_SIZE}",
        "SLURM_STEP_NUM_TASKS": "{WORLD_SIZE}",
        "SLURM_NTASKS_PER_NODE": "{LOCAL_WORLD_SIZE}",
        "SLURM_TASKS_PER_NODE": _PER_NODE,
        "SLURM_STEP_TASKS_PER_NODE": _PER_NODE,
        "SLURM_NNODES": "{GROUP_WORLD_SIZE}",
        "SLURM_JOB_NUM_NODES": "{GROUP_WORLD_SIZE}",
        "SLURM_STEP_NUM_NODES": "{GROUP_WORLD_SIZE}",
    },
    "OMPI_COMM_WORLD_RANK": {
        "OMPI_COMM_WORLD_RANK": "{RANK}",
        "OMPI_COMM_WORLD_LOCAL_RANK": "{LOCAL_RANK}",
        "OMPI_COMM_WORLD_SIZE": "{WORLD_SIZE}",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "{LOCAL_WORLD_SIZE}",
    },
}
OF_ONE_RANK = frozenset(name for table in _OF_LAUNCHERS.values() for name in table if table[name].endswith("RANK}"))


def translate(inherited: Mapping[str, str], of_torchrun: Mapping[str, str]) -> dict[str, str]:
    """The values for a worker or, if `of_torchrun` has no rank, those for a spare."""
    return {
        name: template.format_map(of_torchrun).removesuffix("(x1)")
        for sign, table in _OF_LAUNCHERS.items()
        if sign in inherited
        for name, template in table.items()
        if "RANK" in of_torchrun or name not in OF_ONE_RANK
    }
