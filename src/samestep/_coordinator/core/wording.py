"""Puts causes and the job's protection into words, for the console and the event log."""

import signal
from collections import defaultdict
from collections.abc import Mapping
from typing import assert_never

from samestep._coordinator.core import causes
from samestep._coordinator.core.causes import ExposureEvent, JobEvent, RankEvent
from samestep._coordinator.core.membership import Membership
from samestep._protocol.messages import BackupCost, Region
from samestep._protocol.phrases import name_bytes, name_exit, name_ranks
from samestep._protocol.points import ranks_in

UNPROTECTED = "this script does not call samestep.attach(), so it is not protected: it runs as under torchrun"
PLANNED_ONLY = "--transparent covers planned moves only: a failure ends or restarts the job, as under torchrun"

_MOST_NODES_NAMED = 3
_MOST_REASONS = 3
_RANK_EVENTS = {
    RankEvent.FROZEN: "frozen",
    RankEvent.SUCCESSOR_LATE: "not ready within --spare-timeout",
    RankEvent.VACANT_AT_TAKEOVER: "was being replaced when the coordinator was lost",
    RankEvent.STORE_LOST_IN_SETUP: "lost the job's store in its set-up",
    RankEvent.LEFT_FAILING_NODE: "left a node that keeps failing",
    RankEvent.CORRUPTION_REPAIRED: "had silent corruption, repaired from its replicas",
    RankEvent.MOVED_ON_REQUEST: "moved on request",
}
_JOB_EVENTS = {
    JobEvent.REPLICAS_DIFFERED: "replicas differed in a step",
    JobEvent.FIRST_PATH_BACK: "network path 1 is sound again",
    JobEvent.COORDINATOR_LOST: "the coordinator was lost",
    JobEvent.WHOLE_JOB_LOST: "the whole job was lost",
}
_EXPOSURE_EVENTS = {
    ExposureEvent.WORKER_LOST: "the worker is lost, and no replacement has the state yet",
    ExposureEvent.REPLICAS_LOST: "the replicas that protected the state are lost",
    ExposureEvent.BACKUPS_OFF: "some state has no replica, and --backup-every is off",
}


def describe_rank_cause(cause: causes.RankCause) -> str:
    """The words that follow "rank 3"."""
    match cause:
        case RankEvent():
            return _RANK_EVENTS[cause]
        case causes.WorkerExited(status):
            return name_exit(status)
        case causes.WorkerRaised(summary):
            return summary
        case causes.WorkerStuck(region):
            return f"stuck ({region})"
        case causes.LostWithNode():
            return f"lost with {_name_lost_node(cause)}"
        case causes.CutOff(node, peers):
            more = f" and {len(peers) - _MOST_NODES_NAMED} more" if len(peers) > _MOST_NODES_NAMED else ""
            names = f"{'nodes' if len(peers) > 1 else 'node'} {', '.join(peers[:_MOST_NODES_NAMED])}{more}"
            return f"left node {node}, which could not reach {names}"
        case causes.MovedAfterSignal(number):
            return f"moved after {signal.Signals(number).name}"
        case causes.MovedForScheduler(node, reason):
            return f"moved off node {node}, which {reason}"
        case causes.MovedForFlapping(node):
            return f"moved off node {node}, whose link keeps flapping"
        case causes.MovedForVerdict():
            return f"moved ({cause.reason})" if cause.node is None else f"moved off node {cause.node} ({cause.reason})"
    assert_never(cause)


def describe_rank_causes(by_rank: Mapping[int, causes.RankCause]) -> dict[str, list[int]]:
    """Each distinct description, and the ranks that it applies to."""
    ranks_by_text = defaultdict(list)
    for rank, cause in by_rank.items():
        ranks_by_text[describe_rank_cause(cause)].append(rank)
    return ranks_by_text


def describe_job_cause(cause: causes.JobCause | None) -> str:
    match cause:
        case None:
            return ""
        case JobEvent():
            return _JOB_EVENTS[cause]
        case causes.CollectiveBroke(error):
            return f"a collective failed ({'every rank waited and none made progress' if error is None else error})"
        case causes.NodesLost(nodes):
            return "; ".join(map(_name_lost_node, nodes[:_MOST_NODES_NAMED]))
        case causes.PathLost(node, path):
            return f"node {node} {describe_path_loss(path)}"
        case causes.LinksBroken(links):
            return f"{_name_links(links)} {'are' if len(links) > 1 else 'is'} broken ({links[0].error})"
        case causes.Ending():
            return cause.reason
    assert_never(cause)


def describe_repaired_links(links: tuple[causes.BrokenLink, ...]) -> str:
    return f"{_name_links(links)} {'work' if len(links) > 1 else 'works'} again"


def _name_links(links: tuple[causes.BrokenLink, ...]) -> str:
    pairs = ", ".join(" and ".join(link.nodes) for link in links[:_MOST_NODES_NAMED])
    more = f", and {len(links) - _MOST_NODES_NAMED} more" if len(links) > _MOST_NODES_NAMED else ""
    return f"the {'links' if len(links) > 1 else 'link'} between nodes {pairs}{more}"


def describe_path_loss(path: int) -> str:
    return f"lost network path {path + 1}"


def _name_lost_node(loss: causes.LostWithNode) -> str:
    return f"node {loss.node} ({'silent' if loss.is_silent else 'its agent is gone'})"


def describe_obstacle(obstacle: causes.Obstacle | None) -> str:
    match obstacle:
        case None:
            return ""
        case causes.RankStateLost(ranks):
            if ranks is None:
                return "no copy is left of any rank's state"
            return f"no copy is left of the state of {name_ranks(ranks)}"
        case causes.SharedWeightsLost(replicas):
            return f"no copy is left of the weights that {name_ranks(ranks_in(replicas))} shared"
        case causes.CannotRepeatCollectives():
            return f"{name_ranks(obstacle.ranks)} can't repeat the collectives since the last commit"
    assert_never(obstacle)


def describe_disagreement(disagreement: causes.Disagreement) -> str:
    if isinstance(disagreement, causes.BatchesRanOut):
        return (
            f"{name_ranks(disagreement.ranks)} ran out of batches at step {disagreement.step} while "
            f"{name_ranks(disagreement.still_stepping)} went on. "
            "Give every rank the same number of batches (DistributedSampler does)."
        )
    return (
        f"the ranks disagree on what to call: {describe_locations(disagreement.locations)}. "
        "Every rank must make the same marked calls and collectives, in the same order."
    )


def describe_locations(locations: causes.RanksByLocation) -> str:
    return "; ".join(f"{name_ranks(ranks)} {_describe_location(at)} at step {at.steps}" for at, ranks in locations)


def _describe_location(location: causes.ScriptLocation) -> str:
    if location.region == Region.FINISHED:
        return "reached the end of the script"
    if location.function:
        return f"called {location.function}()"
    if location.is_waiting:
        return f"entered a collective ({location.region})"
    return f"stood still ({location.region})"


def describe_unprotected(membership: Membership) -> str:
    return PLANNED_ONLY if membership.settings.is_transparent else UNPROTECTED


def describe_exposure(exposure: causes.Exposure) -> str:
    """The words that follow "rank 3 not protected:"."""
    match exposure:
        case ExposureEvent():
            return _EXPOSURE_EVENTS[exposure]
        case causes.ReportedGap(text):
            return text
        case causes.CopyLost(node, is_node_lost):
            if is_node_lost:
                return f"the backup was on node {node}, which is lost"
            return f"the backup has yet to reach node {node}"
    assert_never(exposure)


def describe_protection(
    membership: Membership, exposures: Mapping[int, causes.Exposure], checkpoint_trouble: str
) -> str:
    """Empty until every rank has reported, unless some are known not to be protected."""
    advice = "checkpoints cover" if membership.settings.checkpoint_every_s else "add --checkpoint-every to cover"
    if checkpoint_trouble:
        advice = f"{checkpoint_trouble}, so checkpoints may not cover"
    if exposures:
        return f"{_describe_exposures(exposures)}; {advice} {'their' if len(exposures) > 1 else 'its'} state"
    reports = [slot.protection for slot in membership.rank_slots if slot.protection]
    if len(reports) < len(membership.rank_slots) or not reports:
        return ""
    replica_bytes = max(report.replica_bytes for report in reports)
    backup_bytes = max(report.backup_bytes for report in reports)
    if len(membership.groups) == 1:
        where = "in the agent's memory"
        rest = "the loss of the node"
        against = "any worker while a replica of it lives" if replica_bytes else "any or all workers"
    else:
        where = "on other nodes"
        rest = "more"
        against = "one node at a time" if backup_bytes else "nodes and workers while a replica of each rank lives"
    parts = []
    if replica_bytes:
        parts.append(f"{name_bytes(replica_bytes)} per rank is replicated")
    if backup_bytes:
        parts.append(f"{name_bytes(backup_bytes)} per rank has a backup {where}")
    memory = name_bytes(sum(report.memory_bytes for report in reports))
    every = membership.steps_between_backups()
    redo = f"; a failure may redo up to {every} steps (--backup-every)" if every > 1 else ""
    return (
        f"protected against the loss of {against} ({', '.join(parts) or 'no large state'}; {memory} of host memory "
        f"in all){redo}; {advice} {rest}"
    )


def _describe_exposures(by_rank: Mapping[int, causes.Exposure]) -> str:
    ranks_by_exposure = defaultdict(list)
    for rank, exposure in by_rank.items():
        ranks_by_exposure[exposure].append(rank)
    found = list(ranks_by_exposure.items())
    parts = [f"{name_ranks(ranks)} not protected: {describe_exposure(why)}" for why, ranks in found[:_MOST_REASONS]]
    others = [rank for _, ranks in found[_MOST_REASONS:] for rank in ranks]
    if others:
        parts.append(f"{name_ranks(others)} not protected either")
    return "; ".join(parts)


def describe_backup_cost(rank: int, cost: BackupCost) -> str:
    return (
        f"warning: backups slow the job by {cost.wait_s / (cost.step_s - cost.wait_s):.0%}: rank {rank} waits "
        f"{cost.wait_s:.3g} s for them in a step of {cost.step_s:.3g} s. To cure that, give the state replicas on "
        "other nodes (as HSDP does), or back up less often with --backup-every"
    )
