"""What --strict does: it keeps the step that each recovery starts from, and stops the job once that is needed."""

from collections.abc import Sequence

from samestep._coordinator.core import endings
from samestep._coordinator.core.causes import Ending
from samestep._coordinator.core.exactness import name_rank
from samestep._coordinator.core.job import JobModel
from samestep._protocol.exactness import name_reasons

_CURE = "Cure that, or leave out --strict to accept a result that may be inexact"


def enforce(job: JobModel) -> None:
    """After each input. State that is still exact is saved as the job ends, and other state never is."""
    if not job.membership.settings.is_strict or job.is_over_here or not job.membership.rank_slots:
        return
    record = job.exactness.record
    recovery = job.recovery
    if recovery and not job.ending and recovery.incident.level == "disk" and not recovery.loaded_from:
        return  # the checkpoint may be from before the trouble
    if record.inexact:
        _end_unsaved(job, record.inexact)
    elif job.ending:
        return
    elif job.waiting_notes:
        reasons = list(
            {note.text: name_rank(note.worker.rank, note.text) for note in job.waiting_notes.values()}.values()
        )
        if recovery and recovery.has_let_ranks_go:
            job.record_unfinished_recovery()
            _end_unsaved(job, reasons)
        else:
            cause = f"--strict stops the job, because its recovery would be inexact: {name_reasons(reasons)}"
            job.begin_ending(Ending(1, f"{cause}. {_CURE}", is_refusal=True))
    elif record.uncarried and recovery and recovery.has_let_ranks_go:
        job.record_unfinished_recovery()
        _end_unsaved(job, record.uncarried)
    elif record.uncarried:
        cause = f"--strict stops the job, because a recovery would lose state: {name_reasons(record.uncarried)}"
        if job.is_released:
            endings.end(job, Ending(1, f"{cause}. {_CURE}", is_refusal=True))
        else:
            job.begin_ending(Ending(1, f"{cause}. {_CURE}", is_refusal=True))


def _end_unsaved(job: JobModel, reasons: Sequence[str]) -> None:
    if job.checkpoints.step_being_saved is not None:
        job.exactness.on_save_left_running(job.checkpoints.step_being_saved)
    exact = job.exactness.last_exact_checkpoint
    saved = f"The last exact step, {exact.step}, is saved in {exact.path}" if exact else "No exact step is saved"
    cause = f"--strict stops the job, because a recovery was inexact: {name_reasons(reasons)}"
    endings.end(job, Ending(1, f"{cause}. {saved}. {_CURE}", is_refusal=True))
