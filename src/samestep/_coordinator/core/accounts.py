"""Puts the job's state and its incidents into words and records."""

from collections import defaultdict

from samestep._coordinator.core.membership import Membership
from samestep._coordinator.core.recovery import Recovery
from samestep._protocol.events import Incident
from samestep._protocol.phrases import name_bytes, name_ranks


def record_incident(recovery: Recovery, number: int, step: int, steps_lost: int) -> Incident:
    now = recovery.membership.now
    restored_at = max(recovery.restored_at, recovery.noticed_at)
    prepared_at = min(max(recovery.prepared_at, recovery.noticed_at), restored_at)
    phases = {
        "detect": recovery.noticed_at - recovery.began_at,
        "start": prepared_at - recovery.noticed_at,
        "copy": restored_at - prepared_at,
        "regroup": now - restored_at,
    }
    return Incident(
        number=number,
        kind=recovery.kind,
        cause="; ".join(dict.fromkeys(recovery.causes.values())) or recovery.job_cause,
        ranks=tuple(sorted(recovery.causes)),
        step=step,
        recovery=recovery.recovery_level,
        pause_s=round(now - recovery.began_at, 4),
        steps_lost=steps_lost,
        phases_s={name: round(seconds, 4) for name, seconds in phases.items()},
        copied_bytes=recovery.copied_bytes,
        copy_bytes_per_s=round(recovery.copied_bytes / recovery.copy_s) if recovery.copy_s else 0,
    )


def describe_incident(recovery: Recovery, incident: Incident) -> str:
    by_cause = defaultdict(list)
    for rank, cause in recovery.causes.items():
        by_cause[cause].append(rank)
    what = "; ".join(f"{name_ranks(ranks)} {cause}" for cause, ranks in by_cause.items()) or recovery.job_cause
    live = f"now on {', '.join(dict.fromkeys(recovery.new_nodes))}" if recovery.new_nodes else "going on"
    how = {"live": live, "memory": "all ranks restarted from memory", "disk": "all ranks restarted from disk"}
    why = f" ({recovery.why_not_live})" if incident.recovery != "live" and recovery.why_not_live else ""
    lost = {0: "no step lost", 1: "1 step lost"}.get(incident.steps_lost, f"{incident.steps_lost} steps lost")
    return f"{what} in step {incident.step}; {how[incident.recovery]}{why} after {incident.pause_s:.2f} s, {lost}"


def describe_protection(membership: Membership) -> str:
    reports = {rank_slot.rank: rank_slot.protection for rank_slot in membership.rank_slots if rank_slot.protection}
    if len(reports) < len(membership.rank_slots) or not reports:
        return ""
    if gaps := {rank: report.gap for rank, report in reports.items() if report.gap}:
        return f"{name_ranks(gaps)} not protected: {next(iter(gaps.values()))}"
    replica_bytes = max(report.replica_bytes for report in reports.values())
    backup_bytes = max(report.backup_bytes for report in reports.values())
    parts = [f"{name_bytes(replica_bytes)} a rank has a replica"] if replica_bytes else []
    node = "checkpoints cover" if membership.settings.checkpoint_every_s else "add --checkpoint-every to cover"
    if len(membership.groups) == 1:
        where, rest = "in the agent's memory", "the loss of the node"
        against = "any worker while a replica of it lives" if replica_bytes else "any or all workers"
    else:
        where, rest = "on other nodes", "more"
        against = "one node at a time" if backup_bytes else "nodes and workers while a replica of each rank lives"
    parts += [f"{name_bytes(backup_bytes)} a rank has a backup {where}"] if backup_bytes else []
    memory = name_bytes(sum(report.memory_bytes for report in reports.values()))
    return (
        f"protected against the loss of {against} ({', '.join(parts) or 'no large state'}; {memory} of host memory "
        f"in all); {node} {rest}"
    )
