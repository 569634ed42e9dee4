"""The lines of the event log. This is a stored format: add fields with defaults, and never change or drop one."""

from typing import Literal

from msgspec import Struct

FORMAT_VERSION = 1

RecoveryLevel = Literal["live", "memory", "disk"]


class Event(Struct, tag_field="event", kw_only=True):
    time: float = 0.0  # Unix time, stamped when the line is written


class RunStarted(Event, tag="started"):
    """The first line, and the first of each resumed run."""

    format: int
    command: tuple[str, ...]
    world_size: int


class RankAssigned(Event, tag="seated"):
    rank: int
    node: str
    pid: int


class Progress(Event, tag="progress"):
    step: int


class Incident(Event, tag="incident"):
    number: int
    kind: Literal["planned", "unplanned"]
    cause: str
    ranks: tuple[int, ...]
    step: int
    recovery: RecoveryLevel
    pause_s: float
    steps_lost: int
    phases_s: dict[str, float] = {}
    copied_bytes: int = 0
    copy_bytes_per_s: float = 0.0


class Inexact(Event, tag="inexact"):
    incident: int
    text: str


class Checkpointed(Event, tag="checkpoint"):
    step: int
    path: str


class Notice(Event, tag="notice"):
    text: str


class VerdictLogged(Event, tag="verdict"):
    node: str
    action: str
    sign: str
    subject: str
    reason: str
    evidence: tuple[str, ...]


class Fault(Event, tag="fault"):
    """One of the signs of an incident, on the job's time base. It came at `time_ns`, or up to `lag_ns` before."""

    incident: int
    node: str
    rank: int | None
    text: str
    time_ns: int
    lag_ns: int = 0
    bound_ns: int | None = None  # of the node's offset; None if that was not known
    base: str = ""  # faults on different bases can't be compared
    monotonic_ns: int | None = None  # the node's own, which orders its faults exactly
    is_symptom: bool = False  # a collective that failed, as it does after any other fault


class RunEnded(Event, tag="ended"):
    state: Literal["finished", "failed"]
    status: int
    step: int
    reason: str = ""


AnyEvent = (
    RunStarted | RankAssigned | Progress | Incident | Inexact | Checkpointed | Notice | VerdictLogged | Fault | RunEnded
)
