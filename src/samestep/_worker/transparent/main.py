"""The program inside a sandbox: runs the script as Python would, beside a thread that readies it for a move."""

import atexit
import json
import os
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from msgspec import structs

from samestep._compat.process import bind_to_numa_node
from samestep._import_hooks import after_import
from samestep._protocol import messages as m
from samestep._protocol.cluster import Routes
from samestep._protocol.errors import SamestepError
from samestep._worker import script
from samestep._worker.control import HEARTBEAT_S
from samestep._worker.transparent import namespaces
from samestep._worker.transparent.gate import Gate
from samestep._worker.transparent.pipes import Duplex

if TYPE_CHECKING:
    from samestep._worker.transparent.patches import TorchPatches


class TransparentWorker:
    """Follows the orders of a move: Hold, Disconnect, Dump and Reconnect. After a dump, a copy of it gets the last."""

    def __init__(self, sandbox: Duplex, secret: str, assignment: m.Assignment) -> None:
        self._sandbox = sandbox
        self._secret = secret
        self._assignment = assignment
        self._pid = os.getpid()
        self._routes = assignment.routes
        self._generation = assignment.generation
        self._given = dict(assignment.environment)
        self._gate = Gate(assignment.rank, sandbox.send)
        self._lock = threading.RLock()  # held while disconnected, so that nothing makes or inherits a connection
        self._is_disconnected = False
        self._patches: TorchPatches | None = None

    def install(self) -> None:
        after_import("multiprocessing", _keep_sockets_private)
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._after_fork
        )
        atexit.register(self._leave)
        after_import("torch", self._on_torch)
        for work in (self._take_orders, self._send_heartbeats):
            threading.Thread(target=work, name="samestep-control", daemon=True).start()

    def _on_torch(self, _torch: object) -> None:
        from samestep._worker.transparent.patches import TorchPatches

        if self._assignment.numa_binding:
            bind_to_numa_node(self._assignment.numa_binding)
        with self._lock:
            assignment = structs.replace(self._assignment, generation=self._generation)  # it may have moved already
            self._patches = TorchPatches(assignment, self._secret, lambda: self._routes, self._gate, self._lock)
            self._patches.install()

    def _after_fork(self) -> None:
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]
        if self._patches and os.getppid() == self._pid:
            self._patches.after_fork()

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self._gate.leave()
            self._sandbox.send(self._activity())
            self._sandbox.send(m.Acknowledged(None, self._activity().steps))
            if self._patches:
                self._patches.pool.close()

    def _activity(self) -> m.Activity:
        return m.Activity(m.Region.BETWEEN, steps=self._patches.steps if self._patches else 0)

    def _send_heartbeats(self) -> None:
        while True:
            self._sandbox.send(self._activity())
            time.sleep(HEARTBEAT_S)

    def _take_orders(self) -> None:
        try:
            while True:
                self._obey(self._sandbox.receive())
        except Exception:
            traceback.print_exc()
            os._exit(1)  # the script would wait at the gate for good

    def _obey(self, order: m.ToWorker) -> None:
        match order:
            case m.Assignment():
                self._set_variables(order.environment)
                self._reroute(order.routes)
            case m.Reroute():
                self._reroute(order.routes)
            case m.Hold():
                self._gate.hold(order)
                threading.Thread(target=self._await_quiet, args=(order.ticket,), daemon=True).start()
            case m.Disconnect():
                self._lock.acquire()
                self._is_disconnected = True
                if self._patches:
                    self._patches.disconnect()
                self._sandbox.send(m.Acknowledged(order.ticket, self._activity().steps))
            case m.Dump():
                try:
                    if self._patches and order.takes_store:
                        self._patches.store.pack()
                except RuntimeError as error:
                    self._sandbox.send(m.Declined(order.ticket, f"the job's store could not be read: {error}"))
                self._sandbox.send(m.Dumpable())
            case m.Reconnect():
                self._reconnect(order.generation)

    def _await_quiet(self, ticket: int) -> None:
        try:
            if self._gate.await_quiet(ticket, lambda: self._patches.dispatcher.drain() if self._patches else None):
                self._sandbox.send(m.Acknowledged(ticket, self._activity().steps))
        except SamestepError as error:
            self._sandbox.send(m.Declined(ticket, str(error)))

    def _reconnect(self, generation: int) -> None:
        if self._is_disconnected:
            self._generation = generation
            self._is_disconnected = False
            if self._patches:
                self._patches.reconnect(generation)
            self._lock.release()
        self._sandbox.send(m.Running(generation))
        self._gate.open()

    def _reroute(self, routes: Routes) -> None:
        if routes.store != self._routes.store:
            self._set_variables({"MASTER_ADDR": routes.store[0], "MASTER_PORT": str(routes.store[1])})
        self._routes = routes

    def _set_variables(self, variables: dict[str, str]) -> None:
        """But for those that the script has set itself."""
        os.environ.update(
            {name: new for name, new in variables.items() if os.environ.get(name) == self._given.get(name)}
        )
        self._given.update(variables)


def _keep_sockets_private(multiprocessing: Any) -> None:
    """A restored DataLoader binds its socket anew, which must not take it from the original."""
    multiprocessing.current_process()._config["tempdir"] = str(namespaces.PRIVATE)


def main() -> None:
    namespaces.take_own_clocks()
    namespaces.fork_under_reaper()
    contact = json.loads(os.environ.pop("SAMESTEP_CELL"))
    for fd in contact["pipes"]:
        os.set_inheritable(fd, False)
    sandbox = Duplex(contact["pipes"][0], contact["pipes"][1], m.ToWorker)
    assignment: m.Assignment = sandbox.receive()
    TransparentWorker(sandbox, contact["secret"], assignment).install()
    try:
        script.run_script(assignment)
    except Exception as error:
        script.print_exception(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
