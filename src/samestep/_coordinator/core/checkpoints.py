"""Background checkpoints: when to take one, and when every rank's part of it is in its snapshot store."""

import math

from samestep._coordinator.core.effects import Record, Send
from samestep._coordinator.core.membership import Membership
from samestep._protocol.events import Checkpointed
from samestep._protocol.messages import CheckpointStaged, Propose, Save, Saved, StepRequest
from samestep._protocol.points import Point

# For `auto`. Meta saw a failure every 7.9 h on 1,024 GPUs (arXiv 2410.21680).
RANK_MTBF_S = 7.9 * 3600 * 1024
FIRST_AUTO_INTERVAL_S = 60.0


def best_interval_s(save_s: float, ranks: int) -> float:
    """Young's optimum."""
    return math.sqrt(2 * save_s * RANK_MTBF_S / ranks)


class BackgroundCheckpoints:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._last_at: float | None = None
        self._save_s: float | None = None
        self._proposed_in: int | None = None
        self._taken: dict[int, CheckpointStaged] = {}
        self._warned = False
        self.ticket = 0
        self.saving: Save | None = None

    def advance(self) -> None:
        membership, every = self._membership, self._membership.settings.checkpoint_every_s
        leader = membership.rank_slots[0].worker
        if every is None or leader is None or self.saving or self._proposed_in == membership.generation:
            return
        if self._last_at is None:
            self._last_at = membership.now
        if every == "auto":
            every = best_interval_s(self._save_s, len(membership.rank_slots)) if self._save_s else FIRST_AUTO_INTERVAL_S
        if membership.now - self._last_at >= every:
            self._proposed_in, self._taken = membership.generation, {}
            membership.tell([leader], Propose(StepRequest.CHECKPOINT))

    def on_staged(self, rank: int, report: CheckpointStaged) -> None:
        if self._proposed_in != self._membership.generation:
            return
        self._taken[rank] = report
        if len(self._taken) < len(self._membership.rank_slots):
            return
        self._proposed_in, self._last_at = None, self._membership.now
        points = {taken.point for taken in self._taken.values()}
        if None in points:
            self._warn("there was too little memory to stage it")
        elif len(points) == 1 and report.point:
            self.save(report.point, report.point.call - 1, report.steps, is_background=True)

    def save(self, point: Point, committed: int, steps: int, is_background: bool) -> None:
        self.ticket += 1
        self.saving = Save(
            self.ticket, point, committed, steps, is_background, self._membership.generation, self._membership.sites()
        )
        self._membership.effects.append(Send(self._membership.home, self.saving))

    def on_saved(self, saved: Saved) -> Save | None:
        """Returns the request that this answers, unless a later one has taken its place."""
        request = self.saving
        if request is None or request.ticket != saved.ticket:
            return None
        self.saving, self._last_at = None, self._membership.now
        if saved.path:
            self._save_s, self._warned = saved.took_s, False
            self._membership.nodes[self._membership.home].checkpoint_step = request.steps
            self._membership.effects.append(Record(Checkpointed(request.steps, saved.path)))
        elif request.is_background:
            self._warn(saved.error)
        return request

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            self._membership.notice(
                f"warning: a checkpoint was not written ({cause}). Training goes on, but the steps since the last "
                "checkpoint are not protected against the loss of the whole job."
            )
