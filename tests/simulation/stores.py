"""A model of a rank's snapshot store. A backup or a spill is known only by the point at which it was taken."""

from dataclasses import dataclass, field

from samestep._protocol.points import Holdings, Phase, Point, Policy, Resumable, to_spans


@dataclass
class SnapshotStore:
    committed: int = -1
    entry: int | None = None
    commits: tuple = ()
    whole_after: tuple = ()
    backups: dict = field(default_factory=dict)  # by point: the holder's epoch, or None if the chunks are here
    spill: Point | None = None  # where the worker stood when it copied its state with no replica to this node
    held_epoch: int | None = None
    held: frozenset = frozenset()  # the points whose chunks it keeps for a rank of another node

    def replace_with(self, other):
        vars(self).update(vars(other))

    def copy_for_mates(self):
        """Snapshots, and the labels of the slots whose chunks are with the holder."""
        backups = {point: epoch for point, epoch in self.backups.items() if epoch is not None}
        return SnapshotStore(self.committed, self.entry, self.commits, backups=backups)

    def copy_for_a_move(self):
        """All but the held arena."""
        return SnapshotStore(self.committed, self.entry, self.commits, self.whole_after, dict(self.backups), self.spill)

    def backups_for(self, point):
        """The backups that a snapshot is restored from: none with a spill, and None if one is missing."""
        entry = Point(point.call, Phase.ENTRY)
        next_entry = Point(point.call + 1, Phase.ENTRY)
        choices = [[entry]] if point == entry else [[next_entry], [entry, point]]
        if self.spill and (self.spill == entry if point == entry else point <= self.spill <= next_entry):
            return []
        return next((needed for needed in choices if all(one in self.backups for one in needed)), None)

    def held_backups_for(self, point):
        return [one for one in self.backups_for(point) if self.backups[one] is not None]

    def holdings(self, replicas):
        points = [Point(call, Phase.COMMIT) for call in self.commits]
        points += [] if self.entry is None else [Point(self.entry, Phase.ENTRY)]
        if replicas:
            usable = tuple(Resumable(point, point.call, "step", (to_spans(replicas),)) for point in points)
            with_live_units = ()
        else:
            complete = [point for point in points if self.backups_for(point) is not None]
            usable = tuple(Resumable(point, point.call, "step", (), self._epoch_for(point)) for point in complete)
            with_live_units = tuple(Resumable(point, point.call, "step") for point in points)
        steps = self.committed + 1
        return Holdings(
            self.committed, steps, Policy.SETTLED, usable, self.whole_after, self.held_epoch, with_live_units
        )

    def _epoch_for(self, point):
        return min((self.backups[one] for one in self.held_backups_for(point)), default=None)
