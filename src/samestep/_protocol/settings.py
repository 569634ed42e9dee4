"""What the command line settles for the coordinator."""

from dataclasses import dataclass, field
from typing import Literal

from samestep._protocol.clock import Mode
from samestep._protocol.exactness import ExactnessRecord
from samestep._protocol.health import HealthPolicySettings
from samestep._protocol.program import Program


@dataclass(frozen=True)
class JobSettings:
    """The job's options, as the coordinator's own node was given them."""

    workers: int  # on each node
    nodes: int = 1
    most_nodes: int = 1  # above `nodes` for --nnodes MIN:MAX
    spare_nodes: int | None = None  # how many the job is meant to have, if it has been told
    command: tuple[str, ...] = ()
    program: Program = field(default_factory=Program)
    run_id: str = ""
    version: str = ""
    max_restarts: int = 0
    hang_timeout_s: float | None = None
    spare_timeout_s: float = 600.0
    shutdown_timeout_s: float = 30.0
    join_timeout_s: float = 600.0
    last_call_s: float = 30.0
    checkpoint_every_s: float | Literal["auto"] | None = None
    checkpoint_dir: str | None = field(default=None, repr=False)  # a URL may hold credentials
    backup_every: int = 1  # steps; 0 for never
    is_transparent: bool = False
    is_strict: bool = False
    page: tuple[str, int] | None = None  # where the status page listens
    hold_step: int | None = None  # the ranks wait before it, for a drill
    health_policy: HealthPolicySettings = HealthPolicySettings()  # noqa: RUF009 (it is immutable)
    settle_s: float = 3.0  # between a health verdict and its move
    clock_mode: Mode = "mesh"
    clock_reference: str | None = None  # a node's name


@dataclass(frozen=True)
class History:
    """What earlier runs in the same run directory got to."""

    steps: int = 0
    incidents: int = 0
    exactness: ExactnessRecord = field(default_factory=ExactnessRecord)
