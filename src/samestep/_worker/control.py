"""A worker's connection to its agent: a thread that receives orders and sends heartbeats while the script runs."""

import gc
import io
import logging
import os
import queue
import select
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn, Protocol

from msgspec import structs

from samestep._protocol import messages as m
from samestep._protocol.cluster import Routes
from samestep._transport import liveness_lock
from samestep._transport.blocking import Connection
from samestep._worker.stack_watch import GilFreeDump, StackWatch, take_thread_stacks

HEARTBEAT_S = 0.2

_log = logging.getLogger(__name__)


def flush_files() -> None:
    for obj in gc.get_objects():
        if type(obj) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, RuntimeError):
                obj.flush()


def exit_now(status: int) -> NoReturn:
    """Without the script's `finally` blocks and exit handlers: the job is not over, so they would be wrong."""
    flush_files()
    os._exit(status)


class Subscriber(Protocol):
    """Both are called in the control thread, and must not block."""

    def on_order_arrived(self, order: m.Order) -> None: ...
    def on_heartbeat(self) -> m.Activity: ...


class Control:
    """Each order goes to the subscriber at once, and then into a queue for the script's thread."""

    def __init__(self, connection: Connection, routes: Routes, stack_file: str) -> None:
        self.routes = routes
        self.is_terminating = False
        self.stack_watch = StackWatch()
        self._dump = GilFreeDump(stack_file)
        self._connection = connection
        self._inbox: queue.SimpleQueue[m.Order] = queue.SimpleQueue()
        self._deferred: queue.SimpleQueue[m.FromWorker] = queue.SimpleQueue()
        self._subscriber: Subscriber | None = None
        self._early_orders: list[m.Order] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, name="samestep-control", daemon=True).start()

    def subscribe(self, subscriber: Subscriber) -> None:
        """It first hears of the orders that came while the script was importing torch."""
        with self._lock:
            self._subscriber = subscriber
            for order in self._early_orders:
                subscriber.on_order_arrived(order)
            self._early_orders.clear()

    def send(self, message: m.FromWorker) -> None:
        with suppress(OSError):  # the control thread deals with a lost agent
            self._connection.send(message)

    def send_soon(self, message: m.FromWorker) -> None:
        """For signal handlers, which may have interrupted a send."""
        self._deferred.put(message)

    def warn(self, text: str) -> None:
        self.send(m.WorkerNotice(f"warning: {text}"))

    def report_inexact(self, text: str) -> None:
        """Says why the job may not go on with the same bits after the recovery under way, or else the latest."""
        self.send(m.WorkerNotice(text, inexact=True))

    def report_uncarried(self, text: str) -> None:
        """Names state that a replacement would not get, and the cure, before any failure has lost it."""
        self.send(m.WorkerNotice(f"warning: {text}", uncarried=True))

    def report_and_exit(self, report: m.Raised) -> NoReturn:
        flush_files()
        self.send(report)
        threading.Event().wait(60)  # for the agent, which must read the report before it sees the exit
        exit_now(1)

    def next_order(self) -> m.Order:
        order = self._inbox.get()
        if isinstance(order, m.Terminate):
            exit_now(1)  # the script's handler has run, and chose not to exit
        return order

    def _listen(self) -> None:
        self._liveness_lock = liveness_lock.hold()  # before the first heartbeat, at which the agent looks for it
        poller = select.poll()
        poller.register(self._connection.socket, select.POLLIN)
        next_heartbeat_at = 0.0
        try:
            while True:
                if time.monotonic() >= next_heartbeat_at:
                    next_heartbeat_at = time.monotonic() + HEARTBEAT_S
                    self._send_heartbeat()
                if poller.poll(max(0.0, next_heartbeat_at - time.monotonic()) * 1000):
                    self._receive(self._connection.receive())
        except OSError:
            os.killpg(0, signal.SIGKILL)  # the agent is gone, and no process may outlive the job

    def _send_heartbeat(self) -> None:
        self._dump.keep_ready()
        while not self._deferred.empty():
            self.send(self._deferred.get())
        if self._subscriber is None:
            self.send(m.Activity())
            return
        activity = self._subscriber.on_heartbeat()
        self.send(structs.replace(activity, stack_changes=self.stack_watch.count_changes(activity)))

    def _receive(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Reroute):
            self.routes = message.routes
            return
        if isinstance(message, m.AskOwnStacks):
            self._dump.keep_ready()
            self.send(m.OwnStacks(take_thread_stacks()))
            return
        if isinstance(message, m.Assignment | m.Imports | m.StartGpu | m.Fork):
            return  # meant for the spare that this process was
        _log.debug("received %s", message)
        if isinstance(message, m.Terminate):
            self._terminate(message.signal)
        with self._lock:
            if self._subscriber:
                self._subscriber.on_order_arrived(message)
            else:
                self._early_orders.append(message)
        self._inbox.put(message)

    def _terminate(self, signal_number: int) -> None:
        self.is_terminating = True
        if not signal_number:
            exit_now(0)
        signal.pthread_kill(threading.main_thread().ident or 0, signal_number)
