"""All that the coordinator knows about its job."""

from collections import Counter
from dataclasses import dataclass, field

from samestep._coordinator.core import accounts
from samestep._coordinator.core.checkpoints import BackgroundCheckpoints
from samestep._coordinator.core.effects import Record, Say
from samestep._coordinator.core.membership import Membership, Node, Worker
from samestep._coordinator.core.moves import Move, Moves
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord
from samestep._protocol.events import Inexact
from samestep._protocol.settings import History

UNPROTECTED = "this script does not call samestep.attach(), so it is not protected: it runs as under torchrun"


@dataclass(frozen=True)
class Ending:
    status: int
    reason: str
    signal: int = 0
    traceback: str = ""
    is_incident: bool = False


@dataclass(frozen=True)
class Succession:
    """How a coordinator came to lead a job that may be running."""

    job_record: JobRecord | None  # None if no election could be held: it may then only save the step and stop
    nodes: int
    orphaned_s: float
    is_predecessor_gone: bool = False


@dataclass
class Care:
    """What has been done about health verdicts."""

    due_at: dict[tuple[object, ...], float] = field(default_factory=dict)
    moved_at: list[float] = field(default_factory=list)
    said: Counter[str] = field(default_factory=Counter)  # by sign
    compared_at: float = 0.0


class JobModel:
    def __init__(self, membership: Membership, history: History, succession: Succession | None) -> None:
        self.membership, self.succession, self.began_at = membership, succession, membership.now
        self.is_taking_over = False  # some of the job's nodes have yet to find this coordinator
        self.unready: set[str] | None = None  # before an attempt is launched: nodes that still clear up the last
        self.unready_since = membership.now
        self.enough_at: float | None = None  # when the least number of nodes had gathered
        self.strikes: Counter[str] = Counter()
        self.imports: list[m.Imports] = []
        self.imported: set[str] = set()
        self.outages: dict[Node, tuple[float, float]] = {}  # not yet blamed on anyone: when, and how long
        self.detours, self.first_path_down_at = 0, membership.now
        self.recovery: Recovery | None = None
        self.ending: Ending | None = None
        self.ended = self.has_left = False  # the second: the job goes on, but this coordinator's node leaves it
        self.history = history
        self.moves = Moves(self.membership)
        self.checkpoints = BackgroundCheckpoints(self.membership)
        self.uses_samestep = self.released = self.told_protection = self.has_trained = False
        self.incidents = history.incidents
        self.gate = membership.settings.gate_step
        self.regroups = (0, 0)  # at which step, and how many
        self.progress = (-1, float("-inf"))  # the last step logged, and when
        self.quiet_since = self.edge_at = membership.now
        self.disagreement: tuple[str | None, float] = (None, 0.0)  # and since when
        self.remarks: set[str] = set()
        self.care = Care()
        self.doubted: int | None = None  # the last call at whose entry replicas differed, perhaps for a harmless reason
        self.objected: int | None = None  # the last call that was redone because replicas differed only inside it

    def tell_protection(self, text: str) -> None:
        if not self.told_protection:
            self.told_protection = True
            self.membership.notice(text)

    def say_once(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.add(text)
            self.membership.notice(text)

    def note_inexact(self, worker: Worker, text: str) -> None:
        """In the record of the incident that seated the worker."""
        if worker.incident:
            self.record_inexact(worker.incident, worker.rank, text)
        else:
            worker.remarks.append(text)

    def record_inexact(self, incident: int, rank: int, text: str) -> None:
        text = f"on rank {rank}, {text}"
        self.membership.effects += [Record(Inexact(incident, text)), Say(f"warning: {text}")]

    def new_recovery(self) -> Recovery:
        return Recovery(self.membership, "unplanned", began_at=self.membership.now, noticed_at=self.membership.now)

    def disrupt(self, cause: str, since: float) -> Recovery:
        """Halts the job for something that concerns a node or a path, and no single worker."""
        recovery = self.recovery = self.recovery or self.new_recovery()
        self.moves.call_off(recovery)
        if not recovery.to_save:
            recovery.kind = "unplanned"
        recovery.job_cause, recovery.began_at = cause, min(recovery.began_at, since)
        self.regroups, self.checkpoints.saving = (0, 0), None
        for rank_slot in self.membership.rank_slots:
            # It may wait for a donor or a store that will never answer.
            if (worker := rank_slot.successor) and (worker.resuming or not worker.prepared):
                self.membership.kill(worker)
        recovery.halt(is_node_lost=True)
        return recovery

    def fail_move(self, move: Move, reason: str) -> None:
        is_handing_over = move.handing_over
        self.moves.fail(move, reason, self.recovery)
        if self.recovery and is_handing_over:
            self.recovery.halt()

    def record(self, recovery: Recovery, step: int, steps_lost: int, say: bool = True) -> str:
        self.incidents += 1
        incident = accounts.record_incident(recovery, self.incidents, step, steps_lost)
        text = accounts.describe_incident(recovery, incident)
        self.membership.effects += [Record(incident), Say(text)] if say else [Record(incident)]
        return text
