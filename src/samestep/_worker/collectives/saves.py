"""Takes a save of `torch.distributed.checkpoint` in a background thread, as `async_save` makes it, through a recovery.

If the replacement begins the same save, all ranks write it again from its start. If not, the lost worker's part is
gone: the save ends without an error and without its metadata, and the job names it.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from samestep._compat import c10d
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.collectives.group import StableGroup, carried_identity
from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.specs import SHORTEST_TIMEOUT
from samestep._worker.collectives.threads import Notices, ThreadCollectives

_POLL_S = 0.01


class BackgroundSaves:
    def __init__(self, dispatcher: Dispatcher, threads: ThreadCollectives, notices: Notices, world_size: int) -> None:
        self._dispatcher = dispatcher
        self._threads = threads
        self._notices = notices
        self._world_size = world_size
        self._under_way: dict[Future[Any], str] = {}
        self._inherited: list[str] = []
        self._in_order: ThreadPoolExecutor | None = None

    def install(self) -> None:
        c10d.route_saves(self._save, self._note_start, self._in_place_of_process)

    @property
    def under_way(self) -> list[str]:
        return [name for future, name in self._under_way.copy().items() if not future.done()]

    def adopt(self, under_way: list[str]) -> None:
        self._inherited = under_way

    def _note_start(self, future: Future[Any], name: str) -> None:
        self._under_way[future] = name
        future.add_done_callback(self._under_way.pop)

    def _save(self, group: Any, name: str, save: Callable[[], Any]) -> Any:
        if not (isinstance(group, StableGroup) and self._dispatcher.is_in_other_thread()):
            return save()
        results = [None]
        try:
            self._threads.run_whole(group.settled_spec(), lambda: results.append(save()))
        except Aborted:
            self._notices.warn(
                f"the checkpoint {name} is incomplete, because a failure interrupted its save in the background; "
                "don't load it. Training and later saves are not affected"
            )
        return results[-1]

    def _in_place_of_process(self, group: Any, save: Callable[[Any], Any]) -> Future[Any]:
        """torch's process has a group that we can't rebuild. Like it, this thread has a group of its own."""
        if self._in_order is None:
            self._in_order = ThreadPoolExecutor(1, "samestep-save")
            self._notices.warn("async_save runs in a thread, since a replacement could not join its processes")
        ranks = group.spec.ranks
        name = f"saves-{blake2b(repr(ranks).encode(), digest_size=6).hexdigest()}"
        own = next((each for each in c10d.open_groups() if each.group_name == name), None)
        if own is None:
            with carried_identity(name, name, 0, is_open=True):
                own = c10d.make_group_alone(name, ranks, "gloo", SHORTEST_TIMEOUT, None, "async_save")
        return self._in_order.submit(save, own)

    def name_inherited(self) -> None:
        """Once a replacement has joined. A survivor would know how the lost worker's saves ended, and say so itself."""
        names = self._inherited
        self._inherited = []
        generation = self._dispatcher.pool.generation

        def name_each() -> None:
            with suppress(Aborted):
                offers = self._threads.read_offers(generation, range(self._world_size))
                for name in () if any(offer.is_survivor for offer in offers) else names:
                    self._notices.warn(
                        f"the checkpoint {name} may be incomplete, because it was being saved in the background "
                        "when all workers ended"
                    )

        if names:
            threading.Thread(target=name_each, name="samestep-offers", daemon=True).start()

    def await_all(self) -> None:
        """At the script's end, where Python would wait for them only after our groups are gone."""
        while self.under_way:
            if self._dispatcher.pool.is_aborted:
                self._dispatcher.recover()
            time.sleep(_POLL_S)
