"""Which ranks are not protected just now, and why. `status`, the page and the metrics all show this."""

from functools import cache

from samestep._coordinator.core.causes import CopyLost, Exposure, ExposureEvent, ReportedGap
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import RankSlot
from samestep._coordinator.core.membership import Membership
from samestep._protocol.points import Spans, ranks_in


def find_unprotected(job: JobModel) -> dict[int, Exposure]:
    """By rank. A rank is protected if its worker has its state, and a copy of that would outlive the worker's node.

    In a job of one node, the copy need only outlive the worker.
    """
    membership = job.membership
    if not job.uses_samestep:
        return {}
    lost = {slot.rank for slot in membership.rank_slots if _is_lost(job, slot)}
    lost_groups = {group for group in membership.missing if membership.groups[group].is_declared_lost}
    empty_groups = set() if job.is_released else lost_groups | membership.groups_without_backups

    def unit_of_failure(rank: int) -> int:
        return membership.group_of(rank) if len(membership.groups) > 1 else rank

    @cache
    def places_of(replicas: Spans) -> set[int]:
        return {unit_of_failure(rank) for rank in ranks_in(replicas) if rank not in lost}

    def exposure_of(slot: RankSlot) -> Exposure | None:
        report = slot.protection
        if slot.rank in lost:
            return ExposureEvent.WORKER_LOST
        if report is None:
            return None
        if report.gap:
            return ReportedGap(report.gap)
        if report.has_own_units and not membership.settings.backup_every:
            return ExposureEvent.BACKUPS_OFF
        if any(places_of(replicas) <= {unit_of_failure(slot.rank)} for replicas in report.replica_sets):
            return ExposureEvent.REPLICAS_LOST
        keepers = _keepers_of(membership, slot.rank, has_backup=bool(report.backup_bytes))
        if keepers and empty_groups.issuperset(keepers):
            return CopyLost(membership.groups[keepers[0]].name, is_node_lost=keepers[0] in lost_groups)
        return None

    return {slot.rank: exposure for slot in membership.rank_slots if (exposure := exposure_of(slot))}


def is_lasting(exposure: Exposure) -> bool:
    """Whether it stays after a recovery."""
    return isinstance(exposure, ReportedGap) or exposure == ExposureEvent.BACKUPS_OFF


def _is_lost(job: JobModel, slot: RankSlot) -> bool:
    """A node that has yet to find a new coordinator is not lost."""
    membership = job.membership
    if job.is_released or slot.is_done or not (job.has_trained or slot.protection):
        return False
    if membership.group_of(slot.rank) in membership.missing:
        return membership.node_of(slot.rank).is_declared_lost
    return slot.worker is None


def _keepers_of(membership: Membership, rank: int, has_backup: bool) -> list[int]:
    """The groups of which the rank needs one: its holder's for a backup, or any of its stripe for its snapshots."""
    holder = membership.backup_holder_of(rank)
    if has_backup and holder is not None:
        return [membership.group_of(holder)]
    return membership.mates_of(membership.group_of(rank))
