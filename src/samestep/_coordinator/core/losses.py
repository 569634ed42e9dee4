"""What follows when a worker exits or raises: a recovery, or the end of the job if trying again is of no use."""

from samestep._coordinator.core import endings, hangs, wording
from samestep._coordinator.core.causes import Ending, JobCause, RankCause, WorkerExited, WorkerRaised
from samestep._coordinator.core.crash_loops import SHORT_LIFE_STEPS
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.recovery import Recovery, Stage
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_exit

MOST_DEATHS_IN_A_STEP = 5


def on_exit(job: JobModel, node: Node, exited: m.Exited) -> None:
    membership = job.membership
    node.on_process_exited(exited.worker)
    worker = membership.workers.get(exited.worker)
    rank = worker.rank if worker else membership.leaving.get(exited.worker)
    if rank is not None:
        membership.rank_slots[rank].short_lives.on_last_words(exited.last_words)
    if worker:
        slot = membership.rank_slots[worker.rank]
        if exited.holdings and slot.worker is worker:
            slot.on_holdings(exited.holdings)
        if slot.worker is worker and not job.recovery and (exited.status == 0 or worker.is_finished):
            _on_exit_after_script(job, worker, slot, exited.status)
        else:
            lose(job, worker, WorkerExited(exited.status, exited.is_out_of_memory), membership.now - exited.dying_s)
    membership.on_exited(exited)


def _on_exit_after_script(job: JobModel, worker: Worker, slot: RankSlot, status: int) -> None:
    job.membership.release(worker)
    slot.finish()
    job.membership.on_rank_ended_at(slot.holdings.steps)
    if status > 0:
        endings.end(job, Ending(1, f"rank {slot.rank} {name_exit(status)} after its script had ended"))


def on_raised(job: JobModel, worker: Worker, raised: m.Raised) -> None:
    slot = job.membership.rank_slots[worker.rank]
    is_needed = slot.worker is worker or (slot.worker is None and slot.successor is worker)  # and no move's spare
    if is_needed and not job.ending:
        slot.forget_failures_before(raised.committed if slot.worker is worker else slot.holdings.committed)
        if raised.kind == "misuse":
            source = job.recovery.loaded_from if job.recovery else ""
            who = f"can't resume from {source}" if source else f"rank {slot.rank}"
            job.begin_ending(Ending(1, f"{who}: {raised.summary}"))
        elif raised.kind == "bug" and slot.first_traceback is not None:
            reason = f"rank {slot.rank} raised again in a fresh process, so this is a bug in the script"
            job.begin_ending(Ending(1, reason, traceback=slot.first_traceback))
        elif raised.kind == "bug":
            slot.on_first_exception(raised.traceback)
    if worker.name in job.membership.workers:
        slot.short_lives.on_last_words(raised.traceback)
        lose(
            job,
            worker,
            WorkerRaised(raised.summary, raised.kind == "unfit"),
            job.membership.now,
            committed=raised.committed,
        )


def lose(job: JobModel, worker: Worker, cause: RankCause, since: float, committed: int | None = None) -> None:
    """Gives up on a worker that has failed since that time. `committed` is its last commit, if it has said."""
    membership = job.membership
    slot = membership.rank_slots[worker.rank]
    was_holder = slot.worker is worker
    has_exited = isinstance(cause, WorkerExited)
    text = wording.describe_rank_cause(cause)
    move = job.moves.of(worker)
    if has_exited:
        membership.release(worker)
    else:
        membership.kill(worker)
    if move and not was_holder and slot.worker:
        job.fail_move(move, f"its spare failed ({text}); the job trains on")
        return
    if not job.uses_samestep:
        endings.restart(job, f"rank {slot.rank} {text}")
        return
    if committed is None:
        committed = max(slot.holdings.committed, worker.activity.calls - 1 if was_holder else -1)
    slot.on_death(committed)
    slot.short_lives.on_death(cause, _steps_lived(worker, slot))
    recovery = job.open_recovery()
    recovery.incident.on_worker_lost(slot.rank, cause, since)
    if was_holder:
        if since < membership.now and not has_exited:  # the time of an exit comes from its agent
            job.note_silent_fault(membership.node_of(slot.rank), f"was {text}", since, slot.rank)
        job.moves.call_off(recovery, slot.rank)
        recovery.incident.blame_unless_explained(slot.rank, cause)  # a move that was called off took its cause along
    if slot.deaths >= MOST_DEATHS_IN_A_STEP and not job.ending:
        where = hangs.describe_workers([*membership.holders(), worker])
        reason = f"rank {slot.rank} died {slot.deaths} times in a row in one step, last {text} ({where})"
        job.begin_ending(Ending(1, reason, traceback=slot.first_traceback or slot.short_lives.last_words))
    elif slot.short_lives.is_crash_loop and not job.ending:
        job.begin_ending(Ending(1, _describe_crash_loop(slot, cause), traceback=slot.short_lives.last_words))
    recovery.halt()


def _steps_lived(worker: Worker, slot: RankSlot) -> int | None:
    if worker.start == m.Start.FIRST or (worker.incident is not None and worker.joined_at_step is None):
        return None  # it is no replacement, or it joined under an earlier coordinator
    if worker.joined_at_step is None:
        return 0
    return max(worker.activity.steps, slot.holdings.steps) - worker.joined_at_step


def _describe_crash_loop(slot: RankSlot, cause: RankCause) -> str:
    last = wording.describe_rank_cause(cause)
    if isinstance(cause, WorkerExited) and cause.is_out_of_memory:
        last += " when memory had run out"
    return (
        f"rank {slot.rank} is in a crash loop: {slot.short_lives.count} of its replacements in a row died within "
        f"{SHORT_LIFE_STEPS} steps of joining, the last {last}"
    )


def on_failed_copy(job: JobModel, recovery: Recovery, successor: Worker, error: str) -> None:
    job.membership.transfers.on_broken(job.membership.now)
    move = job.moves.of(successor)
    if move and recovery.handover:
        job.fail_move(move, f"{error}; the job trains on")
    else:
        recovery.halt()


def on_collective_broke(job: JobModel, cause: JobCause) -> Recovery:
    """Usually the first news of a death, whose exit joins this incident. If not, new groups may be enough."""
    if job.recovery and job.recovery.stage != Stage.JOINING:
        return job.recovery
    recovery = job.open_recovery()
    recovery.incident.on_collective_broke(cause)
    recovery.halt()
    return recovery
