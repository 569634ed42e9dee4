"""How a job ends or starts over, and what it saves first."""

import signal

from samestep._coordinator.core.effects import Broadcast, Record, Say, Send
from samestep._coordinator.core.job import UNPROTECTED, Ending, JobModel
from samestep._coordinator.core.membership import RankSlot
from samestep._coordinator.core.resume import NoPlan, Plan
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.points import START

EXIT_NO_SPARE = 75


def restart(job: JobModel, reason: str) -> None:
    """Starts the script again with no state of ours, which is what --max-restarts counts."""
    membership = job.membership
    if membership.attempt >= membership.settings.max_restarts:
        cure = "; --checkpoint-every guards against this" if job.uses_samestep else ""
        end(job, Ending(1, reason + cure, signal=signal.SIGTERM))
        return
    membership.attempt += 1
    membership.notice(
        f"{reason}; starting the script again ({membership.attempt} of {membership.settings.max_restarts})"
    )
    for worker in list(membership.workers.values()):
        membership.release(worker)
    if job.recovery:
        job.record(job.recovery, step=job.recovery.steps_before, steps_lost=job.recovery.steps_before)
    job.moves.fail_all("the script starts again")
    job.recovery, membership.step, membership.has_committed = None, 0, False
    membership.begin_generation()
    membership.rank_slots, membership.leaving, membership.unbuilt = (
        [RankSlot(rank_slot.rank) for rank_slot in membership.rank_slots],
        {},
        {},
    )
    job.unready, job.unready_since = {node.id for node in membership.groups}, membership.now
    membership.effects.append(Broadcast([node.id for node in membership.groups], m.NewAttempt(membership.attempt)))


def on_loaded(job: JobModel, loaded: m.Loaded) -> None:
    if job.recovery is None or loaded.generation != job.membership.generation:
        return
    if loaded.lost_a_node and not job.ending:
        job.recovery.halt(is_node_lost=True)
        return
    for refusal in loaded.refusals:
        job.membership.notice(refusal)
    if job.ending:
        end(job, job.ending)
    elif loaded.holdings:
        job.recovery.on_loaded(loaded.holdings)
        job.recovery.loaded_from = loaded.path
    elif job.recovery.causes or job.has_trained:
        restart(job, f"{job.recovery.why_not_live}, and there is no checkpoint")
    else:
        end(job, Ending(1, "no checkpoint in the run directory can be used; choose another --run-dir"))


def on_signal(job: JobModel, number: int) -> None:
    ending = Ending(1, f"stopped by {signal.Signals(number).name}", signal=number, is_incident=True)
    if job.ending and job.ending.signal:
        end(job, ending)  # asked twice: don't wait for the save
    elif (
        job.uses_samestep and not job.released and any(rank_slot.protection for rank_slot in job.membership.rank_slots)
    ):
        begin_ending(job, ending)
    else:
        end(job, ending)


def begin_ending(job: JobModel, ending: Ending) -> None:
    """Gathers the last committed step, to save it before the job ends."""
    if job.ending:
        return
    membership, job.ending = job.membership, ending
    job.moves.fail_all("the job is ending", job.recovery)
    for rank_slot in membership.rank_slots:
        if rank_slot.successor:
            membership.kill(rank_slot.successor)
    if job.recovery is None:
        job.recovery = job.new_recovery()
        job.recovery.kind, job.recovery.job_cause = "planned", ending.reason
    job.recovery.to_save = True
    job.recovery.halt()


def save_and_end(job: JobModel, plan: Plan | NoPlan) -> None:
    assert job.ending
    if isinstance(plan, NoPlan):
        job.membership.notice(f"the last step could not be saved: {plan.reason}")
        end(job, job.ending)
    elif plan.point == START or (job.recovery and job.recovery.loaded_from and not job.recovery.restored_at):
        end(job, job.ending)
    else:
        job.checkpoints.save(plan.point, plan.committed, plan.steps, is_background=False)


def end_after_saving(job: JobModel, steps: int, saved: m.Saved) -> None:
    assert job.ending and job.recovery
    job.membership.step = steps
    if saved.path:
        job.membership.notice(f"step {steps} is saved in {saved.path}; the same command and --run-dir go on from it")
        if job.ending.is_incident:
            job.recovery.recovery_level = "disk"
            job.record(job.recovery, steps, 0, say=False)
    else:
        job.membership.notice(f"step {steps} could not be saved: {saved.error}")
    end(job, job.ending)


def end(job: JobModel, ending: Ending | None) -> None:
    membership = job.membership
    job.ending, job.ended = ending, True
    job.moves.fail_all("the job has ended")
    if ending is None:
        if (
            not any(rank_slot.protection for rank_slot in membership.rank_slots)
            and not membership.settings.is_transparent
        ):
            job.tell_protection(UNPROTECTED)
        membership.effects.append(Record(events.RunEnded("finished", 0, membership.step)))
    else:
        text = f"{ending.reason}:\n{ending.traceback.rstrip()}" if ending.traceback else ending.reason
        membership.effects += [Say(text), Record(events.RunEnded("failed", ending.status, membership.step, text))]
    for node in membership.nodes:
        tell_end(job, node)


def tell_end(job: JobModel, node: str) -> None:
    ending = job.ending or Ending(0, "")
    if job.ended:
        reason = "" if node == job.membership.home else ending.reason
        is_final = not ending.is_incident and ending.status != EXIT_NO_SPARE
        job.membership.effects.append(Send(node, m.Shutdown(ending.status, ending.signal, reason, is_final)))
