"""What the state machine asks its driver to do. Where an effect has an outcome, the driver reports it back."""

from dataclasses import dataclass

from samestep._protocol import messages as m
from samestep._protocol.points import Point


@dataclass(frozen=True)
class Report:
    """Send this to the agent."""

    message: m.FromWorker


@dataclass(frozen=True)
class AbortCollectives:
    """Wake every wait in every group, and refuse to reconnect for a generation before this one."""

    generation: int = -1


@dataclass(frozen=True)
class AcknowledgeHalt:
    """If this rank uses NCCL, say that it trusts no result any more. Kernels are aborted only once all ranks have."""

    generation: int


@dataclass(frozen=True)
class AbortKernels:
    """End NCCL's kernels."""


@dataclass(frozen=True)
class ReportFailure:
    """Tell the coordinator which error ended this generation's collectives."""


@dataclass(frozen=True)
class Drain:
    """Wait until nothing writes to this rank's tensors. Then call `on_drained`."""


@dataclass(frozen=True)
class ReportPosition:
    """Tell the coordinator where this rank stands, and what its snapshot store holds."""

    generation: int


@dataclass(frozen=True)
class RepairWeights:
    """Copy the replicated state from healthy replicas."""

    order: m.Repair


@dataclass(frozen=True)
class SpillWeights:
    """Copy weights and optimizer state to the snapshot store."""

    order: m.Spill


@dataclass(frozen=True)
class ConnectAhead:
    """Begin to connect the groups of this generation in the background. They stay aborted until `Rejoin`."""

    generation: int


@dataclass(frozen=True)
class Rejoin:
    """Connect the groups again. Then call `on_reconnected`, `on_superseded` or `on_collective_failed`."""

    order: m.Go


@dataclass(frozen=True)
class RepeatCollectives:
    """Issue again every logged collective since this point."""

    point: Point


WorkerEffect = (
    Report | AbortCollectives | AcknowledgeHalt | AbortKernels | ReportFailure | Drain | ReportPosition
    | RepairWeights | SpillWeights | ConnectAhead | Rejoin | RepeatCollectives
)  # fmt: skip
