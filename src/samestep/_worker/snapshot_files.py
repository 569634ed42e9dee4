"""Writes snapshots: the replay log up to one event, with a label."""

from samestep._protocol.points import Point
from samestep._snapshots.files import frame
from samestep._snapshots.replay_log import Advanced, Called, ReplayLog, encode
from samestep._snapshots.store import SnapshotLabel
from samestep._worker.driver import Driver
from samestep._worker.protection import Protection

Needs = tuple[tuple[int, Point], ...]  # the slots that a snapshot needs


class SnapshotFiles:
    """Writes only the end of a snapshot, where its file already has the start."""

    def __init__(self, driver: Driver, protection: Protection, replay_log: ReplayLog) -> None:
        self._snapshots = driver.snapshot_store.snapshots
        self._progress = driver.progress
        self._protection = protection
        self._replay_log = replay_log
        self._written: dict[int, list[bytes]] = {}  # by snapshot: its frames

    def label(self, points: tuple[Point, ...], function: str, needs: Needs) -> SnapshotLabel:
        progress = self._progress
        split = self._protection.split
        turn = progress.counters.turn
        return SnapshotLabel(
            points,
            function,
            progress.committed,
            progress.committed_steps,
            progress.policy,
            turn if points[0].call > progress.committed else 1 - turn,
            needs,
            split.replica_sets,
            split.replica_units,
        )

    def write(self, index: int, event: Called | Advanced, label: SnapshotLabel) -> None:
        snapshot = self._snapshots[index]
        frames = self._replay_log.frames()
        if not (self._replay_log.events and self._replay_log.events[-1] is event):
            frames.append(frame(encode(event)))
        written = self._written.pop(index, [])
        kept = 0
        while kept < min(len(written), len(frames)) and written[kept] is frames[kept]:
            kept += 1
        try:
            snapshot.rewrite(label, sum(map(len, frames[:kept])), frames[kept:])
        except (MemoryError, OSError) as error:
            self._protection.on_lack_of_memory(error, sum(map(len, frames[kept:])))
        else:
            self._written[index] = frames

    def rewrite(self, index: int, event: Called, label: SnapshotLabel) -> None:
        """For a file that another process may have emptied."""
        self._written.pop(index, None)
        self.write(index, event, label)
