"""The status of a job that can't be asked, from its event log."""

import time
from collections.abc import Sequence

from samestep._protocol import messages as m
from samestep._protocol.events import AnyEvent, Incident, Progress, RankAssigned, RunEnded, RunStarted
from samestep._rundir.event_log import exactness_of

_FRESH_S = 2.0


def final_status(events: Sequence[AnyEvent], is_claimed: bool) -> m.Status:
    start = max((index for index, event in enumerate(events) if isinstance(event, RunStarted)), default=0)
    ranks = {e.rank: m.RankStatus(e.rank, e.node, e.pid) for e in events[start:] if isinstance(e, RankAssigned)}
    ended = [event.state for event in events[start:] if isinstance(event, RunEnded)]
    state: m.JobState = ended[-1] if ended else "failed"
    if is_claimed and not (ended and ranks):
        state = "starting"
    progress_at = [event.time for event in events[start:] if isinstance(event, Progress)]
    if state == "starting" and progress_at:  # between two coordinators, or out of this host's reach
        state = "running" if time.time() - progress_at[-1] < _FRESH_S else "recovering"
    incidents = sum(isinstance(event, Incident) for event in events)
    step = next((e.step for e in reversed(events) if isinstance(e, Progress | RunEnded)), 0)
    exactness = exactness_of(events)
    holders = tuple(ranks[rank] for rank in sorted(ranks))
    return m.Status(state, step, holders, incidents=incidents, inexact=exactness.inexact, uncarried=exactness.uncarried)
