"""The one place that decides who holds which rank: a message and the time go in, effects come out."""

from functools import partial

from msgspec import structs

from samestep._coordinator.core import (
    checkpoints,
    departures,
    endings,
    exposure,
    hangs,
    losses,
    nodes,
    requests,
    strict,
    wording,
)
from samestep._coordinator.core.causes import CollectiveBroke, Ending
from samestep._coordinator.core.count_keeper import CountKeeper
from samestep._coordinator.core.criu_migration import CriuMigrations
from samestep._coordinator.core.effects import Effect
from samestep._coordinator.core.health_policy import HealthPolicy
from samestep._coordinator.core.holds import HoldRequests
from samestep._coordinator.core.job import JobModel, Takeover
from samestep._coordinator.core.joining import Admission
from samestep._coordinator.core.links import LinkMonitor
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.notices import NoticeSaves
from samestep._coordinator.core.partitions import PartitionMonitor
from samestep._coordinator.core.recovery import AllParked, ReadyToKeep, ReadyToLoad, ReadyToSave, Recovered, Recovery
from samestep._coordinator.core.replicas import ReplicaChecker, record_possible_damage
from samestep._coordinator.core.resume import Plan
from samestep._coordinator.core.stalls import StallMonitor
from samestep._coordinator.core.stragglers import StragglerDetector
from samestep._coordinator.core.watchdog import JobWatchdog
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import JobRecord
from samestep._protocol.points import START, Phase
from samestep._protocol.settings import History

MOST_REGROUPS_IN_A_STEP = 3
SUSPENDED_AFTER_S = 2.0


class Coordinator:
    """Passes each input to the part that it concerns, and then takes the job as far as it can go.

    The same inputs give the same effects, so the simulator can drive it. A message costs constant time, amortized over
    a recovery, because a large job sends thousands at once.
    """

    def __init__(self, membership: Membership, history: History, takeover: Takeover | None = None) -> None:
        self.job = JobModel(membership, history, takeover)
        self._membership = membership
        self._admission = Admission(self.job)
        self._health_policy = HealthPolicy(self.job)
        self.links = LinkMonitor(self.job, self._health_policy)
        self.stalls = StallMonitor(self.job)
        self._partitions = PartitionMonitor(self.job)
        self._watchdog = JobWatchdog(self.job, self._partitions, self.stalls)
        self._stragglers = StragglerDetector(self.job)
        self._replicas = ReplicaChecker(self.job)
        self._holds = HoldRequests(self.job)
        self._notice_saves = NoticeSaves(self.job)
        self._count_keeper = CountKeeper(self.job, self._health_policy, self.links, self._stragglers)
        self._boundary_reached_at = membership.now  # by the last worker to report one

    def from_agent(self, node: str, message: m.FromAgent, now: float) -> list[Effect]:
        self._advance_clock(now)
        if self.job.is_over_here:
            if isinstance(message, m.Join):
                endings.tell_end(self.job, node)
        elif isinstance(message, m.Join):
            self._admission.on_join(message)
            self._count_keeper.on_join(message.id)
            self._advance()
        elif node in self._membership.nodes:
            sender = self._membership.nodes[node]
            if isinstance(message, m.Heartbeat):
                nodes.on_heartbeat(self.job, sender, message)
            else:
                self._on_message(sender, message)
                self._advance()
        return self._membership.take_effects()

    def from_client(self, client: int, request: m.Request, now: float) -> list[Effect]:
        self._advance_clock(now)
        if isinstance(request, m.HoldAtStep):
            self._holds.on_request(client, request)
        elif isinstance(request, m.AskStacks):
            self._watchdog.stacks.on_request(client)
        else:
            requests.answer(self.job, self.stalls, client, request)
        self._advance()
        return self._membership.take_effects()

    def tick(self, now: float) -> list[Effect]:
        """Once in each heartbeat. All work that grows with the job is here, and not behind each message."""
        self._advance_clock(now)
        checks = (
            partial(departures.on_tick, self.job),
            partial(nodes.on_tick, self.job),
            self._notice_saves.on_tick,
            self.links.on_tick,
            self._partitions.on_tick,
            self._watchdog.on_tick,
            self._watchdog.stacks.on_tick,
            self.stalls.on_tick,
            partial(endings.watch_saves, self.job),
            self._stragglers.on_tick,
            self._health_policy.on_tick,
            self._holds.on_tick,
        )
        for check in checks:
            if not self.job.is_over_here:
                check()
        self._advance()
        return self._membership.take_effects()

    def on_closed(self, node: str, now: float) -> None:
        if node in self._membership.nodes:
            self._membership.nodes[node].on_disconnected(now)

    def on_persisted(self, version: int, now: float) -> list[Effect]:
        self._advance_clock(now)
        self._membership.on_persisted(version)
        self._holds.on_persisted(version)
        self._advance()
        return self._membership.take_effects()

    def on_probed(self, trouble: str, now: float) -> list[Effect]:
        """The checkpoint directory can't be written or, with no trouble, it can again."""
        self._advance_clock(now)
        if not self.job.is_over_here:
            self.job.checkpoints.on_probed(trouble)
        return self._membership.take_effects()

    def job_record(self) -> JobRecord | None:
        record = self.job.to_record()
        return structs.replace(record, recent=self._count_keeper.collect()) if record else None

    def is_weak(self) -> bool:
        return nodes.is_weak(self.job)

    def _advance_clock(self, now: float) -> None:
        membership = self._membership
        if now - membership.now > SUSPENDED_AFTER_S + membership.pace.heartbeat_s:
            # The coordinator itself was not running, so the silence is no one's fault.
            self.job.restart_hang_timer(now)
            membership.excuse_silence_until(now)
        membership.advance_clock(now)

    def _on_message(self, node: Node, message: m.FromAgent) -> None:
        job = self.job
        membership = self._membership
        match message:
            case m.Relayed() if message.worker in membership.workers:
                self._on_report(membership.workers[message.worker], message.report)
            case m.Started() if message.worker in membership.workers:
                self._on_started(node, membership.workers[message.worker], message.pid)
            case m.SpareSeen() if message.worker not in membership.workers:
                node.on_spare_seen(message)
            case m.Exited():
                losses.on_exit(job, node, message)
            case m.Imports():
                self._admission.on_imports(message)
            case m.Ready() if message.attempt == membership.attempt:
                job.stop_awaiting(node.id)
            case m.Adopted():
                self._on_adopted(node, message)
            case m.StillAdopting():
                membership.transfers.on_moved(membership.now)
            case m.Outage():
                self.links.on_outage(node, message)
            case m.LinksProbed():
                self._partitions.on_answer(node, message)
            case m.StacksTaken():
                self._watchdog.stacks.on_answer(node.id, message)
            case m.Health():
                self._health_policy.on_health(node, message)
            case m.Signalled():
                departures.on_signal(job, node, message.signal)
            case m.Reclaimed():
                departures.on_reclaim(job, node, message)
            case m.Saved():
                endings.on_saved(job, message)
            case m.StillSaving():
                job.checkpoints.on_still_saving(message.ticket)
            case m.HelpWanted():
                checkpoints.call_helpers(membership, node, message.port)
            case m.Loaded():
                endings.on_loaded(job, message)

    def _on_adopted(self, node: Node, adopted: m.Adopted) -> None:
        job = self.job
        if adopted.holdings is None:
            self._membership.transfers.on_broken(self._membership.now)
        else:
            self._membership.transfers.on_complete()
        was_for_a_move = job.moves.on_adopted(node, adopted)
        if job.recovery and not was_for_a_move:
            job.recovery.on_adopted(adopted)

    def _on_started(self, node: Node, worker: Worker, pid: int) -> None:
        worker.on_started(pid)
        if self.job.hold_step is not None:
            self._membership.tell([worker], m.HoldAtStep(self.job.hold_step))
        if worker.start == m.Start.FIRST:
            self._membership.record(events.RankAssigned(worker.rank, node.name, pid))

    def _on_report(self, worker: Worker, report: m.Report) -> None:
        job = self.job
        membership = self._membership
        recovery = job.recovery
        worker.on_report(membership.now)
        if isinstance(job.moves, CriuMigrations):
            job.moves.on_report(worker, report)
            return
        match report:
            case m.Halted() if recovery and membership.is_holder(worker):
                recovery.on_halted(worker, report.generation)
            case m.Parked() if recovery:
                recovery.on_parked(worker, report)
            case m.Running() if recovery:
                recovery.on_running(worker, report.generation)
            case m.CollectiveFailed() if report.generation == membership.generation and not job.is_released:
                if recovery and membership.is_successor(worker):
                    losses.on_failed_copy(job, recovery, worker, report.error)
                else:
                    losses.on_collective_broke(job, CollectiveBroke(report.error))
            case m.Prepared():
                worker.on_prepared()
                if recovery and membership.is_successor(worker):
                    recovery.on_prepared(worker)
            case m.Restored() if recovery and membership.is_successor(worker):
                recovery.on_restored(worker, report)
            case m.Spilled() if recovery:
                recovery.on_spilled(worker, report.holdings)
            case m.UsesSamestep():
                job.on_uses_samestep(worker, report)
            case m.ProtectionReport():
                self._on_protection(worker, report)
            case m.ReplicasDiffer():
                self._replicas.on_vote_failed(report.call)
            case m.StepTimed():
                self._stragglers.on_step_timed(worker, report)
            case m.BackupCost():
                job.say_once(wording.describe_backup_cost(worker.rank, report), topic="backup cost")
            case m.AtBoundary():
                worker.on_boundary(report)
                self._boundary_reached_at = membership.now
            case m.CheckpointStaged():
                job.checkpoints.on_staged(worker.rank, report)
            case m.Finished():
                worker.on_finished()
                membership.on_step(report.steps)
            case m.Raised():
                losses.on_raised(job, worker, report)
            case m.WantsMove():
                job.moves.on_worker_signalled(worker)
            case m.DataReplay():
                self._watchdog.on_data_replay(worker, report)
            case m.WorkerNotice(uncarried=True):
                job.exactness.on_uncarried(report.text.removeprefix("warning: "))
            case m.WorkerNotice(inexact=True):
                if not (report.is_repeat and job.exactness.has_heard(report.text)):
                    job.note_inexact(worker, report.text)
            case m.WorkerNotice():
                job.say_once(report.text)

    def _on_protection(self, worker: Worker, report: m.ProtectionReport) -> None:
        self._membership.rank_slots[worker.rank].on_protection(report)
        if report.gap:
            self.job.say_once(f"warning: {report.gap}", topic="gap")
        elif not self.job.has_announced_protection and self._membership.every("settled", _is_settled):
            # This is said once, so it leaves out what will be over after a recovery.
            exposures = exposure.find_unprotected(self.job)
            lasting = {rank: reason for rank, reason in exposures.items() if exposure.is_lasting(reason)}
            trouble = self.job.checkpoints.trouble
            self.job.announce_protection(wording.describe_protection(self._membership, lasting, trouble))

    def _advance(self) -> None:
        job = self.job
        membership = self._membership
        if not (membership.rank_slots or job.ended):
            self._admission.start_if_gathered()
        strict.enforce(job)
        self._advance_recovery()
        strict.enforce(job)
        if job.recovery or job.is_over_here or membership.missing or not membership.rank_slots:
            return
        if job.is_launching:
            job.launch_if_ready()
        elif membership.every("done", lambda slot: slot.is_done):
            endings.end(job, None)
        elif job.is_released:
            pass  # the workers are exiting
        elif membership.every("finished", lambda slot: slot.is_finished):
            job.release()
        else:
            job.checkpoints.advance()
            self._advance_moves()

    def _advance_recovery(self) -> None:
        job = self.job
        if job.recovery is None or job.is_over_here or self._partitions.holds_back(job.recovery):
            return
        match job.recovery.advance():
            case None:
                pass
            case AllParked():
                self._replicas.compare_survivors(job.recovery)
                strict.enforce(job)
                self._advance_recovery()
            case Recovered(plan):
                self._on_recovered(job.recovery, plan)
            case ReadyToSave(plan, donors):
                endings.save_and_end(job, plan, donors)
            case ReadyToKeep(plan, donors):
                newest = job.exactness.last_exact_checkpoint
                if newest and newest.step == plan.steps:
                    job.recovery.skip_keeping()
                    self._advance_recovery()
                else:
                    ticket = job.checkpoints.save_before_recovery(plan.point, plan.committed, plan.steps, donors)
                    job.recovery.await_keeping(ticket)
            case ReadyToLoad(order, leader):
                inexact_paths = job.exactness.inexact_paths() if self._membership.settings.is_strict else ()
                self._membership.send(leader, structs.replace(order, inexact_paths=inexact_paths))

    def _advance_moves(self) -> None:
        job = self.job
        membership = self._membership
        all_at_boundary = self._are_all_at_boundary()
        move = job.moves.advance(all_at_boundary)
        if move:
            is_held = job.hold_step is not None and membership.step >= job.hold_step  # that wait is not the move's
            job.begin_handover(move, paused_at=membership.now if is_held else self._boundary_reached_at)
        elif all_at_boundary and not any(move.is_prepared for move in job.moves.queue):
            # They paused for a move that has been called off.
            paused = [worker for worker in membership.holders() if worker.is_paused]
            for worker in paused:
                worker.unpause()
            membership.tell(paused, m.Unpause())

    def _are_all_at_boundary(self) -> bool:
        rank_0 = self._membership.rank_slots[0].worker
        if rank_0 is None or rank_0.boundary_call is None:
            return False
        call = rank_0.boundary_call
        return self._membership.every("boundary", lambda slot: slot.worker and slot.worker.boundary_call == call)

    def _on_recovered(self, recovery: Recovery, plan: Plan) -> None:
        job = self.job
        incident = recovery.incident
        job.close_recovery(plan.steps)
        if self._is_incident(recovery, plan):
            steps_lost = _steps_lost(recovery, plan)
            step = plan.steps - 1 if self._failed_after_commit(recovery, plan) else plan.steps + steps_lost
            job.moves.on_recovered(job.record_incident(incident, step, steps_lost))
        # A replacement that runs the script from its top makes all of its state itself.
        job.record_recovery(recovery, plan.steps, is_exact=plan.point == START)
        self._replicas.on_recovered(recovery)
        record_possible_damage(job, recovery)

    def _is_incident(self, recovery: Recovery, plan: Plan) -> bool:
        job = self.job
        incident = recovery.incident
        if incident.rank_causes:
            return True
        if incident.level == "disk":
            self._membership.notice(f"resumed from the checkpoint of step {plan.steps}")
            return _steps_lost(recovery, plan) > 0
        if incident.is_planned:
            return False  # a move that failed half way, or another halt that was no failure
        if job.count_regroup(plan.steps) >= MOST_REGROUPS_IN_A_STEP:
            cause = wording.describe_job_cause(incident.job_cause)
            where = hangs.describe_workers(self._membership.holders())
            job.begin_ending(Ending(1, f"{cause} again with new groups: {where}"))
        return True

    def _failed_after_commit(self, recovery: Recovery, plan: Plan) -> bool:
        """A rank that died after its commit was still in the step before the one that the job goes on with."""
        incident = recovery.incident
        if incident.is_planned or incident.may_lose_steps or plan.point.phase != Phase.COMMIT:
            return False
        return any(self._membership.rank_slots[rank].holdings.steps < plan.steps for rank in incident.rank_causes)


def _steps_lost(recovery: Recovery, plan: Plan) -> int:
    return max(0, recovery.steps_before - plan.steps) if recovery.incident.may_lose_steps else 0


def _is_settled(slot: RankSlot) -> bool:
    return bool(slot.protection and slot.protection.settled)
