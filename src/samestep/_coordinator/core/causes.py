"""Why a rank was replaced or the job was halted. Decisions compare these values, and `wording` puts them in words."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from samestep._protocol.messages import Region
from samestep._protocol.points import Spans

# Why a rank needs a new worker.


class RankEvent(Enum):
    """The causes of one rank that have no details."""

    FROZEN = auto()
    SUCCESSOR_LATE = auto()
    VACANT_AT_TAKEOVER = auto()
    STORE_LOST_IN_SETUP = auto()
    LEFT_FAILING_NODE = auto()
    CORRUPTION_REPAIRED = auto()
    MOVED_ON_REQUEST = auto()


@dataclass(frozen=True)
class WorkerExited:
    status: int
    is_out_of_memory: bool = False


@dataclass(frozen=True)
class WorkerRaised:
    summary: str
    is_unfit: bool = False  # it gave up through no fault of the script's


@dataclass(frozen=True)
class WorkerStuck:
    region: Region


@dataclass(frozen=True)
class LostWithNode:
    node: str
    is_silent: bool  # if not, its agent closed its connections


@dataclass(frozen=True)
class CutOff:
    node: str
    peers: tuple[str, ...]  # the nodes that it could not reach


@dataclass(frozen=True)
class MovedAfterSignal:
    signal: int


@dataclass(frozen=True)
class MovedForScheduler:
    node: str
    reason: str  # the scheduler's, as in "is cordoned"


@dataclass(frozen=True)
class MovedForFlapping:
    node: str


@dataclass(frozen=True)
class MovedForVerdict:
    reason: str  # the health verdict's
    node: str | None = None  # set if all of its ranks were moved off it


RankCause = (
    RankEvent | WorkerExited | WorkerRaised | WorkerStuck | LostWithNode | CutOff
    | MovedAfterSignal | MovedForScheduler | MovedForFlapping | MovedForVerdict
)  # fmt: skip


# Why the job was halted, when no rank is to blame.


class JobEvent(Enum):
    """The causes of the whole job that have no details."""

    REPLICAS_DIFFERED = auto()
    FIRST_PATH_BACK = auto()
    COORDINATOR_LOST = auto()
    WHOLE_JOB_LOST = auto()


@dataclass(frozen=True)
class CollectiveBroke:
    error: str | None  # None if no rank reported one, but all waited and none made progress


@dataclass(frozen=True)
class NodesLost:
    nodes: tuple[LostWithNode, ...]


@dataclass(frozen=True)
class PathLost:
    node: str
    path: int


class BrokenLink(NamedTuple):
    nodes: tuple[str, ...]  # its two ends
    error: str


@dataclass(frozen=True)
class LinksBroken:
    links: tuple[BrokenLink, ...]


@dataclass(frozen=True)
class Ending:
    """The job ends before its script has finished."""

    status: int
    reason: str  # for the console and the event log
    signal: int = 0
    traceback: str = ""
    is_incident: bool = False
    is_refusal: bool = False  # by --strict; its reason says what is inexact


JobCause = JobEvent | CollectiveBroke | NodesLost | PathLost | LinksBroken | Ending


# Why the ranks can't go on from a point.


@dataclass(frozen=True)
class RankStateLost:
    ranks: tuple[int, ...] | None  # None: that of every rank


@dataclass(frozen=True)
class SharedWeightsLost:
    replicas: Spans


@dataclass(frozen=True)
class CannotRepeatCollectives:
    ranks: tuple[int, ...]


Obstacle = RankStateLost | SharedWeightsLost | CannotRepeatCollectives


# Why a rank is not protected just now.


class ExposureEvent(Enum):
    """The reasons that have no details."""

    WORKER_LOST = auto()
    REPLICAS_LOST = auto()
    BACKUPS_OFF = auto()


@dataclass(frozen=True)
class ReportedGap:
    text: str  # the worker's


@dataclass(frozen=True)
class CopyLost:
    """The node that should keep the rank's backup has none."""

    node: str
    is_node_lost: bool  # if not, the backup has yet to be sent there


Exposure = ExposureEvent | ReportedGap | CopyLost


# How ranks disagree on what to call.


class ScriptLocation(NamedTuple):
    """Where a rank stands in the script. Only the fields that tell two such locations apart are set."""

    steps: int
    function: str = ""
    region: Region | None = None
    is_waiting: bool = False


RanksByLocation = tuple[tuple[ScriptLocation, tuple[int, ...]], ...]


@dataclass(frozen=True)
class BatchesRanOut:
    ranks: tuple[int, ...]
    step: int
    still_stepping: tuple[int, ...]


@dataclass(frozen=True)
class CallsDiffer:
    locations: RanksByLocation


Disagreement = BatchesRanOut | CallsDiffer
