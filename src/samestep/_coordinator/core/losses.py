"""What follows when a worker exits or raises: a recovery, or the verdict that trying again is of no use."""

from samestep._coordinator.core import endings, hangs
from samestep._coordinator.core.job import Ending, JobModel
from samestep._coordinator.core.membership import Node, Onset, RankSlot, Worker
from samestep._coordinator.core.recovery import Recovery, Stage
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_exit

MOST_DEATHS_IN_A_STEP = 5
BROKEN = "a collective failed"


def on_exit(job: JobModel, node: Node, exited: m.Exited) -> None:
    membership = job.membership
    node.spares.pop(exited.worker, None)
    if worker := membership.workers.get(exited.worker):
        rank_slot = membership.rank_slots[worker.rank]
        if exited.holdings and rank_slot.worker is worker:
            rank_slot.holdings = exited.holdings
        if rank_slot.worker is worker and not job.recovery and (exited.status == 0 or worker.finished):
            membership.release(worker)
            rank_slot.done = True
            membership.step = max(membership.step, rank_slot.holdings.steps)
            if exited.status > 0:
                endings.end(
                    job, Ending(1, f"rank {rank_slot.rank} {name_exit(exited.status)} after its script had ended")
                )
        else:
            lose(job, worker, name_exit(exited.status), membership.now - exited.dying_s, has_exited=True)
    if (rank := membership.leaving.pop(exited.worker, None)) is not None:
        membership.rank_slots[rank].holdings = exited.holdings or membership.rank_slots[rank].holdings


def on_raised(job: JobModel, worker: Worker, raised: m.Raised) -> None:
    rank_slot = job.membership.rank_slots[worker.rank]
    is_move = worker not in (rank_slot.worker, rank_slot.successor) or (
        rank_slot.worker and rank_slot.successor is worker
    )
    if not is_move and not job.ending:
        _forgive_if_further(
            job, rank_slot, raised.committed if rank_slot.worker is worker else rank_slot.holdings.committed
        )
        if raised.kind == "misuse":
            source = job.recovery.loaded_from if job.recovery else ""
            who = f"can't resume from {source}" if source else f"rank {rank_slot.rank}"
            endings.begin_ending(job, Ending(1, f"{who}: {raised.summary}"))
        elif raised.kind == "bug" and rank_slot.first_traceback is not None:
            reason = f"rank {rank_slot.rank} raised again in a fresh process, so this is a bug in the script"
            endings.begin_ending(job, Ending(1, reason, traceback=rank_slot.first_traceback))
        elif raised.kind == "bug":
            rank_slot.first_traceback = raised.traceback
    if worker.name in job.membership.workers:
        lose(job, worker, raised.summary, job.membership.now, committed=raised.committed)


def _forgive_if_further(job: JobModel, rank_slot: RankSlot, committed: int) -> None:
    if committed > rank_slot.troubled_after:
        rank_slot.troubled_after, rank_slot.deaths, rank_slot.first_traceback = committed, 0, None


def lose(
    job: JobModel, worker: Worker, cause: str, since: float, has_exited: bool = False, committed: int | None = None
) -> None:
    membership, rank_slot = job.membership, job.membership.rank_slots[worker.rank]
    was_holder, move = rank_slot.worker is worker, job.moves.of(worker)
    if has_exited:
        membership.release(worker)
    else:
        membership.kill(worker)
    if move and not was_holder and rank_slot.worker:
        job.fail_move(move, f"its spare failed ({cause}); the job trains on")
        return
    if not job.uses_samestep:
        endings.restart(job, f"rank {rank_slot.rank} {cause}")
        return
    if committed is None:
        committed = max(rank_slot.holdings.committed, worker.activity.calls - 1 if was_holder else -1)
    _forgive_if_further(job, rank_slot, committed)
    rank_slot.deaths += 1
    recovery = job.recovery = job.recovery or job.new_recovery()
    if recovery.kind == "planned" or rank_slot.rank not in recovery.causes:
        recovery.causes[rank_slot.rank] = cause
    recovery.kind, recovery.began_at = "unplanned", min(recovery.began_at, since)
    if was_holder and since < membership.now and not has_exited:  # an exit is its agent's to stamp
        note_onset(job, membership.node_of(rank_slot.rank), f"was {cause}", since, rank_slot.rank)
    if was_holder:
        job.moves.call_off(recovery, rank_slot.rank)
        recovery.causes[rank_slot.rank] = recovery.causes.get(rank_slot.rank, cause)
    if rank_slot.deaths >= MOST_DEATHS_IN_A_STEP and not job.ending:
        places = hangs.whereabouts({w.rank: w.activity for w in [*membership.holders(), worker]})
        reason = f"rank {rank_slot.rank} died {rank_slot.deaths} times running in one step, last {cause} ({places})"
        endings.begin_ending(job, Ending(1, reason, traceback=rank_slot.first_traceback or ""))
    recovery.halt()


def note_onset(job: JobModel, node: Node, text: str, since: float, rank: int | None = None) -> None:
    job.membership.onsets.append(Onset(job.incidents + 1, node.name, rank, text, since))


def on_failed_copy(job: JobModel, recovery: Recovery, worker: Worker, error: str) -> None:
    if recovery.handover and (move := job.moves.of(worker)):
        job.fail_move(move, f"{error}; the job trains on")
    else:
        recovery.halt()


def on_broken(job: JobModel, error: str) -> None:
    """Usually the first news of a death, whose exit joins this incident. If not, new groups may be enough."""
    if job.recovery and job.recovery.stage != Stage.JOINING:
        return
    job.recovery = job.recovery or job.new_recovery()
    job.recovery.job_cause = f"{BROKEN} ({error})"
    job.recovery.halt()
