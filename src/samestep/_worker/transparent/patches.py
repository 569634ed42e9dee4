"""Puts our groups and our store in place of torch's, and takes all their connections down and up again."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from samestep._compat import c10d
from samestep._protocol.cluster import Routes
from samestep._protocol.messages import Assignment
from samestep._transport import addresses
from samestep._worker.collectives import group
from samestep._worker.transparent.gate import Gate
from samestep._worker.transparent.groups import CountingDispatcher, MovablePool
from samestep._worker.transparent.store import StoreClient


class TorchPatches:
    def __init__(
        self, assignment: Assignment, secret: str, routes: Callable[[], Routes], gate: Gate, lock: threading.RLock
    ) -> None:
        self._routes = routes
        self.pool = MovablePool(assignment, secret, routes, gate, lock)
        self.dispatcher = CountingDispatcher(self.pool, gate)
        self.store = StoreClient(lambda: routes().store, lock)
        # A script may have read MASTER_PORT before a move.
        self._store_ports = {assignment.routes.store[1], routes().store[1]}
        self.steps = 0
        self._updates: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def install(self) -> None:
        group.install(self.dispatcher)
        c10d.replace_store(self._create_store)
        register_optimizer_step_post_hook(self._count_update)

    def _create_store(self, port: int, timeout: timedelta) -> torch.distributed.Store | None:
        return self.store.new_store(timeout) if port in self._store_ports else None

    def _count_update(self, optimizer: object, *_: Any) -> None:
        """The nearest thing to a step in a script that marks none."""
        if not torch.compiler.is_compiling():
            self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
            self.steps = max(self.steps, self._updates[optimizer])

    def disconnect(self) -> None:
        self.pool.disconnect()
        self.store.disconnect()

    def reconnect(self, generation: int) -> None:
        self._store_ports.add(self._routes().store[1])
        self.store.unpack()  # first: no other rank goes on until we have connected
        self.pool.reconnect(generation)
        self.pool.await_all()

    def after_fork(self) -> None:
        host, port = self._routes().store
        self.pool.drop_inherited((addresses.resolve(host), port))
