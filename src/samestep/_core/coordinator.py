"""The one place that decides who holds which rank: a message and the time go in, effects come out."""

from samestep._core import (
    accounts,
    care,
    departures,
    endings,
    joining,
    links,
    losses,
    nodes,
    requests,
    stragglers,
    twins,
    vigil,
    watch,
)
from samestep._core.effects import Effect, Record
from samestep._core.job import Ending, Job, Succession
from samestep._core.recovery import Halted, Handover, Over, ReadyToSave, Recovery
from samestep._core.resume import Plan
from samestep._core.roster import Node, Roster, Seat, Spare, Worker
from samestep._core.transplants import Transplants
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ledger
from samestep._protocol.points import Phase
from samestep._protocol.settings import History

MOST_REGROUPS_IN_A_STEP = 3
SUSPENDED_AFTER_S = 2.0


class Coordinator:
    def __init__(self, roster: Roster, history: History, succession: Succession | None = None) -> None:
        self.job = Job(roster, history, succession)
        if roster.settings.is_transparent:
            self.job.moves = Transplants(roster, self.job.record)

    def from_agent(self, node: str, message: m.FromAgent, now: float) -> list[Effect]:
        self._set_time(now)
        if self.job.ended or self.job.has_left:
            if isinstance(message, m.Join):
                endings.tell_end(self.job, node)
        elif isinstance(message, m.Join):
            joining.on_join(self.job, message)
            self._advance()
        elif sender := self.job.roster.nodes.get(node):
            self._dispatch(sender, message)
            if not isinstance(message, m.Pulse):
                self._advance()
        return self._take_effects()

    def from_client(self, client: int, request: m.Request, now: float) -> list[Effect]:
        self._set_time(now)
        requests.answer(self.job, client, request)
        self._advance()
        return self._take_effects()

    def tick(self, now: float) -> list[Effect]:
        """Once in each pulse. All work that grows with the job is here, and not behind each message."""
        self._set_time(now)
        for look in (departures.watch, nodes.watch, links.watch, vigil.on_tick, stragglers.watch, care.watch):
            if not (self.job.ended or self.job.has_left):
                look(self.job)
        self._advance()
        return self._take_effects()

    def on_closed(self, node: str, now: float) -> None:
        if closed := self.job.roster.nodes.get(node):
            closed.gone_at = now

    def on_persisted(self, version: int, now: float) -> list[Effect]:
        self._set_time(now)
        self.job.roster.persisted = max(self.job.roster.persisted, version)
        self._advance()
        return self._take_effects()

    def ledger(self) -> Ledger | None:
        job, roster = self.job, self.job.roster
        if not roster.placement:
            return job.succession.ledger if job.succession else None
        return Ledger(
            placement=roster.placement,
            home=roster.home,
            entropy=roster.entropy,
            attempt=roster.attempt,
            incidents=job.incidents,
            step=roster.step,
            has_committed=roster.has_committed,
            path=roster.path,
            gate=job.gate,
            strikes=dict(job.strikes),
        )

    def is_weak(self) -> bool:
        return nodes.is_weak(self.job)

    def _set_time(self, now: float) -> None:
        roster = self.job.roster
        if now - roster.now > SUSPENDED_AFTER_S + roster.pace.pulse_s:
            # We were not running ourselves, so the silence is no one's fault.
            self.job.quiet_since = now
            for worker in roster.workers.values():
                worker.alive_at = now
            for node in {*roster.nodes.values(), *roster.groups}:
                node.heard_at += now - roster.now
        roster.now = now

    def _take_effects(self) -> list[Effect]:
        effects, self.job.roster.effects = self.job.roster.effects, []
        return effects

    def _dispatch(self, node: Node, message: m.FromAgent) -> None:
        job, roster = self.job, self.job.roster
        match message:
            case m.Pulse():
                links.on_pulse(job, node, message.hosts)
                nodes.on_heard(job, node)
                vigil.on_pulse(job, message)
            case m.Relayed() if worker := roster.workers.get(message.worker):
                worker.progress_at = worker.alive_at = roster.now
                self._on_report(worker, message.report)
            case m.Started() if worker := roster.workers.get(message.worker):
                worker.pid = message.pid
                if job.gate is not None:
                    roster.tell([worker], m.Gate(job.gate))
                if worker.start == m.Start.FIRST:
                    roster.effects.append(Record(events.Seated(worker.rank, node.name, message.pid)))
            case m.SpareSeen() if message.worker not in roster.workers:
                node.spares[message.worker] = Spare(message.worker, message.pid, message.ready)
            case m.Exited():
                losses.on_exit(job, node, message)
            case m.Imports():
                joining.on_imports(job, message)
            case m.Ready() if job.unready and message.attempt == roster.attempt:
                job.unready.discard(node.id)
            case m.Adopted() if not job.moves.on_adopted(node, message) and job.recovery:
                job.recovery.on_adopted(message)
            case m.Outage():
                links.on_outage(job, node, message)
            case m.Health():
                care.on_health(job, node, message)
            case m.Signalled():
                nodes.on_signal(job, node, message.signal)
            case m.Recalled():
                departures.on_recalled(job, node, message)
            case m.Saved():
                if (request := job.snapshots.on_saved(message)) and not request.from_snapshot:
                    endings.end_after_saving(job, request.steps, message)
            case m.Loaded():
                endings.on_loaded(job, message)

    def _on_report(self, worker: Worker, report: m.Report) -> None:
        roster, recovery = self.job.roster, self.job.recovery
        match report:
            case _ if isinstance(self.job.moves, Transplants):
                self.job.moves.on_report(worker, report)
            case m.UsesSamestep(after_all=False):
                worker.is_member = False
                self.job.uses_samestep = any(other.is_member for other in roster.workers.values())
            case m.UsesSamestep():
                self.job.told_protection &= self.job.uses_samestep  # its main file showed no sign of that
                self.job.uses_samestep = worker.is_member = True
            case m.Protection():
                self._on_protection(worker, report)
            case m.Broken() if report.generation == roster.generation and not self.job.released:
                if recovery and roster.seats[worker.rank].successor is worker:
                    losses.on_failed_copy(self.job, recovery, worker, report.error)
                else:
                    losses.on_broken(self.job, report.error)
            case m.Halted() if recovery and roster.seats[worker.rank].worker is worker:
                recovery.on_halted(worker, report.generation)
            case m.Parked() if recovery:
                recovery.on_parked(worker, report)
            case m.Objected():
                twins.on_objected(self.job, report.call)
            case m.Worked():
                worker.worked = report
            case m.Prepared():
                worker.prepared = True
                if recovery and roster.seats[worker.rank].successor is worker:
                    recovery.on_prepared(worker)
            case m.Restored() if recovery and roster.seats[worker.rank].successor is worker:
                self._on_restored(worker, report, recovery)
            case m.Running() if recovery:
                recovery.on_running(worker, report.generation)
            case m.Spilled() if recovery:
                recovery.on_spilled(worker, report.holdings)
            case m.AtEdge():
                worker.edge, worker.paused, self.job.edge_at = report.call, report.paused, roster.now
            case m.Snapshotted():
                self.job.snapshots.on_snapshotted(worker.rank, report)
            case m.Finished():
                worker.finished = True
                roster.step = report.steps
            case m.Raised():
                losses.on_raised(self.job, worker, report)
            case m.WantsMove():
                self.job.moves.wishers.add(worker)
            case m.Remark(inexact=True):
                self.job.note_inexact(worker, report.text)
            case m.Remark():
                self.job.say_once(report.text)

    def _on_protection(self, worker: Worker, report: m.Protection) -> None:
        seat = self.job.roster.seats[worker.rank]
        seat.protection = report
        if report.gap:
            self.job.say_once(f"warning: {report.gap}")
        elif not self.job.told_protection and self.job.roster.every("settled", _is_settled):
            self.job.tell_protection(accounts.describe_protection(self.job.roster))

    def _on_restored(self, worker: Worker, report: m.Restored, recovery: Recovery) -> None:
        recovery.copied_bytes += report.copied_bytes
        recovery.copy_s = max(recovery.copy_s, report.copy_s)
        recovery.on_restored(worker)

    def _advance(self) -> None:
        job, roster = self.job, self.job.roster
        if not (roster.seats or job.ended):
            joining.gather(job)
        if job.recovery and not (job.ended or job.has_left):
            match job.recovery.advance():
                case Halted():
                    twins.review(job, job.recovery)
                    self._advance()
                    return
                case Over(plan):
                    self._on_recovered(job.recovery, plan)
                case ReadyToSave(plan):
                    endings.save_and_end(job, plan)
        if job.recovery or job.ended or job.has_left or roster.missing or not roster.seats:
            return
        if job.unready is not None:
            if not job.unready and roster.persisted == roster.version:
                job.unready = None
                for seat in roster.seats:
                    seat.worker = roster.launch(seat, m.Start.FIRST)
        elif roster.every("done", lambda seat: seat.done):
            endings.end(job, None)
        elif job.released:
            pass
        elif roster.every("finished", lambda seat: seat.done or (seat.worker and seat.worker.finished)):
            job.released = True
            job.moves.fail_all("the job finished first")
            roster.tell_holders(m.Release())
        else:
            job.snapshots.advance()
            self._advance_moves()

    def _advance_moves(self) -> None:
        job, roster = self.job, self.job.roster
        edge = roster.seats[0].worker.edge if roster.seats[0].worker else None
        at_edge = edge is not None and roster.every("edge", lambda seat: seat.worker and seat.worker.edge == edge)
        if move := job.moves.advance(at_edge):
            began_at = roster.now if job.gate is not None and roster.step >= job.gate else job.edge_at
            job.recovery = Recovery(roster, "planned", began_at, began_at, dict.fromkeys(move.ranks, move.cause))
            job.recovery.stops_first = move.stops_first
            if move.target:
                job.recovery.handover = Handover(roster.group_of(move.ranks[0]), move.target)
                roster.unbuilt[job.recovery.handover.group] = None
            job.recovery.halt()
        elif at_edge and not any(move.is_prepared for move in job.moves.queue):
            # They paused for a move that has been called off.
            paused = [worker for worker in roster.holders() if worker.paused]
            for worker in paused:
                worker.edge, worker.paused = None, False
            roster.tell(paused, m.Unpause())

    def _on_recovered(self, recovery: Recovery, plan: Plan) -> None:
        roster = self.job.roster
        self.job.recovery, self.job.quiet_since, roster.step = None, roster.now, plan.steps
        steps_lost = max(0, recovery.steps_before - plan.steps) if recovery.rung == "disk" else 0
        if recovery.rung == "disk" and not recovery.causes:
            roster.notice(f"resumed from the checkpoint of step {plan.steps}")
            if not steps_lost:
                return
        elif not recovery.causes:
            if recovery.kind == "planned":
                return  # a move that failed half way
            step, count = self.job.regroups
            self.job.regroups = (plan.steps, count + 1 if step == plan.steps else 1)
            if self.job.regroups[1] >= MOST_REGROUPS_IN_A_STEP:
                places = watch.whereabouts({worker.rank: worker.vitals for worker in roster.holders()})
                endings.begin_ending(self.job, Ending(1, f"{recovery.job_cause} again with new groups: {places}"))
        # A rank that died after its commit was still in the step before the one that the job goes on with.
        in_tail = recovery.kind == "unplanned" and any(
            roster.seats[r].holdings.steps < plan.steps for r in recovery.causes
        )
        step = plan.steps + steps_lost - (in_tail and plan.point.phase == Phase.COMMIT and recovery.rung != "disk")
        self.job.moves.on_recovered(self.job.record(recovery, step, steps_lost))
        for worker in roster.holders():
            if worker.start != m.Start.FIRST and not worker.incident:
                worker.incident = self.job.incidents
                for text in worker.remarks:
                    self.job.note_inexact(worker, text)
        for rank, doubt in recovery.mended.items():
            if doubt:
                self.job.record_inexact(self.job.incidents, rank, doubt)


def _is_settled(seat: Seat) -> bool:
    return bool(seat.protection and seat.protection.settled)
