"""What the agent starts in a worker's place: the first process of the namespaces that the worker lives in.

It holds all that ties the worker to this node: the connection to the agent, the console and the log files. So the
worker's tree can be dumped here and restored in another sandbox, with the same pids, while it waits in this one.
"""

import json
import logging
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

from samestep import _logging
from samestep._agent.criu import criu, cuda, dump_transfer, shared_memory
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses
from samestep._transport.blocking import Connection
from samestep._worker import console
from samestep._worker.transparent import namespaces, pipes, processes

_log = logging.getLogger(__name__)

_NODE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES")
_REAP_EVERY_S = 0.02
_DUMP_PAUSES_S = (0.1, 0.2, 0.4, 0.8, 1.6)


class Sandbox:
    """Starts a worker or restores one from a dump, and relays its messages and output through pipes.

    Of a worker and its restored copy, only one may go on: both wait until one of them is ordered to reconnect.
    """

    def __init__(self, agent: Connection, secret: str, assignment: m.Assignment) -> None:
        self._agent = agent
        self._secret = secret
        own = {name: os.environ[name] for name in _NODE_VARIABLES if name in os.environ}
        self._assignment = structs.replace(assignment, environment=own | assignment.environment)
        self._pid: int | None = None
        self._tool_lock = threading.Lock()  # held while a tool runs, whose exit status the reaper must not take
        self._is_stopped = False
        self._is_holder = assignment.start == m.Start.FIRST
        self._cuda_pids: list[int] = []
        self._ready_to_dump = threading.Event()
        self._dumping: tuple[dump_transfer.DumpSender, threading.Thread] | None = None
        stdout, to_stdout = os.pipe()
        stderr, to_stderr = os.pipe()
        orders, to_worker = os.pipe()
        reports, to_sandbox = os.pipe()
        self._worker_fds = [to_stdout, to_stderr, orders, to_sandbox]
        self._inodes = [os.fstat(fd).st_ino for fd in self._worker_fds]
        self._worker = pipes.Duplex(reports, to_worker, m.FromWorker)
        self._relays = [_start_thread(partial(pipes.relay, stdout, 1)), _start_thread(partial(pipes.relay, stderr, 2))]
        self._relays.append(_start_thread(self._relay_reports))

    def run(self, outer_pid: int) -> int:
        """Returns the worker's exit status."""
        for number in namespaces.FORWARDED:
            signal.signal(number, lambda number, _frame: self._signal(number))
        is_first = self._is_holder  # read once, since an order can change it
        if is_first:
            self._worker.send(self._assignment)
        _start_thread(self._follow_orders)
        if is_first:
            self._start_worker(outer_pid)
        else:
            _start_thread(self._receive_dump)
        status = self._await_exit()
        _signal_all(signal.SIGKILL)
        for relay in self._relays:
            relay.join()
        return status

    def _start_worker(self, pid: int) -> None:
        stdout, stderr, *control_fds = self._worker_fds
        command = [sys.executable, "-u", "-P", "-m", "samestep._worker.transparent.main", *self._assignment.command]
        contact = json.dumps({"pipes": control_fds, "secret": self._secret})
        variables = {**os.environ, **self._assignment.environment, "SAMESTEP_CELL": contact}
        namespaces.number_pids_from(pid - 1)  # its reaper comes first
        # The object is kept, because subprocess would otherwise reap the worker.
        self._process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, pass_fds=control_fds,
            start_new_session=True,
        )  # fmt: skip
        self._on_worker_started(self._process.pid)

    def _on_worker_started(self, pid: int) -> None:
        self._pid = pid
        for fd in self._worker_fds:
            os.close(fd)

    def _await_exit(self) -> int:
        while True:
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                time.sleep(_REAP_EVERY_S)
            with self._tool_lock, suppress(ChildProcessError):
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == self._pid:
                    return os.waitstatus_to_exitcode(status)

    def _signal(self, number: int) -> None:
        if self._pid is None:
            os._exit(1)
        if self._is_stopped:  # a copy exists, so this one must neither run its handlers nor flush its buffers
            _signal_all(signal.SIGKILL)
        else:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _report(self, message: m.FromWorker) -> None:
        with suppress(OSError):
            self._agent.send(message)

    def _relay_reports(self) -> None:
        with suppress(EOFError):
            while True:
                message = self._worker.receive()
                if isinstance(message, m.Dumpable):
                    self._ready_to_dump.set()
                else:
                    self._report(message)

    def _follow_orders(self) -> None:
        while True:
            order = self._agent.receive()
            _log.debug("order: %s", type(order).__name__)
            match order:
                case m.Terminate():
                    self._end_dump()
                    self._signal(order.signal or signal.SIGTERM)
                case m.Dump():
                    self._ready_to_dump.clear()
                    self._worker.send(order)
                    self._ready_to_dump.wait()
                    sender = dump_transfer.DumpSender(order.address, self._secret)
                    thread = _start_thread(partial(self._run_or_decline, partial(self._dump, sender), order.ticket))
                    self._dumping = sender, thread
                case m.Reconnect():
                    self._resume_worker()
                    self._worker.send(order)
                case m.Hold() | m.Disconnect() | m.Reroute():
                    self._worker.send(order)

    def _run_or_decline(self, work: Callable[[], None], ticket: int | None) -> None:
        try:
            with self._tool_lock:
                work()
        except (SamestepError, OSError) as error:
            _log.debug("the dump or restore failed: %s", error)
            criu.clear_images()
            self._report(m.Declined(ticket, str(error)))

    def _list_gpus(self, cuda_pids: list[int]) -> list[str]:
        return cuda.list_gpus(self._assignment.environment.get("CUDA_VISIBLE_DEVICES")) if cuda_pids else []

    def _dump(self, sender: dump_transfer.DumpSender) -> None:
        assert self._pid
        self._cuda_pids = cuda.find_users(processes.list_all())
        cuda.suspend(self._cuda_pids)
        self._is_stopped = True
        files = _dump_when_settled(self._pid, sender)
        gpus = self._list_gpus(self._cuda_pids)
        manifest = dump_transfer.DumpManifest(self._pid, self._inodes, self._cuda_pids, gpus, files)
        sender.send(manifest)

    def _receive_dump(self) -> None:
        listener = addresses.bind(self._assignment.routes.host)
        self._report(m.ReadyForDump(addresses.port_of(listener)))
        self._run_or_decline(partial(self._restore, dump_transfer.accept(listener, self._secret)), None)

    def _restore(self, source: Connection) -> None:
        began_at = time.monotonic()
        manifest = dump_transfer.receive(source)
        copy_s = time.monotonic() - began_at
        gpus = self._list_gpus(manifest.cuda_pids)
        self._is_stopped = True
        with shared_memory.unpacking(manifest.shared_memory):
            criu.restore(dict(zip(manifest.pipes, self._worker_fds, strict=True)))
        if manifest.cuda_pids:
            # A thread of the process does this work, so it must run. The script waits in its next call to CUDA.
            _signal_all(signal.SIGCONT)
            cuda.resume(manifest.cuda_pids, manifest.gpus, gpus)
        self._on_worker_started(manifest.pid)
        self._worker.send(self._assignment)
        self._report(m.ProcessRestored(sum(manifest.sizes.values()), copy_s))

    def _end_dump(self) -> None:
        if self._dumping:
            sender, thread = self._dumping
            self._dumping = None
            sender.cancel()
            thread.join()

    def _resume_worker(self) -> None:
        self._end_dump()
        if not self._is_holder:
            assert self._pid
            self._is_holder = True
            namespaces.number_pids_from(self._pid)
            self._report(m.Restored())
        if self._is_stopped:
            self._is_stopped = False
            _signal_all(signal.SIGCONT)
        with self._tool_lock:
            cuda.resume(self._cuda_pids)
            self._cuda_pids = []


def _dump_when_settled(pid: int, sender: dump_transfer.DumpSender) -> shared_memory.Files:
    """The tree runs on until it is dumped, and CRIU refuses some passing states: a loader's worker that is exiting."""
    pauses_s = list(_DUMP_PAUSES_S)
    while True:
        try:
            with shared_memory.packing() as files:
                criu.dump(pid)
            return files
        except criu.Failed as error:
            peers = processes.name_peers(processes.list_all()) if "TCP" in error.criu_error else []
            if peers:
                cure = "close it, or put tcp-close in CRIU's configuration"
                raise SamestepError(f"it has a TCP connection of its own, to {', '.join(peers)}; {cure}") from None
            if not pauses_s or sender.is_cancelled:
                raise
        time.sleep(pauses_s.pop(0))


def _signal_all(number: int) -> None:
    assert os.getpid() == 1  # so this reaches no further than the sandbox's pid namespace
    with suppress(ProcessLookupError):
        os.kill(-1, number)


def _start_thread(work: Callable[[], None]) -> threading.Thread:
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
    _logging.configure()
    agent = Connection.open(tuple(contact["address"]), contact["secret"], m.ToWorker)
    agent.send(m.Hello(contact["name"], outer_pid))
    assignment: m.Assignment = agent.receive()
    for fd, path in ((1, assignment.stdout), (2, assignment.stderr)):
        if path:
            console.redirect(fd, path)
    return Sandbox(agent, contact["secret"], assignment).run(outer_pid)


if __name__ == "__main__":
    namespaces.run_as_init(partial(_main, json.loads(os.environ.pop("SAMESTEP_AGENT"))))
