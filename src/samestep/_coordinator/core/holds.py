"""Requests to hold the job at a step, or to let it go on."""

from collections import deque

from samestep._coordinator.core.effects import Reply
from samestep._coordinator.core.election import STALE_S
from samestep._coordinator.core.job import JobModel
from samestep._protocol import messages as m

_NOT_RECORDED = "the ranks have the order, but the job's lease can't be written, so a new coordinator would undo it"


class HoldRequests:
    """The ranks get the order at once, and the command gets its answer once the lease has the step.

    A new coordinator holds the ranks at the lease's step. If this one leaves or dies before it has written the lease,
    the command gets no answer, and can ask the next.
    """

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._unanswered: deque[tuple[int, int, float]] = deque()  # the client, the record's version, and the time

    def on_request(self, client: int, request: m.HoldAtStep) -> None:
        self._job.hold_at(request)
        self._membership.persist_record()
        self._unanswered.append((client, self._membership.version, self._membership.now))

    def on_persisted(self, version: int) -> None:
        while self._unanswered and self._unanswered[0][1] <= version:
            self._answer_first(m.Outcome(True, ""))

    def on_tick(self) -> None:
        while self._unanswered and self._membership.now - self._unanswered[0][2] > STALE_S:
            self._answer_first(m.Outcome(False, _NOT_RECORDED))

    def _answer_first(self, outcome: m.Outcome) -> None:
        client, _, _ = self._unanswered.popleft()
        self._membership.emit(Reply(client, outcome))
