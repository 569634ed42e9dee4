"""What the passing of time reveals: progress, hangs, and a replacement that does not come."""

from samestep._core import endings, losses, nodes, watch
from samestep._core.effects import Record, Send
from samestep._core.job import Ending, Job
from samestep._core.recovery import Recovery, Stage
from samestep._core.roster import Worker
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.points import Holdings

PROGRESS_EVERY_S = 1.0


def on_pulse(job: Job, pulse: m.Pulse) -> None:
    roster = job.roster
    for sign in pulse.signs:
        if worker := roster.workers.get(sign.worker):
            if sign.vitals.ticks != worker.vitals.ticks:
                worker.progress_at = roster.now - sign.silent_s
            worker.vitals, worker.stopped, worker.has_pulsed = sign.vitals, sign.stopped, True
            worker.alive_at = max(worker.alive_at, roster.now - sign.silent_s)


def on_tick(job: Job) -> None:
    roster = job.roster
    holders = roster.holders()
    if holders and not (job.recovery or job.released or job.is_taking_over) and all(w.has_pulsed for w in holders):
        roster.has_committed |= any(worker.vitals.calls and worker.vitals.steps for worker in holders)
        # A replacement's last sign may still be of its rehearsal.
        if not roster.has_committed or all(worker.vitals.region != m.Region.SETUP for worker in holders):
            roster.step = min(worker.vitals.steps for worker in holders)
        job.has_trained |= all(w.vitals.region != m.Region.SETUP for w in holders) or not job.uses_samestep
        step, logged_at = job.progress
        if job.has_trained and roster.step != step and roster.now - logged_at >= PROGRESS_EVERY_S:
            job.progress = (roster.step, roster.now)
            roster.effects.append(Record(events.Progress(roster.step)))
    if job.unready is not None:
        if roster.missing and roster.now - job.unready_since > roster.settings.spare_timeout_s:
            nodes.give_up(job)
    elif job.released:
        limit_s = watch.Patience(roster.settings.hang_timeout_s, 0.0).frozen_s()
        for worker in [worker for worker in holders if worker.stopped and roster.now - worker.alive_at > limit_s]:
            roster.effects.append(Send(worker.node, m.Kill(worker.name)))  # its script is over, and it can't exit
    elif job.uses_samestep:
        if not roster.missing:
            _watch(job)
        recovery = job.recovery
        if recovery and not job.ending and roster.now - recovery.noticed_at > roster.settings.spare_timeout_s:
            _on_spare_timeout(job, recovery)


def _watch(job: Job) -> None:
    roster, recovery, settings = job.roster, job.recovery, job.roster.settings
    workers, holders = list(roster.workers.values()), roster.holders()
    longest_step_s = max((worker.vitals.longest_step_s for worker in workers), default=0.0)
    patience = watch.Patience(settings.hang_timeout_s, longest_step_s)
    at_most_s = settings.shutdown_timeout_s / 3 if job.ending else float("inf")
    limit = watch.Limit(patience, [seat.deaths for seat in roster.seats], at_most_s)
    # While a node is quiet, time stands still for the watch: its ranks' silence is not theirs.
    now = min((roster.nodes[worker.node].heard_at for worker in workers if worker.node in roster.nodes), default=0.0)
    hangs = watch.find_frozen(workers, len(roster.seats), patience, now)
    if recovery is None:
        hangs = hangs or _watch_training(job, holders, limit, now)
    elif recovery.stage in (Stage.HALTING, Stage.JOINING):
        late = [w for w in holders if w.rank in recovery.holding_up and not (w.vitals.connecting or w.stopped)]
        hangs = hangs or watch.find_stuck(late, max(job.quiet_since, recovery.asked_at), limit, now)
    for hang in hangs:
        if hang.worker.name in roster.workers:
            losses.lose(job, hang.worker, hang.cause, hang.since)


def _watch_training(job: Job, holders: list[Worker], limit: watch.Limit, now: float) -> list[watch.Hang]:
    roster = job.roster
    vitals = {worker.rank: worker.vitals for worker in holders}
    for seat in roster.seats:
        if seat.done and seat.holdings != Holdings():
            held = seat.holdings
            vitals[seat.rank] = m.Vitals(m.Region.FINISHED, held.committed + 1, held.steps)
    # Only once the same is seen for a while: heartbeats lag, and the message must say where every rank stands.
    reason = watch.find_disagreement(vitals)
    if reason != job.disagreement[0]:
        job.disagreement = (reason, now)
    elif reason and now - job.disagreement[1] > watch.SHORTEST_LIMIT_S:
        endings.begin_ending(job, Ending(1, reason))
        return []
    active = [w for w in holders if w.vitals.region not in (m.Region.HELD, m.Region.FINISHED)]
    if not active or any(worker.stopped for worker in holders):
        return []
    if any(worker.vitals.connecting for worker in active):
        job.quiet_since = now  # NCCL can take minutes in a large job, and has a time limit of its own
    quiet_since = max(job.quiet_since, *(worker.progress_at for worker in holders))
    idle = [worker for worker in active if not worker.vitals.waiting]
    if not idle:
        if len(watch.find_stuck(active, quiet_since, limit, now)) == len(active):
            if len({(v.calls, v.function, v.region) for v in vitals.values()}) > 1:
                endings.begin_ending(job, Ending(1, watch.diagnose(vitals)))
            else:
                losses.on_broken(job, "every rank waited and none made progress")
    elif len(idle) < len(active) or any(v.region == m.Region.HELD for v in vitals.values()):
        return watch.find_stuck(idle, quiet_since, limit, now)
    return []


def _on_spare_timeout(job: Job, recovery: Recovery) -> None:
    if recovery.kind == "planned":
        for worker in [seat.successor for seat in job.roster.seats if seat.successor]:
            if worker.name in job.roster.workers:
                losses.lose(job, worker, "not ready within --spare-timeout", job.roster.now)
    elif (job.roster.missing or any(s.worker is None for s in job.roster.seats)) and recovery.stage != Stage.LOADING:
        nodes.give_up(job)
