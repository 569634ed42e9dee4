"""Where the job is in its life, and what the coordinator is doing about it."""

from collections import deque
from dataclasses import dataclass, replace

from msgspec import structs

from samestep._coordinator.core import placement
from samestep._coordinator.core.causes import Ending, JobCause, JobEvent
from samestep._coordinator.core.checkpoints import BackgroundCheckpoints
from samestep._coordinator.core.criu_migration import CriuMigrations
from samestep._coordinator.core.exactness import Exactness
from samestep._coordinator.core.incidents import OpenIncident
from samestep._coordinator.core.members import Node, Worker
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.moves import Moves, PlannedMove
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord
from samestep._protocol.program import JobProgram
from samestep._protocol.settings import History

_MOST_SILENT_FAULTS = 64
_MOST_SAID = 4096


@dataclass(frozen=True)
class Takeover:
    """How a coordinator came to lead a job that may be running."""

    job_record: JobRecord | None  # None if no election could be held: it may then only save the step and stop
    nodes: int
    orphaned_s: float  # how long the job has had no coordinator
    is_predecessor_gone: bool = False


@dataclass(frozen=True)
class SilentFault:
    """A fault that no agent sees, since it shows only as silence."""

    incident: int
    node: str
    rank: int | None
    text: str
    since: float  # the last sign of life


@dataclass(frozen=True)
class InexactNote:
    """A worker's reason why a recovery that is not over yet is inexact."""

    worker: Worker
    text: str


class JobModel:
    """The job's life cycle, and the recovery, moves and checkpoint that are under way.

    The job gathers its nodes (or is taken over), launches an attempt, trains, and is released once every rank has
    finished the script. At any point it may get an `ending`, save its step, and end. There is at most one recovery at
    a time, and each later fault joins it.
    """

    def __init__(self, membership: Membership, history: History, takeover: Takeover | None) -> None:
        self.membership = membership
        self.history = history
        self.takeover = takeover
        self.began_at = membership.now
        self.is_taking_over = False  # some of the job's nodes have yet to find this coordinator
        self.is_launching = False  # an attempt waits for its nodes to clean up after the last one
        self.launching_since = membership.now
        self.uses_samestep = False
        self.program: JobProgram | None = None  # known once the job has started or been taken over
        self.has_trained = False
        self.is_released = False  # every rank has finished the script, and may exit
        self.ending: Ending | None = None
        self.ended = False
        self.has_left = False  # the job goes on, but this coordinator's node leaves it
        self.recovery: Recovery | None = None
        self.moves = Moves(membership)
        if membership.settings.is_transparent:
            self.moves = CriuMigrations(membership, self.record_incident)
        self.exactness = Exactness(membership, history.exactness)
        self.waiting_notes: dict[tuple[str, str], InexactNote] = {}  # by worker and text
        self.checkpoints = BackgroundCheckpoints(membership, self.exactness)
        self.incidents = history.incidents  # how many have been recorded
        self.hold_step = membership.settings.hold_step  # all ranks wait before it, for a drill
        self.hang_timer_at = membership.now  # a lack of progress before this is not a hang
        self.has_announced_protection = False
        self._unready_nodes: set[str] = set()
        self._recovered_at_step = 0
        self._regroup_step = 0
        self._regroups = 0
        self._said: dict[str, None] = {}  # oldest first
        self._silent_faults: deque[SilentFault] = deque(maxlen=_MOST_SILENT_FAULTS)

    @property
    def is_over_here(self) -> bool:
        """This coordinator has nothing more to decide."""
        return self.ended or self.has_left

    @property
    def supports_moves(self) -> bool:
        return self.uses_samestep or self.membership.settings.is_transparent

    @property
    def can_move(self) -> bool:
        return self.supports_moves and self.has_trained

    def to_record(self) -> JobRecord | None:
        """What the lease keeps for the next coordinator."""
        membership = self.membership
        if not membership.placement:
            return self.takeover.job_record if self.takeover else None
        return JobRecord(
            placement=membership.placement,
            home=membership.coordinator_id,
            entropy=membership.entropy,
            attempt=membership.attempt,
            incidents=self.incidents,
            step=membership.step,
            has_committed=membership.has_committed,
            path=membership.path,
            gate=self.hold_step,
            strikes=dict(membership.node_failures),
            exactness=self.exactness.record,
            domains=membership.groups_by_domain,
            stripes=membership.recorded_stripes,
            program=self.program,
        )

    # Starting and taking over.

    def on_node_joined(self, join: m.Join, holds_group: bool) -> None:
        self.uses_samestep |= join.uses_samestep
        if holds_group and join.released and not self.is_released:
            self.release()  # the earlier coordinator's order may not have reached the nodes that joined first

    def start(self, nodes: list[Node], program: JobProgram) -> None:
        self.program = program
        self.takeover = None
        self.membership.start(nodes)

    def resume_from_checkpoint(self) -> None:
        incident = OpenIncident("unplanned", self.membership.now, JobEvent.WHOLE_JOB_LOST)
        self.membership.on_step(self.history.steps)
        self.recovery = Recovery(self.membership, incident, steps_before=self.history.steps)
        self.recovery.load_checkpoint()

    def take_over(self, record: JobRecord) -> None:
        assert self.takeover
        last_heard_at = self.began_at - self.takeover.orphaned_s
        self.membership.inherit(record, last_heard_at, self.takeover.is_predecessor_gone)
        self.is_taking_over = True
        self.program = record.program
        self.incidents = max(self.incidents, record.incidents)
        self.exactness.inherit(record.exactness, self.incidents)
        self.hold_step = record.gate
        self.has_trained = record.has_committed
        self.has_announced_protection = record.has_committed
        if self.takeover.job_record is None:
            self.uses_samestep = True  # it took over only to save the step

    def finish_takeover_if_complete(self) -> None:
        """Once every group has a node again, all learn who their peers and the fallback coordinators are."""
        if self.is_taking_over and not self.membership.missing:
            self.is_taking_over = False
            self.restart_hang_timer(self.membership.now)
            if self.takeover and self.takeover.job_record and not self.is_released:
                placement.reroute(self.membership)

    def begin_launch(self, unready_nodes: set[str]) -> None:
        self.is_launching = True
        self.launching_since = self.membership.now
        self._unready_nodes = unready_nodes

    def await_cleanup(self, node_id: str) -> None:
        self._unready_nodes.add(node_id)
        self.membership.send(node_id, m.NewAttempt(self.membership.attempt))

    def stop_awaiting(self, node_id: str) -> None:
        self._unready_nodes.discard(node_id)

    def launch_if_ready(self) -> None:
        if not self._unready_nodes and self.membership.is_persisted:
            self.is_launching = False
            for slot in self.membership.rank_slots:
                slot.assign(self.membership.launch(slot, m.Start.FIRST))

    def restart_script(self) -> None:
        self.membership.abandon_attempt()
        if self.recovery:
            steps = self.recovery.steps_before
            self.record_incident(self.recovery.incident, step=steps, steps_lost=steps)
        self.moves.fail_all("the script starts again")
        self.recovery = None
        self.waiting_notes = {}
        self.exactness.start_over(keeps_uncarried=True)
        self._recovered_at_step = 0
        self.membership.begin_attempt()
        self.begin_launch({node.id for node in self.membership.groups})

    # Training.

    def on_uses_samestep(self, worker: Worker, report: m.UsesSamestep) -> None:
        worker.on_uses_samestep(report)
        if not report.after_all:
            self.uses_samestep = any(other.is_attached for other in self.membership.workers.values())
        elif not self.uses_samestep:  # its main file showed no sign of that, so it was announced as unprotected
            self.uses_samestep = True
            self.has_announced_protection = False

    def on_setup_over(self) -> None:
        self.has_trained = True

    def on_progress(self, step: int) -> None:
        """Every rank has reached this step. None commits a step before the backup that is due in it has arrived."""
        membership = self.membership
        membership.on_step(step)
        if membership.groups_without_backups:
            # A periodic backup is asked for by the first vote after a recovery, and taken in the next step.
            steps_to_renew = 1 if membership.steps_between_backups() == 1 else 2
            if step >= self._recovered_at_step + steps_to_renew:
                membership.on_backups_renewed()

    def restart_hang_timer(self, now: float) -> None:
        self.hang_timer_at = now

    def hold_at(self, order: m.HoldAtStep) -> None:
        self.hold_step = order.step
        if self.takeover and self.takeover.job_record:  # which counts until a node with ranks has joined
            record = structs.replace(self.takeover.job_record, gate=order.step)
            self.takeover = replace(self.takeover, job_record=record)
        for worker in self.membership.workers.values():
            worker.leave_boundary()
        self.membership.tell(self.membership.workers.values(), order)

    # Recoveries.

    def open_recovery(self) -> Recovery:
        """The one under way, or a new one for a failure. The caller halts the ranks."""
        if self.recovery is None:
            self.recovery = Recovery(self.membership, OpenIncident("unplanned", self.membership.now))
        return self.recovery

    def disrupt(self, cause: JobCause | None, since: float) -> Recovery:
        """Halts the job for something that concerns a node or a path, and no single worker."""
        recovery = self.open_recovery()
        self.moves.call_off(recovery)
        recovery.incident.on_disruption(cause, since, is_ending=recovery.is_for_saving)
        self._regroups = 0
        self.checkpoints.abandon_save()
        for slot in self.membership.rank_slots:
            # It may wait for a donor or a store that will never answer.
            if slot.successor and (slot.successor.is_resuming or not slot.successor.is_prepared):
                self.membership.kill(slot.successor)
        recovery.halt(is_node_lost=True)
        return recovery

    def begin_handover(self, move: PlannedMove, paused_at: float) -> None:
        incident = OpenIncident("planned", paused_at)
        incident.blame(move.ranks, move.cause)
        self.recovery = Recovery(self.membership, incident, stops_first=move.stops_first)
        if move.target:
            self.recovery.hand_group_to(self.membership.group_of(move.ranks[0]), move.target)
        self.recovery.halt()

    def fail_move(self, move: PlannedMove, reason: str) -> None:
        was_handing_over = move.is_handing_over
        self.moves.fail(move, reason, self.recovery)
        if self.recovery and was_handing_over:
            self.recovery.halt()

    def close_recovery(self, steps: int) -> None:
        self.recovery = None
        self.restart_hang_timer(self.membership.now)
        self.membership.on_step(steps)
        self._recovered_at_step = steps

    def count_regroup(self, step: int) -> int:
        """Returns how often in a row the groups were rebuilt in this step with no one to blame."""
        self._regroups = self._regroups + 1 if step == self._regroup_step else 1
        self._regroup_step = step
        return self._regroups

    # Ending.

    def release(self) -> None:
        self.is_released = True
        self.moves.fail_all("the job finished first")
        self.membership.tell_holders(m.Release())

    def begin_ending(self, ending: Ending) -> None:
        """Gathers the last committed step, to save it before the job ends."""
        if self.ending:
            return
        self.ending = ending
        self.moves.fail_all("the job is ending", self.recovery)
        for slot in self.membership.rank_slots:
            if slot.successor:
                self.membership.kill(slot.successor)
        if self.recovery is None:
            self.recovery = Recovery(self.membership, OpenIncident("planned", self.membership.now, ending))
        self.recovery.incident.on_job_ending(self.membership.now)
        self.recovery.halt_to_save()

    def on_ended(self, ending: Ending | None) -> None:
        self.ending = ending
        self.ended = True
        self.moves.fail_all("the job has ended")

    def leave(self) -> None:
        self.has_left = True

    # The console and the event log.

    def announce_protection(self, text: str) -> None:
        if not self.has_announced_protection:
            self.has_announced_protection = True
            self.membership.notice(text)

    def say_once(self, text: str, topic: str = "") -> None:
        """With a `topic`, no other text of that topic is said either."""
        if (topic or text) not in self._said:
            self._said[topic or text] = None
            if len(self._said) > _MOST_SAID:
                del self._said[next(iter(self._said))]
            self.membership.notice(text)

    def note_inexact(self, worker: Worker, text: str) -> None:
        """The note goes with the recovery under way, or else with the latest."""
        if self.recovery or not self.membership.is_holder(worker):
            self.waiting_notes.setdefault((worker.name, text), InexactNote(worker, text))
        elif worker.incident or self.exactness.record.recoveries:
            self.exactness.on_inexact(self._incident_noted_by(worker), worker.rank, text)
        else:
            self.exactness.on_uncarried(text)  # nothing has been lost yet

    def _incident_noted_by(self, worker: Worker) -> int:
        """A replacement may still be checking its own recovery when the next one comes."""
        is_new = worker.joined_at_step is not None and self._recovered_at_step <= worker.joined_at_step + 1
        return worker.incident if worker.incident and is_new else self.incidents

    def record_recovery(self, recovery: Recovery, step: int, is_exact: bool = False) -> None:
        """Once its incident is recorded, if it has one. `is_exact` if it can't have lost any state."""
        membership = self.membership
        new = [worker for worker in membership.holders() if worker.start != m.Start.FIRST and worker.incident is None]
        if not is_exact:
            self.exactness.on_recovered(self.incidents, step, (worker.rank for worker in new))
        for worker in new:
            worker.on_incident_recorded(self.incidents, step)
        for key, note in list(self.waiting_notes.items()):
            if membership.is_successor(note.worker):
                continue  # its move is still to come
            del self.waiting_notes[key]
            if note.worker.name in recovery.trained_workers or membership.is_holder(note.worker):
                self.exactness.on_inexact(self._incident_noted_by(note.worker), note.worker.rank, note.text)

    def record_unfinished_recovery(self) -> None:
        """The job is about to end, and some ranks may already train on from this recovery."""
        assert self.recovery
        step = self.recovery.planned_steps
        if not self.recovery.incident.is_recorded:
            self.record_incident(self.recovery.incident, step, 0, say=False)
        self.record_recovery(self.recovery, step)

    def record_incident(self, incident: OpenIncident, step: int, steps_lost: int, say: bool = True) -> str:
        """Returns its console line."""
        self.incidents += 1
        incident.on_recorded()
        event = incident.to_event(self.incidents, step, steps_lost, self.membership.now)
        text = incident.describe(event)
        self.membership.record(event)
        if say:
            self.membership.say(text)
        return text

    def note_silent_fault(self, node: Node, text: str, since: float, rank: int | None = None) -> None:
        self._silent_faults.append(SilentFault(self.incidents + 1, node.name, rank, text, since))

    def take_silent_fault(self) -> SilentFault | None:
        """For the shell, which puts it on the job's time base."""
        return self._silent_faults.popleft() if self._silent_faults else None
