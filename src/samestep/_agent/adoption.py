"""Fills the snapshot stores of a group that comes to this node, all of its ranks at once."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from samestep._protocol import messages as m
from samestep._snapshots.backups.rebuilding import fill
from samestep._snapshots.store import SnapshotStore

_log = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.2
_PAUSE_AFTER_FAILURE_S = 0.5  # the coordinator asks again at once, unless it knows of the peer's loss by then


def adopt(
    order: m.Adopt,
    snapshot_stores: dict[int, SnapshotStore],
    secret: str,
    on_moved: Callable[[], None],
    on_done: Callable[[m.Adopted], None],
) -> None:
    """Returns at once. Threads copy from the other nodes, and both callbacks are called in the event loop."""
    loop = asyncio.get_running_loop()
    copied_bytes = {}
    reported_at = time.monotonic()

    def tick() -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _REPORT_EVERY_S and not loop.is_closed():
            reported_at = time.monotonic()
            loop.call_soon_threadsafe(on_moved)

    def fill_one(rank: int) -> None:
        try:
            copied_bytes[rank] = fill(
                snapshot_stores[rank], rank, len(snapshot_stores), order.store_addresses, secret, order.generation, tick
            )
        except (OSError, MemoryError) as error:
            _log.debug("can't fill the snapshot store of rank %d: %r", rank, error)
            time.sleep(_PAUSE_AFTER_FAILURE_S)

    def fill_all() -> None:
        started = time.monotonic()
        threads = [threading.Thread(target=fill_one, args=(rank,), daemon=True) for rank in snapshot_stores]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        holdings = None
        if len(copied_bytes) == len(snapshot_stores):
            holdings = tuple(store.holdings() for store in snapshot_stores.values())
        took_s = time.monotonic() - started
        done = m.Adopted(order.generation, order.group, holdings, sum(copied_bytes.values()), took_s)
        if not loop.is_closed():
            loop.call_soon_threadsafe(on_done, done)

    threading.Thread(target=fill_all, name="samestep-adopt", daemon=True).start()
