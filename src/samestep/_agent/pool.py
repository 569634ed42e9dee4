"""The node's Python processes: workers, spares, and the fork server that spares are forked from."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

from msgspec import structs

from samestep._agent import environment
from samestep._agent.children import Children, signal_group
from samestep._agent.devices import Devices, GpuView
from samestep._agent.gpu_spares import GpuSpares
from samestep._agent.launch import AgentSettings
from samestep._agent.process import Process
from samestep._agent.worker_record import WorkerRecord
from samestep._protocol import messages as m
from samestep._snapshots.store import SnapshotStore
from samestep._transport.liveness_lock import LivenessLock
from samestep._transport.streams import Stream

_MOST_FORK_SERVERS = 5
_BOOTSTRAP = "samestep._worker.bootstrap"


class Pool:
    def __init__(
        self,
        settings: AgentSettings,
        agent: str,
        children: Children,
        devices: Devices,
        report: Callable[[m.FromAgent], None],
    ) -> None:
        self._devices = devices
        self._gpu_spares = GpuSpares(self._fork_onto_gpu, self.kill)
        self.uses_gpu = False
        self._settings, self._agent, self._children, self._report = settings, agent, children, report
        self._nodes, self._wanted = 1, settings.spares
        self.holders: dict[int, Process] = {}  # by rank; one that has exited stays until another is launched
        self.shares_imports = False
        self.imports: list[m.Imports] = []
        self._imported: set[str] = set()
        self._fork_server: Process | None = None
        self._fork_servers = self._spares_made = 0
        self._has_attached = self._is_vouched_for = False
        self.contact: dict[str, object] = {}
        self.processes: dict[str, Process] = {}
        self.on_exit: Callable[[Process], None] = lambda process: None
        self.is_closing = False

    def assigned(self) -> list[Process]:
        return [process for process in self.processes.values() if process.assignment]

    def rank_slot(
        self, name: str, assignment: m.Assignment, snapshot_store: SnapshotStore, view: GpuView | None
    ) -> None:
        """In a spare that has started that GPU, else in the spare of that name, else in a new process."""
        process = self._take_gpu_spare(name, view) or self.processes.get(name)
        if self._settings.is_transparent:
            process = self._start_bootstrap(name, assignment.environment, "samestep._agent.criu.sandbox")
        elif self._settings.no_python or (self._settings.python and not assignment.uses_samestep):
            python = [self._settings.python, "-u", *["-m"] * assignment.is_module]
            command = [*([] if self._settings.no_python else python), *assignment.command]
            process = self._start(name, command, assignment.environment, {1: assignment.stdout, 2: assignment.stderr})
        elif process is None and assignment.start != m.Start.FIRST and self._fork_server:
            process = self._fork(name)
        elif process is None:
            process = self._start_bootstrap(name, assignment.environment)
        process.assignment, process.snapshot_store, process.heard_at = assignment, snapshot_store, time.monotonic()
        process.worker_record = WorkerRecord.of(assignment)
        if process.worker_record.is_holder:
            self.holders[assignment.rank] = process
        elif (before := self.holders.get(assignment.rank)) and before.name not in self.processes:
            del self.holders[assignment.rank]
        process.send(assignment)
        if process.pid:
            self._report(m.Started(name, process.pid))
        self._top_up()

    def _take_gpu_spare(self, name: str, view: GpuView | None) -> Process | None:
        """It gets the name that the coordinator chose, and the plain spare of that name stays under a new one."""
        plain = self.processes.get(name)
        if view is None or (plain and not plain.stream) or not (process := self._gpu_spares.take(view)):
            return None
        if plain:
            self._rename(plain, self._new_spare_name())
            self._announce(plain)
        self._rename(process, name)
        return process

    def _rename(self, process: Process, name: str) -> None:
        self.processes[name] = self.processes.pop(process.name)
        process.name = name

    def _new_spare_name(self) -> str:
        self._spares_made += 1
        return f"spare-{self._agent[:6]}-{self._spares_made}"

    def _plain_spares(self) -> list[Process]:
        idle = [process for process in self.processes.values() if not (process.assignment or process.gpu_view)]
        return [process for process in idle if process is not self._fork_server]

    def tend_gpus(self) -> None:
        """Keeps CUDA started wherever the next replacement may be wanted."""
        views: set[GpuView] = set()
        chooses_its_own = any("CUDA_VISIBLE_DEVICES" in imports.environment for imports in self.imports)
        if self.has_spares and self.uses_gpu and not chooses_its_own:
            views = self._devices.upcoming_views(self._settings.spares)
        # Starting CUDA takes the driver's locks and much CPU, which a recovery needs more.
        is_calm = all(
            process.worker_record and process.worker_record.running_in is not None for process in self.assigned()
        )
        if self._gpu_spares.tend(views, may_start=is_calm):
            self.announce_spares()

    def _fork_onto_gpu(self, view: GpuView) -> Process:
        process = self._fork(self._new_spare_name())
        process.gpu_view = view
        variables = {name: value for imports in self.imports for name, value in imports.environment.items()}
        process.send(m.StartGpu(view.variables, view.index, variables))
        process.unwarmed += 1
        return process

    def stand_ready(self, nodes: int, is_spare_node: bool) -> None:
        self._nodes, self._wanted = nodes, self._settings.spares + self._settings.workers * is_spare_node
        self._top_up()

    @property
    def has_spares(self) -> bool:
        return self._fork_server is not None and not self.is_closing

    def vouch_for_spares(self, is_sound: bool) -> None:
        if is_sound != self._is_vouched_for:
            self._is_vouched_for = is_sound
            self.announce_spares()

    def announce_spares(self) -> None:
        for process in self.processes.values():
            self._announce(process)

    def kill(self, process: Process) -> None:
        process.is_doomed = True
        if process.pid:
            signal_group(process.pid, signal.SIGKILL)

    async def serve(self, stream: Stream) -> None:
        process = None
        async for message in stream.messages():
            if isinstance(message, m.Hello):
                process = self._on_hello(message, stream)
            elif process is None:
                return
            else:
                process.heard_at, process.cpu_ticks = time.monotonic(), 0
                self._on_message(process, message)

    def _on_hello(self, hello: m.Hello, stream: Stream) -> Process | None:
        if process := self.processes.get(hello.worker):
            if process.stream and process.assignment:
                process.backlog = [process.assignment]  # it has started Python afresh
            process.stream, process.liveness_lock = stream, None
            self._learn_pid(process, hello.pid)
            for message in process.backlog:
                stream.send(message)
            process.backlog = []
        else:
            stream.close()
        return process

    def _on_message(self, process: Process, message: m.FromWorker) -> None:
        match message:
            case m.Activity():
                process.activity = message
                if process.pid and not process.liveness_lock:
                    process.liveness_lock = LivenessLock(process.pid)
            case m.Imports():
                self.learn_imports(message)
            case m.Warmed():
                process.unwarmed -= 1
                self._announce(process)
            case m.Forked():
                if child := self.processes.get(message.worker):
                    self._learn_pid(child, message.pid)
            case m.Hello() | m.Dumpable():
                pass
            case _ if process.worker_record and process.assignment:
                process.worker_record.on_report(message)
                if isinstance(message, m.Restored) and not process.is_doomed:
                    self.holders[process.assignment.rank] = process
                self._report(m.Relayed(process.name, message))

    def _learn_pid(self, process: Process, pid: int) -> None:
        if process.pid is None:
            process.pid = pid
            self._children.adopt(pid, partial(self._on_exit, process))
            if process.is_doomed:
                self.kill(process)
            if process.assignment:
                self._report(m.Started(process.name, pid))
        self._announce(process)

    def _announce(self, process: Process) -> None:
        if process.pid and process in self._plain_spares():
            is_ready = process.is_warm and self._is_vouched_for and self._gpu_spares.are_ready
            self._report(m.SpareSeen(process.name, process.pid, is_ready))

    def learn_imports(self, imports: m.Imports) -> None:
        fresh = tuple(name for name in imports.modules if name not in self._imported)
        if fresh or imports.adds_to(self.imports):
            self.uses_gpu |= imports.uses_gpu
            self._has_attached |= imports.attached
            self._imported.update(fresh)
            self.imports.append(structs.replace(imports, modules=fresh))
            if self.shares_imports:
                self._report(self.imports[-1])
            for process in self.processes.values():
                if not process.assignment:
                    process.send(self.imports[-1])
                    process.unwarmed += 1
        self._top_up()

    def _top_up(self) -> None:
        if self.is_closing or not (self.imports and self._wanted):
            return
        if self._fork_server is None and self._fork_servers < _MOST_FORK_SERVERS:
            self._fork_servers += 1
            variables = environment.shared(self._settings, self._nodes)
            self._fork_server = self._start_bootstrap(f"fork-server-{self._fork_servers}", variables)
            self._fork_server.backlog += self.imports
        for _ in range(self._wanted - len(self._plain_spares()) if self._fork_server and self._has_attached else 0):
            self._fork(self._new_spare_name())
        self.tend_gpus()

    def _fork(self, name: str) -> Process:
        assert self._fork_server
        self._fork_server.send(m.Fork(name))
        self.processes[name] = Process(name)
        return self.processes[name]

    def _start_bootstrap(self, name: str, variables: dict[str, str], module: str = _BOOTSTRAP) -> Process:
        # -P: a file in the working directory must not stand in for one of our imports.
        command = [self._settings.python or sys.executable, "-u", "-P", "-m", module]
        contact = json.dumps({**self.contact, "name": name})
        return self._start(name, [*command, *self._settings.command], {**variables, "SAMESTEP_AGENT": contact}, {})

    def _start(
        self, name: str, command: list[str], variables: dict[str, str], outputs: dict[int, str | None]
    ) -> Process:
        process = self.processes[name] = Process(name)
        process.pid = self._children.start(command, os.environ | variables, partial(self._on_exit, process), outputs)
        return process

    def _on_exit(self, process: Process, status: int) -> None:
        if self.processes.get(process.name) is process:
            del self.processes[process.name]
        self.on_exit(process)
        self._gpu_spares.on_exit(process)
        dying_s = process.liveness_lock.dying_s(process.heard_at) if process.liveness_lock else 0.0
        exited = m.Exited(
            process.name, status, process.snapshot_store.holdings() if process.snapshot_store else None, dying_s
        )
        if process.worker_record:
            process.worker_record.exit, process.snapshot_store = exited, None
        self._report(exited)
        if process is self._fork_server:
            self._fork_server = None
            for unborn in [child for child in self.processes.values() if child.pid is None]:
                self._on_exit(unborn, status)
        self._top_up()
