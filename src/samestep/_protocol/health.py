"""What the health checks conclude, and the limits on acting on it."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field


class Action(StrEnum):
    """What a health verdict asks for, from the mildest to the gravest."""

    IGNORE = "ignore"
    RESTART = "restart"  # the process; its device is healthy
    MOVE = "move"  # the rank, on a warning: the device still works
    LEAVE = "leave"  # the node, which needs a reset or a repair

    @property
    def severity(self) -> int:
        return list(Action).index(self)


class HealthVerdict(Struct, frozen=True):
    """A symptom on a node, and what should be done about it."""

    node: str
    action: Action
    sign: str  # its kind, in the same words on every node
    reason: str
    evidence: tuple[str, ...] = ()
    subject: str = ""  # a GPU, a port or a check
    gpu: str = ""  # its PCI address, if the subject is one

    @property
    def key(self) -> tuple[str, str]:
        return self.sign, self.subject

    def describe(self) -> str:
        return f"node {self.node}: {self.reason} (verdict: {self.action})"


class HealthIssue(Struct, frozen=True):
    """A verdict that still holds."""

    verdict: HealthVerdict
    workers: tuple[str, ...] | None  # those that it concerns; None for the whole node


class HealthPolicySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[job]` table of the health file."""

    reserved_spares: Annotated[int, Meta(ge=0)] = 0
    moves_per_hour: Annotated[int, Meta(ge=0)] = 10
    slow_ratio: Annotated[float, Meta(gt=1)] = 1.2
    slow_for_s: Annotated[float, Meta(gt=0)] = 30.0
    repair_replicas: bool = field(default=True, name="mend_twins")
    one_way_delay_ms: Annotated[float, Meta(gt=0)] = 5.0
