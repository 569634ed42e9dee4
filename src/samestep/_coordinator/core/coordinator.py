"""The one place that decides who holds which rank: a message and the time go in, effects come out."""

from samestep._coordinator.core import (
    accounts,
    departures,
    endings,
    hangs,
    health_policy,
    joining,
    links,
    losses,
    nodes,
    replicas,
    requests,
    stragglers,
    watchdog,
)
from samestep._coordinator.core.criu_migration import CriuMigrations
from samestep._coordinator.core.effects import Effect, Record
from samestep._coordinator.core.job import Ending, JobModel, Succession
from samestep._coordinator.core.membership import Membership, Node, RankSlot, Spare, Worker
from samestep._coordinator.core.recovery import HaltedWorker, Handover, Over, ReadyToSave, Recovery
from samestep._coordinator.core.resume import Plan
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord
from samestep._protocol.points import Phase
from samestep._protocol.settings import History

MOST_REGROUPS_IN_A_STEP = 3
SUSPENDED_AFTER_S = 2.0


class Coordinator:
    def __init__(self, membership: Membership, history: History, succession: Succession | None = None) -> None:
        self.job = JobModel(membership, history, succession)
        if membership.settings.is_transparent:
            self.job.moves = CriuMigrations(membership, self.job.record)

    def from_agent(self, node: str, message: m.FromAgent, now: float) -> list[Effect]:
        self._set_time(now)
        if self.job.ended or self.job.has_left:
            if isinstance(message, m.Join):
                endings.tell_end(self.job, node)
        elif isinstance(message, m.Join):
            joining.on_join(self.job, message)
            self._advance()
        elif sender := self.job.membership.nodes.get(node):
            self._dispatch(sender, message)
            if not isinstance(message, m.Heartbeat):
                self._advance()
        return self._take_effects()

    def from_client(self, client: int, request: m.Request, now: float) -> list[Effect]:
        self._set_time(now)
        requests.answer(self.job, client, request)
        self._advance()
        return self._take_effects()

    def tick(self, now: float) -> list[Effect]:
        """Once in each heartbeat. All work that grows with the job is here, and not behind each message."""
        self._set_time(now)
        for look in (
            departures.watch,
            nodes.watch,
            links.watch,
            watchdog.on_tick,
            stragglers.watch,
            health_policy.watch,
        ):
            if not (self.job.ended or self.job.has_left):
                look(self.job)
        self._advance()
        return self._take_effects()

    def on_closed(self, node: str, now: float) -> None:
        if closed := self.job.membership.nodes.get(node):
            closed.gone_at = now

    def on_persisted(self, version: int, now: float) -> list[Effect]:
        self._set_time(now)
        self.job.membership.persisted = max(self.job.membership.persisted, version)
        self._advance()
        return self._take_effects()

    def job_record(self) -> JobRecord | None:
        job, membership = self.job, self.job.membership
        if not membership.placement:
            return job.succession.job_record if job.succession else None
        return JobRecord(
            placement=membership.placement,
            home=membership.home,
            entropy=membership.entropy,
            attempt=membership.attempt,
            incidents=job.incidents,
            step=membership.step,
            has_committed=membership.has_committed,
            path=membership.path,
            gate=job.gate,
            strikes=dict(job.strikes),
        )

    def is_weak(self) -> bool:
        return nodes.is_weak(self.job)

    def _set_time(self, now: float) -> None:
        membership = self.job.membership
        if now - membership.now > SUSPENDED_AFTER_S + membership.pace.heartbeat_s:
            # We were not running ourselves, so the silence is no one's fault.
            self.job.quiet_since = now
            for worker in membership.workers.values():
                worker.alive_at = now
            for node in {*membership.nodes.values(), *membership.groups}:
                node.heard_at += now - membership.now
        membership.now = now

    def _take_effects(self) -> list[Effect]:
        effects, self.job.membership.effects = self.job.membership.effects, []
        return effects

    def _dispatch(self, node: Node, message: m.FromAgent) -> None:
        job, membership = self.job, self.job.membership
        match message:
            case m.Heartbeat():
                links.on_heartbeat(job, node, message.hosts)
                nodes.on_heard(job, node)
                watchdog.on_heartbeat(job, message)
            case m.Relayed() if worker := membership.workers.get(message.worker):
                worker.progress_at = worker.alive_at = membership.now
                self._on_report(worker, message.report)
            case m.Started() if worker := membership.workers.get(message.worker):
                worker.pid = message.pid
                if job.gate is not None:
                    membership.tell([worker], m.HoldAtStep(job.gate))
                if worker.start == m.Start.FIRST:
                    membership.effects.append(Record(events.RankAssigned(worker.rank, node.name, message.pid)))
            case m.SpareSeen() if message.worker not in membership.workers:
                node.spares[message.worker] = Spare(message.worker, message.pid, message.ready)
            case m.Exited():
                losses.on_exit(job, node, message)
            case m.Imports():
                joining.on_imports(job, message)
            case m.Ready() if job.unready and message.attempt == membership.attempt:
                job.unready.discard(node.id)
            case m.Adopted() if not job.moves.on_adopted(node, message) and job.recovery:
                job.recovery.on_adopted(message)
            case m.Outage():
                links.on_outage(job, node, message)
            case m.Health():
                health_policy.on_health(job, node, message)
            case m.Signalled():
                nodes.on_signal(job, node, message.signal)
            case m.Recalled():
                departures.on_recalled(job, node, message)
            case m.Saved():
                if (request := job.checkpoints.on_saved(message)) and not request.is_background:
                    endings.end_after_saving(job, request.steps, message)
            case m.Loaded():
                endings.on_loaded(job, message)

    def _on_report(self, worker: Worker, report: m.Report) -> None:
        membership, recovery = self.job.membership, self.job.recovery
        match report:
            case _ if isinstance(self.job.moves, CriuMigrations):
                self.job.moves.on_report(worker, report)
            case m.UsesSamestep(after_all=False):
                worker.is_member = False
                self.job.uses_samestep = any(other.is_member for other in membership.workers.values())
            case m.UsesSamestep():
                self.job.told_protection &= self.job.uses_samestep  # its main file showed no sign of that
                self.job.uses_samestep = worker.is_member = True
            case m.Protection():
                self._on_protection(worker, report)
            case m.CollectiveFailed() if report.generation == membership.generation and not self.job.released:
                if recovery and membership.rank_slots[worker.rank].successor is worker:
                    losses.on_failed_copy(self.job, recovery, worker, report.error)
                else:
                    losses.on_broken(self.job, report.error)
            case m.Halted() if recovery and membership.rank_slots[worker.rank].worker is worker:
                recovery.on_halted(worker, report.generation)
            case m.Parked() if recovery:
                recovery.on_parked(worker, report)
            case m.ReplicasDiffer():
                replicas.on_objected(self.job, report.call)
            case m.StepTimed():
                worker.worked = report
            case m.Prepared():
                worker.prepared = True
                if recovery and membership.rank_slots[worker.rank].successor is worker:
                    recovery.on_prepared(worker)
            case m.Restored() if recovery and membership.rank_slots[worker.rank].successor is worker:
                self._on_restored(worker, report, recovery)
            case m.Running() if recovery:
                recovery.on_running(worker, report.generation)
            case m.Spilled() if recovery:
                recovery.on_spilled(worker, report.holdings)
            case m.AtBoundary():
                worker.edge, worker.paused, self.job.edge_at = report.call, report.paused, membership.now
            case m.CheckpointStaged():
                self.job.checkpoints.on_staged(worker.rank, report)
            case m.Finished():
                worker.finished = True
                membership.step = report.steps
            case m.Raised():
                losses.on_raised(self.job, worker, report)
            case m.WantsMove():
                self.job.moves.proposers.add(worker)
            case m.WorkerNotice(inexact=True):
                self.job.note_inexact(worker, report.text)
            case m.WorkerNotice():
                self.job.say_once(report.text)

    def _on_protection(self, worker: Worker, report: m.Protection) -> None:
        rank_slot = self.job.membership.rank_slots[worker.rank]
        rank_slot.protection = report
        if report.gap:
            self.job.say_once(f"warning: {report.gap}")
        elif not self.job.told_protection and self.job.membership.every("settled", _is_settled):
            self.job.tell_protection(accounts.describe_protection(self.job.membership))

    def _on_restored(self, worker: Worker, report: m.Restored, recovery: Recovery) -> None:
        recovery.copied_bytes += report.copied_bytes
        recovery.copy_s = max(recovery.copy_s, report.copy_s)
        recovery.on_restored(worker)

    def _advance(self) -> None:
        job, membership = self.job, self.job.membership
        if not (membership.rank_slots or job.ended):
            joining.gather(job)
        if job.recovery and not (job.ended or job.has_left):
            match job.recovery.advance():
                case HaltedWorker():
                    replicas.review(job, job.recovery)
                    self._advance()
                    return
                case Over(plan):
                    self._on_recovered(job.recovery, plan)
                case ReadyToSave(plan):
                    endings.save_and_end(job, plan)
        if job.recovery or job.ended or job.has_left or membership.missing or not membership.rank_slots:
            return
        if job.unready is not None:
            if not job.unready and membership.persisted == membership.version:
                job.unready = None
                for rank_slot in membership.rank_slots:
                    rank_slot.worker = membership.launch(rank_slot, m.Start.FIRST)
        elif membership.every("done", lambda rank_slot: rank_slot.done):
            endings.end(job, None)
        elif job.released:
            pass
        elif membership.every(
            "finished", lambda rank_slot: rank_slot.done or (rank_slot.worker and rank_slot.worker.finished)
        ):
            job.released = True
            job.moves.fail_all("the job finished first")
            membership.tell_holders(m.Release())
        else:
            job.checkpoints.advance()
            self._advance_moves()

    def _advance_moves(self) -> None:
        job, membership = self.job, self.job.membership
        edge = membership.rank_slots[0].worker.edge if membership.rank_slots[0].worker else None
        at_boundary = edge is not None and membership.every(
            "edge", lambda rank_slot: rank_slot.worker and rank_slot.worker.edge == edge
        )
        if move := job.moves.advance(at_boundary):
            began_at = membership.now if job.gate is not None and membership.step >= job.gate else job.edge_at
            job.recovery = Recovery(membership, "planned", began_at, began_at, dict.fromkeys(move.ranks, move.cause))
            job.recovery.stops_first = move.stops_first
            if move.target:
                job.recovery.handover = Handover(membership.group_of(move.ranks[0]), move.target)
                membership.unbuilt[job.recovery.handover.group] = None
            job.recovery.halt()
        elif at_boundary and not any(move.is_prepared for move in job.moves.queue):
            # They paused for a move that has been called off.
            paused = [worker for worker in membership.holders() if worker.paused]
            for worker in paused:
                worker.edge, worker.paused = None, False
            membership.tell(paused, m.Unpause())

    def _on_recovered(self, recovery: Recovery, plan: Plan) -> None:
        membership = self.job.membership
        self.job.recovery, self.job.quiet_since, membership.step = None, membership.now, plan.steps
        steps_lost = max(0, recovery.steps_before - plan.steps) if recovery.recovery_level == "disk" else 0
        if recovery.recovery_level == "disk" and not recovery.causes:
            membership.notice(f"resumed from the checkpoint of step {plan.steps}")
            if not steps_lost:
                return
        elif not recovery.causes:
            if recovery.kind == "planned":
                return  # a move that failed half way
            step, count = self.job.regroups
            self.job.regroups = (plan.steps, count + 1 if step == plan.steps else 1)
            if self.job.regroups[1] >= MOST_REGROUPS_IN_A_STEP:
                places = hangs.whereabouts({worker.rank: worker.activity for worker in membership.holders()})
                endings.begin_ending(self.job, Ending(1, f"{recovery.job_cause} again with new groups: {places}"))
        # A rank that died after its commit was still in the step before the one that the job goes on with.
        in_tail = recovery.kind == "unplanned" and any(
            membership.rank_slots[r].holdings.steps < plan.steps for r in recovery.causes
        )
        step = (
            plan.steps
            + steps_lost
            - (in_tail and plan.point.phase == Phase.COMMIT and recovery.recovery_level != "disk")
        )
        self.job.moves.on_recovered(self.job.record(recovery, step, steps_lost))
        for worker in membership.holders():
            if worker.start != m.Start.FIRST and not worker.incident:
                worker.incident = self.job.incidents
                for text in worker.remarks:
                    self.job.note_inexact(worker, text)
        for rank, doubt in recovery.repaired.items():
            if doubt:
                self.job.record_inexact(self.job.incidents, rank, doubt)


def _is_settled(rank_slot: RankSlot) -> bool:
    return bool(rank_slot.protection and rank_slot.protection.settled)
