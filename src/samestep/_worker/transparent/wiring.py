"""Puts our groups and our store in place of torch's, and takes all their connections down and up again."""

import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from samestep._protocol.cluster import Routes
from samestep._protocol.messages import Assignment
from samestep._transport import addresses
from samestep._worker.collectives import group
from samestep._worker.transparent.gate import Gate
from samestep._worker.transparent.groups import CountingDispatcher, Plugs
from samestep._worker.transparent.store import StoreLine


class Wiring:
    def __init__(
        self, assignment: Assignment, secret: str, routes: Callable[[], Routes], gate: Gate, lock: threading.RLock
    ) -> None:
        self._routes = routes
        self.plugs = Plugs(assignment, secret, routes, gate, lock)
        self.dispatcher = CountingDispatcher(self.plugs, gate)
        self.store = StoreLine(lambda: routes().store, lock)
        self.store_ports = {routes().store[1]}  # a script may have read MASTER_PORT before a move
        self.steps = 0
        self._updates: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def install(self) -> None:
        group.c10d._new_process_group_helper = group.install(self.dispatcher, group.c10d._new_process_group_helper)
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
        native = rendezvous._create_c10d_store

        def create_store(hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, *more: Any) -> Any:
            if port in self.store_ports:
                return self.store.new_store(timeout)
            return native(hostname, port, rank, world_size, timeout, *more)

        rendezvous._create_c10d_store = create_store
        register_optimizer_step_post_hook(self._count_update)

    def _count_update(self, optimizer: object, *_: Any) -> None:
        """The nearest thing to a step in a script that marks none."""
        if not torch.compiler.is_compiling():
            self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
            self.steps = max(self.steps, self._updates[optimizer])

    def unplug(self) -> None:
        self.plugs.unplug()
        self.store.hang_up()

    def plug_in(self, generation: int) -> None:
        self.store_ports.add(self._routes().store[1])
        self.store.unpack()  # first: no other rank goes on until we have connected
        self.plugs.rejoin(generation)
        self.plugs.await_all()

    def after_fork(self) -> None:
        host, port = self._routes().store
        self.plugs.drop_inherited((addresses.resolve(host), port))
