"""Takes every rank's snapshot store back to the newest periodic backup that all of them have. No tensor is copied."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from samestep._protocol.messages import Load
from samestep._protocol.points import Holdings, Point
from samestep._snapshots.checkpoints.parts import PartContext
from samestep._snapshots.periodic import PeriodicBackup, find_backups, go_back_to
from samestep._snapshots.store import SnapshotStore

T = TypeVar("T")

_NODES_AT_ONCE = 32


def rewind(context: PartContext, request: Load) -> tuple[Holdings, ...] | None:
    """None if there is no such backup. The stores are then as they were."""
    nodes = len(request.store_addresses)

    def for_every_rank(work: Callable[[int, SnapshotStore], T]) -> list[T]:
        def on_node(group: int) -> list[T]:
            context.tick()
            with context.connect(request, group) as client:
                return [work(rank, client.snapshot_store(rank)) for rank in context.ranks_of(group)]

        with ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
            return [result for results in pool.map(on_node, range(nodes)) for result in results]

    epochs = for_every_rank(lambda _, store: store.held_epoch.label())

    def find(rank: int, store: SnapshotStore) -> dict[Point, PeriodicBackup]:
        holder = context.holder_of(request, rank)
        return find_backups(store, None if holder is None else epochs[holder])

    backups = for_every_rank(find)
    common = set(backups[0]).intersection(*backups)
    if not common:
        return None
    return tuple(for_every_rank(lambda rank, store: go_back_to(store, backups[rank][max(common)])))
