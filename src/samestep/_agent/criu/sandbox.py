"""What the agent starts in a worker's place: the first process of the namespaces that the worker lives in.

It holds all that ties the worker to this node: the line to the agent, the console and the log files. So the worker's
tree can be dumped here and restored in another cell, with the same pids, while it still stands by in this one.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import structs

from samestep._agent.criu import criu, cuda, shared_memory, shipping
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses
from samestep._transport.blocking import Connection
from samestep._worker import console
from samestep._worker.transparent import namespaces, pipes, processes

_OF_THE_NODE = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")
_REAP_EVERY_S = 0.02
_DUMP_PAUSES_S = (0.1, 0.2, 0.4, 0.8, 1.6)


class Sandbox:
    def __init__(self, agent: Connection, secret: str, assignment: m.Assignment) -> None:
        self._agent, self._secret = agent, secret
        own = {name: os.environ[name] for name in _OF_THE_NODE if name in os.environ}
        self._assignment = structs.replace(assignment, environment=own | assignment.environment)
        self._pid: int | None = None
        self._tools = threading.Lock()  # held while a tool runs, whose exit status the reaper must not take
        self._is_stopped = False
        self._is_holder = assignment.start == m.Start.FIRST
        self._cuda_pids: list[int] = []
        self._ready_to_dump = threading.Event()
        self._dumping: tuple[shipping.Shipment, threading.Thread] | None = None
        (stdout, to_stdout), (stderr, to_stderr), (orders, to_worker), (reports, to_cell) = (os.pipe() for _ in "1234")
        self._far_ends = [to_stdout, to_stderr, orders, to_cell]
        self._inodes = [os.fstat(fd).st_ino for fd in self._far_ends]
        self._worker = pipes.Duplex(reports, to_worker, m.FromWorker)
        self._relays = [_start(partial(pipes.relay, stdout, 1)), _start(partial(pipes.relay, stderr, 2))]
        self._relays.append(_start(self._pass_on_reports))

    def run(self, outer_pid: int) -> int:
        """Returns the worker's exit status."""
        for number in namespaces.FORWARDED:
            signal.signal(number, lambda number, _frame: self._signal(number))
        if is_first := self._is_holder:
            self._worker.send(self._assignment)
        _start(self._take_orders)
        if is_first:
            self._start_worker(outer_pid)
        else:
            _start(self._take_delivery)
        status = self._await_exit()
        _signal_all(signal.SIGKILL)
        for relay in self._relays:
            relay.join()
        return status

    def _start_worker(self, pid: int) -> None:
        stdout, stderr, *line = self._far_ends
        command = [sys.executable, "-u", "-P", "-m", "samestep._worker.transparent.main", *self._assignment.command]
        contact = json.dumps({"pipes": line, "secret": self._secret})
        variables = {**os.environ, **self._assignment.environment, "SAMESTEP_CELL": contact}
        namespaces.number_pids_from(pid - 1)  # its reaper comes first
        # Kept, or subprocess would reap it.
        self._process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, pass_fds=line,
            start_new_session=True,
        )  # fmt: skip
        self._take_in(self._process.pid)

    def _take_in(self, pid: int) -> None:
        self._pid = pid
        for fd in self._far_ends:
            os.close(fd)

    def _await_exit(self) -> int:
        while True:
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                time.sleep(_REAP_EVERY_S)
            with self._tools, suppress(ChildProcessError):
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == self._pid:
                    return os.waitstatus_to_exitcode(status)

    def _signal(self, number: int) -> None:
        if self._pid is None:
            os._exit(1)
        if self._is_stopped:  # it has been copied, so neither its handlers nor its buffers are this cell's to run out
            _signal_all(signal.SIGKILL)
        else:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _report(self, message: m.FromWorker) -> None:
        with suppress(OSError):
            self._agent.send(message)

    def _pass_on_reports(self) -> None:
        with suppress(EOFError):
            while True:
                if isinstance(message := self._worker.receive(), m.Dumpable):
                    self._ready_to_dump.set()
                else:
                    self._report(message)

    def _take_orders(self) -> None:
        while True:
            match order := self._agent.receive():
                case m.Terminate():
                    self._end_dump()
                    self._signal(order.signal or signal.SIGTERM)
                case m.Dump():
                    self._ready_to_dump.clear()
                    self._worker.send(order)
                    self._ready_to_dump.wait()
                    shipment = shipping.Shipment(order.address, self._secret)
                    self._dumping = (
                        shipment,
                        _start(partial(self._attempt, partial(self._dump, shipment), order.ticket)),
                    )
                case m.Reconnect():
                    self._thaw()
                    self._worker.send(order)
                case m.Hold() | m.Disconnect() | m.Reroute():
                    self._worker.send(order)

    def _attempt(self, work: Callable[[], None], ticket: int | None) -> None:
        try:
            with self._tools:
                work()
        except (SamestepError, OSError) as error:
            criu.clear_images()
            self._report(m.Declined(ticket, str(error)))

    def _list_gpus(self, cuda_pids: list[int]) -> list[str]:
        return cuda.list_gpus(self._assignment.environment.get("CUDA_VISIBLE_DEVICES")) if cuda_pids else []

    def _dump(self, shipment: shipping.Shipment) -> None:
        assert self._pid
        self._cuda_pids = cuda.find_users(processes.list_all())
        cuda.suspend(self._cuda_pids)
        self._is_stopped = True
        files = _dump_when_settled(self._pid, shipment)
        gpus = self._list_gpus(self._cuda_pids)
        manifest = shipping.Manifest(self._pid, self._inodes, self._cuda_pids, gpus, files)
        shipment.send(manifest)

    def _take_delivery(self) -> None:
        listener = addresses.bind(self._assignment.routes.host)
        self._report(m.ReadyForDump(addresses.port_of(listener)))
        self._attempt(partial(self._restore, shipping.accept(listener, self._secret)), None)

    def _restore(self, source: Connection) -> None:
        began_at = time.monotonic()
        manifest = shipping.receive(source)
        copy_s, gpus = time.monotonic() - began_at, self._list_gpus(manifest.cuda_pids)
        self._is_stopped = True
        with shared_memory.unpacking(manifest.shared_memory):
            criu.restore(dict(zip(manifest.pipes, self._far_ends, strict=True)))
        if manifest.cuda_pids:
            # A thread of the process does this work, so it must run. The script waits in its next call to CUDA.
            _signal_all(signal.SIGCONT)
            cuda.resume(manifest.cuda_pids, manifest.gpus, gpus)
        self._take_in(manifest.pid)
        self._worker.send(self._assignment)
        self._report(m.ProcessRestored(sum(manifest.sizes.values()), copy_s))

    def _end_dump(self) -> None:
        if self._dumping:
            (shipment, thread), self._dumping = self._dumping, None
            shipment.call_off()
            thread.join()

    def _thaw(self) -> None:
        self._end_dump()
        if not self._is_holder:
            assert self._pid
            self._is_holder = True
            namespaces.number_pids_from(self._pid)
            self._report(m.Restored())
        if self._is_stopped:
            self._is_stopped = False
            _signal_all(signal.SIGCONT)
        with self._tools:
            cuda.resume(self._cuda_pids)
            self._cuda_pids = []


def _dump_when_settled(pid: int, shipment: shipping.Shipment) -> shared_memory.Files:
    """The tree runs on until it is dumped, and CRIU refuses some passing states: a loader's worker that is exiting."""
    pauses_s = list(_DUMP_PAUSES_S)
    while True:
        try:
            with shared_memory.packing() as files:
                criu.dump(pid)
            return files
        except criu.Failed as error:
            if "TCP" in str(error) and (peers := processes.name_peers(processes.list_all())):
                cure = "close it, or put tcp-close in CRIU's configuration"
                raise SamestepError(f"it has a TCP connection of its own, to {', '.join(peers)}; {cure}") from None
            if not pauses_s or shipment.is_called_off:
                raise
        time.sleep(pauses_s.pop(0))


def _signal_all(number: int) -> None:
    assert os.getpid() == 1  # so this reaches no further than the cell's pid namespace
    with suppress(ProcessLookupError):
        os.kill(-1, number)


def _start(work: Callable[[], None]) -> threading.Thread:
    def work_or_end() -> None:
        try:
            work()
        except Exception as error:
            if not isinstance(error, ConnectionError):  # else the agent is gone, and no process may outlive the job
                print(f"samestep: {error}", file=sys.stderr)
            os._exit(1)

    thread = threading.Thread(target=work_or_end, daemon=True)
    thread.start()
    return thread


def _main(contact: dict[str, Any], outer_pid: int) -> int:
    agent = Connection.open(tuple(contact["address"]), contact["secret"], m.ToWorker)
    agent.send(m.Hello(contact["name"], outer_pid))
    assignment: m.Assignment = agent.receive()
    for fd, path in ((1, assignment.stdout), (2, assignment.stderr)):
        if path:
            console.redirect(fd, path)
    return Sandbox(agent, contact["secret"], assignment).run(outer_pid)


if __name__ == "__main__":
    namespaces.run_as_init(partial(_main, json.loads(os.environ.pop("SAMESTEP_AGENT"))))
