"""The program inside a cell: runs the script as Python would, beside a thread that readies it for a move."""

import atexit
import json
import os
import sys
import threading
import time
import traceback
from typing import TYPE_CHECKING, Any

from samestep._import_hooks import after_import
from samestep._protocol import messages as m
from samestep._protocol.cluster import Routes
from samestep._protocol.errors import SamestepError
from samestep._worker import bootstrap, runtime
from samestep._worker.control import HEARTBEAT_S
from samestep._worker.transparent import namespaces
from samestep._worker.transparent.gate import Gate
from samestep._worker.transparent.pipes import Duplex

if TYPE_CHECKING:
    from samestep._worker.transparent.wiring import Wiring


class TransparentWorker:
    def __init__(self, cell: Duplex, secret: str, assignment: m.Assignment) -> None:
        self._cell, self._secret, self._assignment = cell, secret, assignment
        self._pid, self._routes, self._generation = os.getpid(), assignment.routes, assignment.generation
        self._given = dict(assignment.environment)
        self._gate = Gate(assignment.rank, cell.send)
        self._lock = threading.RLock()  # held while unplugged, so that nothing makes or inherits a connection
        self._is_unplugged = False
        self._wiring: Wiring | None = None

    def install(self) -> None:
        after_import("multiprocessing", _keep_sockets_private)
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._after_fork
        )
        atexit.register(self._leave)
        after_import("torch", self._on_torch)
        for work in (self._take_orders, self._beat):
            threading.Thread(target=work, name="samestep-control", daemon=True).start()

    def _on_torch(self, _torch: object) -> None:
        from samestep._worker.transparent.wiring import Wiring

        if self._assignment.numa_binding:
            runtime._bind_to_numa_node(self._assignment.numa_binding)
        with self._lock:
            self._wiring = Wiring(self._assignment, self._secret, lambda: self._routes, self._gate, self._lock)
            self._wiring.plugs.generation = self._generation
            self._wiring.store_ports.add(self._assignment.routes.store[1])
            self._wiring.install()

    def _after_fork(self) -> None:
        self._lock._at_fork_reinit()  # type: ignore[attr-defined]
        if self._wiring and os.getppid() == self._pid:
            self._wiring.after_fork()

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self._gate.leave()
            self._cell.send(self._activity())
            self._cell.send(m.Acknowledged(None, self._activity().steps))
            if self._wiring:
                self._wiring.plugs.close()

    def _activity(self) -> m.Activity:
        return m.Activity(m.Region.BETWEEN, steps=self._wiring.steps if self._wiring else 0)

    def _beat(self) -> None:
        while True:
            self._cell.send(self._activity())
            time.sleep(HEARTBEAT_S)

    def _take_orders(self) -> None:
        try:
            while True:
                self._obey(self._cell.receive())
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
                threading.Thread(target=self._come_to_rest, args=(order.ticket,), daemon=True).start()
            case m.Disconnect():
                self._lock.acquire()
                self._is_unplugged = True
                if self._wiring:
                    self._wiring.unplug()
                self._cell.send(m.Acknowledged(order.ticket, self._activity().steps))
            case m.Dump():
                try:
                    if self._wiring and order.takes_store:
                        self._wiring.store.pack()
                except RuntimeError as error:
                    self._cell.send(m.Declined(order.ticket, f"the job's store could not be read: {error}"))
                self._cell.send(m.Dumpable())
            case m.Reconnect():
                self._thaw(order.generation)

    def _come_to_rest(self, ticket: int) -> None:
        try:
            if self._gate.await_quiet(ticket, lambda: self._wiring.dispatcher.drain() if self._wiring else None):
                self._cell.send(m.Acknowledged(ticket, self._activity().steps))
        except SamestepError as error:
            self._cell.send(m.Declined(ticket, str(error)))

    def _thaw(self, generation: int) -> None:
        if self._is_unplugged:
            self._generation, self._is_unplugged = generation, False
            if self._wiring:
                self._wiring.plug_in(generation)
            self._lock.release()
        self._cell.send(m.Running(generation))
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
    cell = Duplex(contact["pipes"][0], contact["pipes"][1], m.ToWorker)
    assignment: m.Assignment = cell.receive()
    TransparentWorker(cell, contact["secret"], assignment).install()
    try:
        bootstrap.run_script(assignment)
    except Exception as error:
        sys.excepthook(type(error), bootstrap.without_our_frames(error), error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    main()
