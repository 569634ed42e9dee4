"""What a rank says in a commit's vote, and what it learns from the sum."""

from typing import TYPE_CHECKING

from samestep._protocol import messages as m
from samestep._protocol.points import Policy
from samestep._snapshots.replay_log import Counters
from samestep._worker.collectives import vote
from samestep._worker.marked import Marked

if TYPE_CHECKING:
    from samestep._worker.session import Session

FIRST_CALLS = 2  # DDP rebuilds its buckets in the second forward pass
MOST_UNSETTLED_STEPS = 16


def fill(session: "Session", marked: Marked, counters: Counters, at_end: bool) -> vote.Ballot:
    progress, proposals = session.progress, session.control.proposals
    call, is_settled = progress.at.call, bool(progress.policy & Policy.SETTLED)
    is_learning = session.registry.wrappers.unbuilt() or len(counters.stepped) < len(session.registry.optimizers)
    steps = sum(count for name, count in counters.by_function.items() if session.functions.get(name, marked).counts)
    checks_replicas = not progress.policy & Policy.REPLICAS_DIFFER
    surveys = checks_replicas and (progress.survey_due or not is_settled or call & (call - 1) == 0)
    return vote.Ballot(
        call=vote.name_call(call, marked.name),
        at_end=at_end,
        pause=m.StepRequest.PAUSE in proposals,
        checkpoint=m.StepRequest.CHECKPOINT in proposals,
        wants_undo=counters.wants_undo,
        unsettled=not marked.is_step or steps < FIRST_CALLS or bool(is_learning and steps < MOST_UNSETTLED_STEPS),
        surveyed=surveys,
        survey=session.audit.survey() if surveys else 0,
        sample=session.replica_check.sample(call) if checks_replicas else 0,
        can_survey=session.audit.can_afford_survey(),
    )


def apply(session: "Session", ballot: vote.Ballot, tally: vote.Ballot) -> None:
    progress, world_size = session.progress, session.client.assignment.world_size
    for step_request, mine, anyone in (
        (m.StepRequest.PAUSE, ballot.pause, tally.pause),
        (m.StepRequest.CHECKPOINT, ballot.checkpoint, tally.checkpoint),
    ):
        if mine:
            session.control.proposals.discard(step_request)
        if anyone:
            progress.step_requests.add(step_request)
    policy = progress.policy
    if tally.wants_undo:
        policy |= Policy.UNDO
    if not tally.unsettled:
        policy |= Policy.SETTLED
    is_surveyed = tally.surveyed == world_size
    if tally.at_end in (0, world_size) and (tally.sample or (is_surveyed and tally.survey)):
        policy |= Policy.REPLICAS_DIFFER
        if progress.trusts_replicas:
            text = "ranks that were replicas now hold different weights, so each has a backup from here on"
            session.control.send(
                m.WorkerNotice(text if session.is_replacement else f"warning: {text}", session.is_replacement)
            )
    progress.survey_due &= not is_surveyed
    session.audit.on_commit(tally)
    session.workload.on_commit()
    session.is_replacement = False
    session.client.pool.sweep()
    if policy != progress.policy:
        progress.policy = policy
        session.writer.report()
        session.client.runtime.report_imports(attached=True)
