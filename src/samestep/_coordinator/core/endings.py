"""How a job ends or starts over, and what it saves first."""

import signal

from samestep._coordinator.core import wording
from samestep._coordinator.core.causes import Ending, JobCause
from samestep._coordinator.core.checkpoints import FinalSave
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.resume import NoPlan, Plan
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.exactness import describe_result
from samestep._protocol.points import START

EXIT_NO_SPARE = 75


def restart(job: JobModel, reason: str) -> None:
    """Starts the script again from scratch, which is what --max-restarts counts."""
    membership = job.membership
    most = membership.settings.max_restarts
    if membership.attempt >= most:
        cure = "; --checkpoint-every guards against this" if job.uses_samestep else ""
        end(job, Ending(1, reason + cure, signal=signal.SIGTERM))
    else:
        membership.notice(f"{reason}; starting the script again ({membership.attempt + 1} of {most})")
        job.restart_script()


def on_loaded(job: JobModel, loaded: m.Loaded) -> None:
    recovery = job.recovery
    if recovery is None or loaded.generation != job.membership.generation:
        return
    if loaded.lost_a_node and not job.ending:
        recovery.halt(is_node_lost=True)
        return
    for refusal in loaded.refusals:
        job.membership.notice(refusal)
    if job.ending:
        end(job, job.ending)
    elif loaded.holdings:
        recovery.on_loaded(loaded.holdings, loaded.path)
        if loaded.is_from_backup:
            recovery.incident.on_periodic_backups_loaded()
        else:
            job.exactness.on_loaded(loaded.path, loaded.exactness, job.incidents)
    elif loaded.is_unreadable:
        end(job, Ending(1, "the job can't go on without its checkpoint; run the same command once that can be read"))
    elif recovery.incident.rank_causes or job.has_trained:
        restart(job, f"{wording.describe_obstacle(recovery.incident.why_not_live)}, and there is no checkpoint")
    else:
        has_own_place = job.membership.settings.checkpoint_dir
        where = "checkpoint directory" if has_own_place else "run directory"
        flag = "--checkpoint-dir" if has_own_place else "--run-dir"
        end(job, Ending(1, f"no checkpoint in the {where} can be used; choose another {flag}"))


def stop_for_signal(job: JobModel, number: int) -> None:
    ending = Ending(1, f"stopped by {signal.Signals(number).name}", signal=number, is_incident=True)
    if job.ending and job.ending.signal:
        end(job, ending)  # asked twice: don't wait for the save
    elif job.uses_samestep and not job.is_released and _has_protected_a_rank(job):
        job.begin_ending(ending)
    else:
        end(job, ending)


def stop_for_lack_of_spares(job: JobModel, cause: JobCause | None = None) -> None:
    reason = f"no spare was ready within {job.membership.settings.spare_timeout_s:g} s"
    if cause:
        reason += f", and {wording.describe_job_cause(cause)}"
    ending = Ending(EXIT_NO_SPARE, reason, is_incident=True)
    if job.is_launching:
        end(job, ending)
    else:
        job.begin_ending(ending)


def save_and_end(job: JobModel, plan: Plan | NoPlan, donors: tuple[m.Donor, ...]) -> None:
    assert job.ending and job.recovery
    final = job.checkpoints.final
    is_on_disk = job.recovery.loaded_from and not job.recovery.incident.restored_at  # no step since it was loaded
    if isinstance(plan, NoPlan) and final and final.path:
        _end_after_saving(job, final)
    elif isinstance(plan, NoPlan):
        job.membership.notice(f"the last step could not be saved: {wording.describe_obstacle(plan.obstacle)}")
        end(job, job.ending)
    elif plan.point == START or is_on_disk:
        end(job, job.ending)
    else:
        job.checkpoints.save_finally(plan.point, plan.committed, plan.steps, donors)


def watch_saves(job: JobModel) -> None:
    missed = job.checkpoints.watch(is_training=job.has_trained and not (job.ending or job.is_released))
    if missed:
        on_saved(job, missed)
    final = job.checkpoints.final
    if final and job.recovery and final.take_retry(job.membership.now):
        job.recovery.save_again()


def on_saved(job: JobModel, saved: m.Saved) -> None:
    request = job.checkpoints.on_saved(saved)
    final = job.checkpoints.final
    if job.recovery:
        job.recovery.on_saved(saved.ticket)
    if request is None or final is None or request.is_background:
        return
    if final.retry_at is None:
        _end_after_saving(job, final)
    elif saved.path:
        left_s = final.deadline - job.membership.now
        job.membership.notice(
            f"step {final.steps} is saved in {saved.path} for now; "
            f"trying the checkpoint directory for {left_s:.0f} s more"
        )
    else:
        job.say_once(f"warning: a try to save step {final.steps} failed ({saved.error}); trying again")


def _end_after_saving(job: JobModel, final: FinalSave) -> None:
    assert job.ending and job.recovery
    membership = job.membership
    membership.on_step(final.steps)
    if not final.path:
        membership.notice(f"step {final.steps} could not be saved: {final.error}")
    elif final.is_temporary:
        node = membership.nodes[membership.coordinator_id].name
        membership.notice(
            f"step {final.steps} is saved in {final.path}, a temporary folder on node {node}, because the checkpoint "
            f"directory failed ({final.error}). Once that works, the same command and --run-dir go on from it, if the "
            f"job includes that node. Or copy it to any folder, and give that folder as --checkpoint-dir."
        )
    else:
        membership.notice(f"step {final.steps} is saved in {final.path}; the same command and --run-dir go on from it")
    if final.path and (job.ending.is_incident or (job.ending.is_refusal and job.recovery.incident.rank_causes)):
        job.recovery.incident.fall_back_to("disk")
        job.record_incident(job.recovery.incident, final.steps, 0, say=False)
    end(job, job.ending)


def end(job: JobModel, ending: Ending | None) -> None:
    """Ends the job at once. With no `ending`, its script has finished."""
    membership = job.membership
    if job.recovery and job.recovery.has_let_ranks_go and job.waiting_notes:
        job.record_unfinished_recovery()
    job.on_ended(ending)
    if ending is None:
        if not (_has_protected_a_rank(job) or membership.settings.is_transparent):
            job.announce_protection(wording.UNPROTECTED)
        membership.record(events.RunEnded("finished", 0, membership.step, outcome="finished"))
    else:
        text = f"{ending.reason}:\n{ending.traceback.rstrip()}" if ending.traceback else ending.reason
        if not ending.is_refusal:  # that is the last line
            membership.say(text)
        membership.record(
            events.RunEnded("failed", ending.status, membership.step, text, outcome(job), open_pause(job))
        )
    for node_id in membership.nodes:
        tell_end(job, node_id)


def outcome(job: JobModel) -> events.RunOutcome:
    """How the job has ended, or is about to."""
    ending = job.ending
    if ending is None:
        return "finished"
    if ending.is_refusal:
        return "refused"
    if ending.signal and ending.is_incident:
        return "stopped"
    could_not_elect = job.takeover is not None and job.takeover.job_record is None
    return "timed_out" if ending.status == EXIT_NO_SPARE and not could_not_elect else "failed"


def open_pause(job: JobModel) -> events.OpenPause | None:
    if job.recovery is None or job.recovery.incident.is_recorded:
        return None
    return job.recovery.incident.so_far(job.membership.now)


def _last_line(job: JobModel) -> str:
    if job.ending and job.ending.is_refusal:
        return job.ending.reason
    reasons = job.exactness.record.inexact
    return describe_result(reasons) if reasons else ""


def tell_end(job: JobModel, node_id: str) -> None:
    if not job.ended:
        return
    ending = job.ending or Ending(0, "")
    is_shown = node_id == job.membership.coordinator_id or ending.is_refusal
    reason = "" if is_shown else ending.reason
    is_final = not ending.is_incident and ending.status != EXIT_NO_SPARE
    job.membership.send(node_id, m.Shutdown(ending.status, ending.signal, reason, is_final, _last_line(job)))


def _has_protected_a_rank(job: JobModel) -> bool:
    return any(slot.protection for slot in job.membership.rank_slots)
