"""A worker's line to its agent: a thread that takes orders and sends heartbeats while the script runs."""

import gc
import io
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from samestep._protocol import messages as m
from samestep._protocol.cluster import Routes
from samestep._transport import liveness_lock
from samestep._transport.blocking import Connection

HEARTBEAT_S = 0.2


def flush_files() -> None:
    for obj in gc.get_objects():
        if type(obj) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, RuntimeError):
                obj.flush()


def leave(status: int) -> NoReturn:
    """Without the script's `finally` blocks and exit handlers: the job is not over, so they would be wrong."""
    flush_files()
    os._exit(status)


class Control:
    def __init__(self, connection: Connection, routes: Routes) -> None:
        self.routes = routes
        self._connection = connection
        self._inbox: queue.SimpleQueue[m.Order] = queue.SimpleQueue()
        self._soon: queue.SimpleQueue[m.FromWorker] = queue.SimpleQueue()
        self.activity: Callable[[], m.Activity] = m.Activity
        self.on_halt: Callable[[int], None] = lambda generation: None
        self.on_abort: Callable[[], None] = lambda: None
        self.on_heartbeat: Callable[[], None] = lambda: None
        self.halted_by = -1
        self.gate: int | None = None
        self.proposals: set[m.StepRequest] = set()
        self.dismissed = False
        threading.Thread(target=self._listen, name="samestep-control", daemon=True).start()

    def send(self, message: m.FromWorker) -> None:
        with suppress(OSError):  # the listening thread deals with a lost agent
            self._connection.send(message)

    def send_soon(self, message: m.FromWorker) -> None:
        """For signal handlers, which may have interrupted a send."""
        self._soon.put(message)

    def next_order(self) -> m.Order:
        order = self._inbox.get()
        if isinstance(order, m.Terminate):
            leave(1)  # the script's handler has run, and chose not to exit
        return order

    def _listen(self) -> None:
        self._liveness_lock = liveness_lock.hold()  # before the first heartbeat, at which the agent looks for it
        poller, beat_at = select.poll(), 0.0
        poller.register(self._connection.socket, select.POLLIN)
        try:
            while True:
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + HEARTBEAT_S
                    while not self._soon.empty():
                        self.send(self._soon.get())
                    self.on_heartbeat()
                    self.send(self.activity())
                if poller.poll(max(0.0, beat_at - time.monotonic()) * 1000):
                    self._obey(self._connection.receive())
        except OSError:
            os.killpg(0, signal.SIGKILL)  # the agent is gone, and no process may outlive the job

    def _obey(self, order: m.ToWorker) -> None:
        match order:
            case m.Assignment() | m.Imports() | m.StartGpu() | m.Fork():
                return
            case m.Reroute():
                self.routes = order.routes
                return
            case m.Halt():
                self.proposals.clear()
                self.halted_by = order.generation
                self.on_halt(order.generation)
            case m.Abort():
                self.on_abort()
                return
            case m.Propose():
                self.proposals.add(order.step_request)
                return
            case m.HoldAtStep():
                self.gate = order.step
            case m.Terminate():
                self.dismissed = True
                if not order.signal:
                    leave(0)
                signal.pthread_kill(threading.main_thread().ident or 0, order.signal)
        self._inbox.put(order)
