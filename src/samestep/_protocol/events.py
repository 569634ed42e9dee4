"""The lines of the event log. This is a stored format: add fields with defaults, and never change or drop one."""

from typing import Literal

from msgspec import Struct

from samestep._protocol.exactness import ExactnessRecord

FORMAT_VERSION = 1

RecoveryLevel = Literal["live", "memory", "disk"]
# How a run ended. `stopped` is by a signal, `timed_out` for lack of a spare or of nodes, and `refused` by --strict.
RunOutcome = Literal["finished", "failed", "stopped", "timed_out", "refused"]


class OpenPause(Struct, frozen=True):
    """A pause in training that no `Incident` has recorded."""

    is_failure: bool
    cause: str
    ranks: tuple[int, ...]
    pause_s: float
    spare_wait_s: float = 0.0
    stacks: str = ""


class Event(Struct, tag_field="event", kw_only=True):
    """The base of all events."""

    time: float = 0.0  # Unix time, stamped when the line is written


class RunStarted(Event, tag="started"):
    """The first line, and the first of each resumed run."""

    format: int
    command: tuple[str, ...]
    world_size: int


class RankAssigned(Event, tag="seated"):
    """A process has become the holder of a rank."""

    rank: int
    node: str
    pid: int


class Progress(Event, tag="progress"):
    """The step that the job has reached. The coordinator records it once a second, and the log keeps few of those."""

    step: int


class Incident(Event, tag="incident"):
    """A pause in training for a failure or a move, written when it is over."""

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
    # The `reason` of each health verdict that `cause` quotes. None in the logs of older releases.
    verdict_reasons: tuple[str, ...] | None = None
    spare_wait_s: float | None = None  # the part of the phase `start` in which there was no spare. None in older logs
    stacks: str = ""  # of all ranks, if it involves a hang


class Stall(Event, tag="stall"):
    """No rank has made progress for `stalled_s`. It is written when that is noticed, and again when it is over."""

    step: int
    stalled_s: float
    is_over: bool
    stacks: str = ""  # in one more line, if it lasts beyond the limit for a hang


class Inexact(Event, tag="inexact"):
    """Why the results after an incident may differ from those of an undisturbed run."""

    incident: int
    text: str


class ExactnessChanged(Event, tag="exactness"):
    """All that is known of whether the result is exact. It takes the place of any earlier such line."""

    record: ExactnessRecord


class Checkpointed(Event, tag="checkpoint"):
    """A checkpoint has been written."""

    step: int
    path: str


class Notice(Event, tag="notice"):
    """A line that was also printed on the console."""

    text: str


class VerdictLogged(Event, tag="verdict"):
    """What a health check concluded."""

    node: str
    action: str
    sign: str
    subject: str
    reason: str
    evidence: tuple[str, ...]


class Fault(Event, tag="fault"):
    """One fault of an incident, on the job's time base. It came at `time_ns`, or up to `lag_ns` before."""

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


class LogSummary(Event, tag="summary"):
    """What the lines before it add up to, so that a new coordinator need not read them."""

    format: int
    step: int
    incidents: int
    exactness: ExactnessRecord


class RunEnded(Event, tag="ended"):
    """The last line of a run."""

    state: Literal["finished", "failed"]
    status: int
    step: int
    reason: str = ""
    outcome: RunOutcome | None = None  # None in the logs of older releases
    pause: OpenPause | None = None  # the one that the job did not come out of


AnyEvent = (
    RunStarted | RankAssigned | Progress | Incident | Inexact | Checkpointed | Notice | VerdictLogged | Fault | RunEnded
    | ExactnessChanged | Stall | LogSummary
)  # fmt: skip
