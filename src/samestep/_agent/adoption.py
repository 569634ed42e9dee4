"""Fills the snapshot stores of a group that comes to this node, all of its ranks at once."""

import asyncio
import threading
import time
from collections.abc import Callable

from samestep._protocol import messages as m
from samestep._snapshots.backups.rebuilding import fill
from samestep._snapshots.store import SnapshotStore

_PAUSE_AFTER_FAILURE_S = 0.5  # the coordinator asks again at once, unless it knows of the peer's loss by then


def adopt(
    order: m.Adopt, snapshot_stores: dict[int, SnapshotStore], secret: str, on_done: Callable[[m.Adopted], None]
) -> None:
    loop, copied = asyncio.get_running_loop(), {}

    def fill_one(rank: int) -> None:
        try:
            copied[rank] = fill(
                snapshot_stores[rank], rank, len(snapshot_stores), order.sites, secret, order.generation
            )
        except (OSError, MemoryError):
            time.sleep(_PAUSE_AFTER_FAILURE_S)

    def fill_all() -> None:
        started = time.monotonic()
        threads = [threading.Thread(target=fill_one, args=(rank,), daemon=True) for rank in snapshot_stores]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        holdings = (
            tuple(snapshot_store.holdings() for snapshot_store in snapshot_stores.values())
            if len(copied) == len(snapshot_stores)
            else None
        )
        done = m.Adopted(order.generation, order.group, holdings, sum(copied.values()), time.monotonic() - started)
        if not loop.is_closed():
            loop.call_soon_threadsafe(on_done, done)

    threading.Thread(target=fill_all, name="samestep-adopt", daemon=True).start()
