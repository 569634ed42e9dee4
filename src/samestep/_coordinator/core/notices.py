"""Saves the step when the scheduler wants more nodes back than the job can replace."""

from dataclasses import dataclass

from samestep._coordinator.core import endings, placement
from samestep._coordinator.core.causes import Ending
from samestep._coordinator.core.job import JobModel
from samestep._coordinator.core.members import Node
from samestep._coordinator.core.recovery import Stage
from samestep._protocol.messages import Reclaimed

_SHARE_FOR_MOVES = 0.25  # of a notice's time; the rest is for the save


@dataclass(frozen=True)
class _Notice:
    reclaim: Reclaimed
    since: float


class NoticeSaves:
    """No signal may follow a notice, since a disruption budget blocks the eviction until the power goes.

    Backups cover the loss of one node, so one notice, or notices with no deadline, get a background checkpoint. For
    more the ranks halt, because a background checkpoint waits for the next step and needs memory for a copy. Training
    goes on afterwards: a notice may be withdrawn, and spares may yet come.
    """

    def __init__(self, job: JobModel) -> None:
        self._job = job
        self._membership = job.membership
        self._notices: dict[Node, _Notice] = {}  # of the nodes that hold ranks
        self._asked_at = float("-inf")  # for a background checkpoint
        self._halted_until = float("-inf")  # for a save, which therefore has all steps from before this

    def on_tick(self) -> None:
        job = self._job
        self._note_notices()
        if not self._notices or job.ending or job.is_released or not (job.uses_samestep and job.has_trained):
            return
        # A node that got a signal has its own rules, which stop the job if they must.
        noticed = {node: notice for node, notice in self._notices.items() if not node.signalled}
        expiring = [notice for notice in noticed.values() if notice.reclaim.within_s is not None]
        if self._membership.missing:
            if expiring:
                self._stop_if_waiting_for_spare()
            return
        if job.recovery and job.recovery.is_saving_first:
            self._halted_until = self._membership.now
            return
        spares = self._count_healthy_spares()
        is_short = len(self._notices) > spares
        leaving = len(expiring) + len(self._notices) - len(noticed)
        if leaving > 1 and (is_short or any(map(self._is_late, expiring))):
            if any(notice.since > self._halted_until for notice in expiring):
                self._halt_and_save(spares)
        elif is_short and any(notice.since > max(self._asked_at, self._halted_until) for notice in noticed.values()):
            self._asked_at = self._membership.now
            self._membership.notice(f"{self._describe(spares)}, so a checkpoint is written now")
            job.checkpoints.ask()

    def _note_notices(self) -> None:
        membership = self._membership
        before = self._notices
        self._notices = {}
        for group, node in enumerate(membership.groups):
            if node.reclaim and group not in membership.missing:
                known = before.get(node)
                is_new = known is None or known.reclaim != node.reclaim
                self._notices[node] = _Notice(node.reclaim, membership.now) if is_new else before[node]

    def _count_healthy_spares(self) -> int:
        targets = [node for node in self._membership.nodes.values() if node.is_reserved and not node.is_leaving]
        return sum(not node.is_unhealthy for node in [*placement.spare_nodes(self._membership), *targets])

    def _is_late(self, notice: _Notice) -> bool:
        """Nodes move one at a time, so enough spares may still be too slow."""
        return self._membership.now - notice.since > _SHARE_FOR_MOVES * (notice.reclaim.within_s or 0)

    def _halt_and_save(self, spares: int) -> None:
        job = self._job
        recovery = job.recovery
        if recovery is None:
            recovery = job.open_recovery()
            recovery.incident.count_as_planned()
        elif recovery.incident.is_planned or recovery.has_let_ranks_go:
            return  # it is nearly over
        elif recovery.stage not in (Stage.HALTING, Stage.RESTORING):
            return  # there is no live state to save
        self._halted_until = self._membership.now
        self._membership.notice(f"{self._describe(spares)}, so the ranks pause to save the step")
        job.checkpoints.ask()  # in case the halted ranks can't be saved
        recovery.save_first()
        recovery.halt()

    def _stop_if_waiting_for_spare(self) -> None:
        """A lost node's state is only in the memory of the others, and they are about to go too."""
        membership = self._membership
        lost = sum(membership.groups[group].is_declared_lost for group in membership.missing)
        if lost > len(placement.spare_nodes(membership)):
            reason = "a lost node has no spare, and another node has a termination notice"
            self._job.begin_ending(Ending(endings.EXIT_NO_SPARE, reason, is_incident=True))

    def _describe(self, spares: int) -> str:
        healthy = "1 healthy spare node" if spares == 1 else f"{spares} healthy spare nodes"
        return f"the scheduler wants {len(self._notices)} of the working nodes back, and the job has {healthy}"
