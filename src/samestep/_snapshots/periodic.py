"""Finds the periodic backups in a snapshot store, and makes one of them the state to resume from."""

from typing import NamedTuple

from msgspec import structs

from samestep._protocol.points import Holdings, Phase, Point
from samestep._snapshots.store import (
    CALL_SNAPSHOTS,
    PERIODIC_LOCAL_SLOT,
    PERIODIC_LOOSE_SLOTS,
    PERIODIC_SLOTS,
    PERIODIC_SNAPSHOTS,
    SlotLabel,
    SnapshotLabel,
    SnapshotStore,
    backup_index,
    loose_index,
    snapshot_index,
)


class PeriodicBackup(NamedTuple):
    """All of a rank's state at one step's entry."""

    turn: int  # which of the two it is
    snapshot: SnapshotLabel
    units: SlotLabel
    loose: SlotLabel


def find_backups(store: SnapshotStore, held_epoch: int | None) -> dict[Point, PeriodicBackup]:
    """`held_epoch` is that of the rank's holder."""
    slots = store.slot_labels()

    def find(point: Point, *indexes: int) -> SlotLabel | None:
        labels = (label for index in indexes if (label := slots[index]) and label.point == point)
        return next((label for label in labels if label.is_local or label.epoch == held_epoch), None)

    found = {}
    for turn, index in enumerate(PERIODIC_SNAPSHOTS):
        snapshot = store.snapshots[index].label()
        if snapshot:
            point = snapshot.points[0]
            units = find(point, PERIODIC_LOCAL_SLOT, PERIODIC_SLOTS[turn])
            loose = find(point, PERIODIC_LOOSE_SLOTS[turn])
            if units and loose:
                found[point] = PeriodicBackup(turn, snapshot, units, loose)
    return found


def go_back_to(store: SnapshotStore, backup: PeriodicBackup) -> Holdings:
    """Drops all later state. The periodic backup itself stays, so this can be done again."""
    point = backup.snapshot.points[0]
    kept = {PERIODIC_SLOTS[backup.turn], PERIODIC_LOOSE_SLOTS[backup.turn], PERIODIC_LOCAL_SLOT}
    for index in (*CALL_SNAPSHOTS, PERIODIC_SNAPSHOTS[1 - backup.turn]):
        store.snapshots[index].clear()
    for index, label in enumerate(store.slot_labels()):
        if label and not (index in kept and label.point == point):
            store.slots[index].clear()
    needed = {backup_index(Phase.ENTRY, backup.snapshot.turn): backup.units}
    if backup.loose.records:
        needed[loose_index(Phase.ENTRY, backup.snapshot.turn)] = backup.loose
    for index, label in needed.items():
        store.slots[index].relabel(label)
    body = store.snapshots[PERIODIC_SNAPSHOTS[backup.turn]].body()
    resumed = structs.replace(backup.snapshot, slots=tuple((index, point) for index in needed))
    store.snapshots[snapshot_index(Phase.ENTRY, resumed.turn)].seal(resumed, len(body), body)
    return store.holdings()
