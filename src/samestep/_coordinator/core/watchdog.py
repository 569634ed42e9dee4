"""What the passing of time reveals: progress, hangs, and a replacement that does not come."""

from samestep._coordinator.core import endings, hangs, losses, nodes
from samestep._coordinator.core.effects import Record, Send
from samestep._coordinator.core.job import Ending, JobModel
from samestep._coordinator.core.membership import Worker
from samestep._coordinator.core.recovery import Recovery, Stage
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.points import Holdings

PROGRESS_EVERY_S = 1.0


def on_heartbeat(job: JobModel, heartbeat: m.Heartbeat) -> None:
    membership = job.membership
    for sign in heartbeat.signs:
        if worker := membership.workers.get(sign.worker):
            if sign.activity.ticks != worker.activity.ticks:
                worker.progress_at = membership.now - sign.silent_s
            worker.activity, worker.stopped, worker.has_pulsed = sign.activity, sign.stopped, True
            worker.alive_at = max(worker.alive_at, membership.now - sign.silent_s)


def on_tick(job: JobModel) -> None:
    membership = job.membership
    holders = membership.holders()
    if holders and not (job.recovery or job.released or job.is_taking_over) and all(w.has_pulsed for w in holders):
        membership.has_committed |= any(worker.activity.calls and worker.activity.steps for worker in holders)
        # A replacement's last sign may still be of its warm-up.
        if not membership.has_committed or all(worker.activity.region != m.Region.SETUP for worker in holders):
            membership.step = min(worker.activity.steps for worker in holders)
        job.has_trained |= all(w.activity.region != m.Region.SETUP for w in holders) or not job.uses_samestep
        step, logged_at = job.progress
        if job.has_trained and membership.step != step and membership.now - logged_at >= PROGRESS_EVERY_S:
            job.progress = (membership.step, membership.now)
            membership.effects.append(Record(events.Progress(membership.step)))
    if job.unready is not None:
        if membership.missing and membership.now - job.unready_since > membership.settings.spare_timeout_s:
            nodes.give_up(job)
    elif job.released:
        limit_s = hangs.Patience(membership.settings.hang_timeout_s, 0.0).frozen_s()
        for worker in [worker for worker in holders if worker.stopped and membership.now - worker.alive_at > limit_s]:
            membership.effects.append(Send(worker.node, m.Kill(worker.name)))  # its script is over, and it can't exit
    elif job.uses_samestep:
        if not membership.missing:
            _watch(job)
        recovery = job.recovery
        if recovery and not job.ending and membership.now - recovery.noticed_at > membership.settings.spare_timeout_s:
            _on_spare_timeout(job, recovery)


def _watch(job: JobModel) -> None:
    membership, recovery, settings = job.membership, job.recovery, job.membership.settings
    workers, holders = list(membership.workers.values()), membership.holders()
    longest_step_s = max((worker.activity.longest_step_s for worker in workers), default=0.0)
    patience = hangs.Patience(settings.hang_timeout_s, longest_step_s)
    at_most_s = settings.shutdown_timeout_s / 3 if job.ending else float("inf")
    limit = hangs.Limit(patience, [rank_slot.deaths for rank_slot in membership.rank_slots], at_most_s)
    # While a node is quiet, time stands still for the watch: its ranks' silence is not theirs.
    now = min(
        (membership.nodes[worker.node].heard_at for worker in workers if worker.node in membership.nodes), default=0.0
    )
    found = hangs.find_frozen(workers, len(membership.rank_slots), patience, now)
    if recovery is None:
        found = found or _watch_training(job, holders, limit, now)
    elif recovery.stage in (Stage.HALTING, Stage.JOINING):
        late = [w for w in holders if w.rank in recovery.holding_up and not (w.activity.connecting or w.stopped)]
        found = found or hangs.find_stuck(late, max(job.quiet_since, recovery.asked_at), limit, now)
    for hang in found:
        if hang.worker.name in membership.workers:
            losses.lose(job, hang.worker, hang.cause, hang.since)


def _watch_training(job: JobModel, holders: list[Worker], limit: hangs.Limit, now: float) -> list[hangs.Hang]:
    membership = job.membership
    activity = {worker.rank: worker.activity for worker in holders}
    for rank_slot in membership.rank_slots:
        if rank_slot.done and rank_slot.holdings != Holdings():
            held = rank_slot.holdings
            activity[rank_slot.rank] = m.Activity(m.Region.FINISHED, held.committed + 1, held.steps)
    # Only once the same is seen for a while: heartbeats lag, and the message must say where every rank stands.
    reason = hangs.find_disagreement(activity)
    if reason != job.disagreement[0]:
        job.disagreement = (reason, now)
    elif reason and now - job.disagreement[1] > hangs.SHORTEST_LIMIT_S:
        endings.begin_ending(job, Ending(1, reason))
        return []
    active = [w for w in holders if w.activity.region not in (m.Region.HELD, m.Region.FINISHED)]
    if not active or any(worker.stopped for worker in holders):
        return []
    if any(worker.activity.connecting for worker in active):
        job.quiet_since = now  # NCCL can take minutes in a large job, and has a time limit of its own
    quiet_since = max(job.quiet_since, *(worker.progress_at for worker in holders))
    idle = [worker for worker in active if not worker.activity.waiting]
    if not idle:
        if len(hangs.find_stuck(active, quiet_since, limit, now)) == len(active):
            if len({(v.calls, v.function, v.region) for v in activity.values()}) > 1:
                endings.begin_ending(job, Ending(1, hangs.diagnose(activity)))
            else:
                losses.on_broken(job, "every rank waited and none made progress")
    elif len(idle) < len(active) or any(v.region == m.Region.HELD for v in activity.values()):
        return hangs.find_stuck(idle, quiet_since, limit, now)
    return []


def _on_spare_timeout(job: JobModel, recovery: Recovery) -> None:
    if recovery.kind == "planned":
        for worker in [rank_slot.successor for rank_slot in job.membership.rank_slots if rank_slot.successor]:
            if worker.name in job.membership.workers:
                losses.lose(job, worker, "not ready within --spare-timeout", job.membership.now)
    elif (
        job.membership.missing or any(s.worker is None for s in job.membership.rank_slots)
    ) and recovery.stage != Stage.LOADING:
        nodes.give_up(job)
