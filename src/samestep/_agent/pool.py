"""The node's Python processes: workers, spares, and the fork server that spares are forked from."""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from samestep._agent import environment
from samestep._agent.children import Children
from samestep._agent.devices import Devices, GpuView
from samestep._agent.gpu_spares import GpuSpares
from samestep._agent.process import Process
from samestep._agent.settings import AgentSettings
from samestep._protocol import messages as m
from samestep._snapshots.store import SnapshotStore
from samestep._transport.streams import Stream

_log = logging.getLogger(__name__)

_MOST_FORK_SERVERS = 5
_BOOTSTRAP = "samestep._bootstrap"
_SANDBOX = "samestep._agent.criu.sandbox"


class Pool:
    """Starts the node's processes, relays their reports, and keeps the wanted number of spares.

    Workers report which modules they import. A fork server imports the same, and spares are forked from it, so a used
    spare is replaced in milliseconds. A process stays in `processes` until it has exited.
    """

    def __init__(
        self,
        settings: AgentSettings,
        agent: str,
        contact: Mapping[str, object],
        children: Children,
        devices: Devices,
        report: Callable[[m.FromAgent], None],
        on_exit: Callable[[Process], None],
    ) -> None:
        self._settings = settings
        self._agent = agent
        self._contact = contact  # tells a process how to connect to this agent
        self._children = children
        self._devices = devices
        self._report = report
        self._notify_exit = on_exit
        self._gpu_spares = GpuSpares(self._fork_onto_gpu, self.kill)
        self._nodes = 1
        self._spares_wanted = settings.spares
        self._shares_imports = False  # with the coordinator, which passes them to spare nodes
        self._imports: list[m.Imports] = []
        self._imported: set[str] = set()
        self._fork_server: Process | None = None
        self._fork_servers_made = 0
        self._spares_made = 0
        self._has_attached = False
        self._is_healthy = False
        self.processes: dict[str, Process] = {}
        self.holders: dict[int, Process] = {}  # by rank; one that has exited stays until another is launched
        self.uses_gpu = False
        self.is_closing = False

    def assigned(self) -> list[Process]:
        return [process for process in self.processes.values() if process.assignment]

    def forget_holders(self) -> None:
        self.holders = {}

    def begin_closing(self) -> None:
        """No more spares are started."""
        self.is_closing = True

    def launch(self, name: str, assignment: m.Assignment, snapshot_store: SnapshotStore, view: GpuView | None) -> None:
        """Gives the rank to a spare that has started that GPU, else the spare of that name, else a new process."""
        process = self._take_gpu_spare(name, view) or self.processes.get(name)
        is_direct = bool(self._settings.no_python or (self._settings.python and not assignment.uses_samestep))
        if self._settings.is_transparent:
            process = self._start_bootstrap(name, assignment.environment, _SANDBOX)
        elif is_direct:
            process = self._start_directly(name, assignment)
        elif process is None and assignment.start != m.Start.FIRST and self._fork_server:
            process = self._fork(name)
        elif process is None:
            process = self._start_bootstrap(name, assignment.environment)
        process.assign(assignment, snapshot_store, gives_stacks=not (is_direct or self._settings.is_transparent))
        _log.debug("%s (pid %s) has rank %d", name, process.pid, assignment.rank)
        previous = self.holders.get(assignment.rank)
        if process.is_holder:
            self.holders[assignment.rank] = process
        elif previous and previous.name not in self.processes:
            del self.holders[assignment.rank]
        if process.pid:
            self._report(m.Started(name, process.pid))
        self._top_up()

    def _take_gpu_spare(self, name: str, view: GpuView | None) -> Process | None:
        """It gets the name that the coordinator chose, and the plain spare of that name stays under a new one."""
        plain = self.processes.get(name)
        if view is None or (plain and not plain.stream):
            return None
        process = self._gpu_spares.take(view)
        if process is None:
            return None
        if plain:
            self._rename(plain, self._new_spare_name())
            self._announce(plain)
        self._rename(process, name)
        return process

    def _rename(self, process: Process, name: str) -> None:
        self.processes[name] = self.processes.pop(process.name)
        process.rename(name)

    def _new_spare_name(self) -> str:
        self._spares_made += 1
        return f"spare-{self._agent[:6]}-{self._spares_made}"

    def _plain_spares(self) -> list[Process]:
        idle = [process for process in self.processes.values() if not (process.assignment or process.gpu_view)]
        return [process for process in idle if process is not self._fork_server]

    def update_gpu_spares(self) -> None:
        """Keeps CUDA started wherever the next replacement may be wanted."""
        views: set[GpuView] = set()
        script_chooses_gpu = any("CUDA_VISIBLE_DEVICES" in imports.environment for imports in self._imports)
        if self.has_spares and self.uses_gpu and not script_chooses_gpu:
            views = self._devices.upcoming_views(self._settings.spares)
        # Starting CUDA takes the driver's locks and much CPU, which a recovery needs more.
        are_all_running = all(process.is_running for process in self.assigned())
        if self._gpu_spares.update(views, may_start=are_all_running):
            self._announce_spares()

    def _fork_onto_gpu(self, view: GpuView) -> Process:
        process = self._fork(self._new_spare_name(), view)
        variables = {name: value for imports in self._imports for name, value in imports.environment.items()}
        process.warm_up(m.StartGpu(view.variables, view.index, variables))
        return process

    def on_layout(self, layout: m.Layout) -> None:
        self._nodes = layout.nodes
        self._shares_imports = layout.group in (0, 1) and not self._settings.is_alone
        self._spares_wanted = self._settings.spares
        if layout.group is None:  # a spare node also keeps a spare for each rank that it may get
            self._spares_wanted += self._settings.workers
        self._top_up()

    def on_new_coordinator(self) -> None:
        self._announce_spares()
        if self._shares_imports:
            for imports in self._imports:
                self._report(imports)

    @property
    def has_spares(self) -> bool:
        return self._fork_server is not None and not self.is_closing

    def on_health(self, is_healthy: bool) -> None:
        """Spares are announced as ready only while the node is healthy."""
        if is_healthy != self._is_healthy:
            self._is_healthy = is_healthy
            self._announce_spares()

    def _announce_spares(self) -> None:
        for process in self.processes.values():
            self._announce(process)

    def kill(self, process: Process) -> None:
        _log.debug("killing %s (pid %s)", process.name, process.pid)
        process.kill()

    async def serve(self, stream: Stream) -> None:
        process = None
        async for message in stream.messages():
            if isinstance(message, m.Hello):
                process = self._on_hello(message, stream)
            elif process is None:
                return
            else:
                process.on_heard()
                self._on_message(process, message)

    def _on_hello(self, hello: m.Hello, stream: Stream) -> Process | None:
        process = self.processes.get(hello.worker)
        if process:
            self._learn_pid(process, hello.pid)  # first, so that one that is to be killed never gets its assignment
            process.on_connected(stream)
            self._announce(process)
        else:
            stream.close()
        return process

    def _on_message(self, process: Process, message: m.FromWorker) -> None:
        match message:
            case m.Activity():
                process.on_activity(message)
            case m.OwnStacks():
                process.on_stacks(message)
            case m.Imports():
                self.learn_imports(message)
            case m.Warmed():
                process.on_warmed()
                self._announce(process)
            case m.Forked():
                child = self.processes.get(message.worker)
                if child:
                    self._learn_pid(child, message.pid)
                    self._announce(child)
            case m.Hello() | m.Dumpable():
                pass
            case _ if process.worker_record and process.assignment:
                process.worker_record.on_report(message)
                if isinstance(message, m.Restored) and not process.is_killed:
                    self.holders[process.assignment.rank] = process
                self._report(m.Relayed(process.name, message))

    def _learn_pid(self, process: Process, pid: int) -> None:
        if process.pid is None:
            _log.debug("forked %s as pid %d", process.name, pid)
            self._children.adopt(pid, partial(self._on_exit, process))
            process.on_started(pid)
            if process.assignment:
                self._report(m.Started(process.name, pid))

    def _announce(self, process: Process) -> None:
        if process.pid and process in self._plain_spares():
            is_ready = process.is_warm and self._is_healthy and self._gpu_spares.are_ready
            self._report(m.SpareSeen(process.name, process.pid, is_ready))

    def learn_imports(self, imports: m.Imports) -> None:
        """Has the fork server and the spares import what is new."""
        new_modules = tuple(name for name in imports.modules if name not in self._imported)
        if new_modules or imports.adds_to(self._imports):
            self.uses_gpu |= imports.uses_gpu
            self._has_attached |= imports.attached
            self._imported.update(new_modules)
            addition = structs.replace(imports, modules=new_modules)
            self._imports.append(addition)
            if self._shares_imports:
                self._report(addition)
            for process in self.processes.values():
                if not process.assignment:
                    process.warm_up(addition)
        self._top_up()

    def _top_up(self) -> None:
        if self.is_closing or not (self._imports and self._spares_wanted):
            return
        if self._fork_server is None and self._fork_servers_made < _MOST_FORK_SERVERS:
            self._fork_servers_made += 1
            variables = environment.shared(self._settings, self._nodes)
            self._fork_server = self._start_bootstrap(f"fork-server-{self._fork_servers_made}", variables)
            for imports in self._imports:
                self._fork_server.send(imports)
        if self._fork_server and self._has_attached:
            for _ in range(self._spares_wanted - len(self._plain_spares())):
                self._fork(self._new_spare_name())
        self.update_gpu_spares()

    def _fork(self, name: str, view: GpuView | None = None) -> Process:
        assert self._fork_server
        self._fork_server.send(m.Fork(name))
        self.processes[name] = Process(name, gpu_view=view)
        return self.processes[name]

    def _start_directly(self, name: str, assignment: m.Assignment) -> Process:
        """Runs the command with no bootstrap, as torchrun does."""
        interpreter = []
        if not self._settings.no_python:
            interpreter = [self._settings.python, "-u"]
            if assignment.is_module:
                interpreter.append("-m")
        outputs = {1: assignment.stdout, 2: assignment.stderr}
        return self._start(name, [*interpreter, *assignment.command], assignment.environment, outputs)

    def _start_bootstrap(self, name: str, variables: dict[str, str], module: str = _BOOTSTRAP) -> Process:
        # -P: a file in the working directory must not stand in for one of our imports.
        command = [self._settings.python or sys.executable, "-u", "-P", "-m", module]
        contact = json.dumps({**self._contact, "name": name})
        return self._start(name, [*command, *self._settings.command], {**variables, "SAMESTEP_AGENT": contact}, {})

    def _start(
        self, name: str, command: list[str], variables: dict[str, str], outputs: dict[int, str | None]
    ) -> Process:
        process = Process(name)
        self.processes[name] = process
        pid = self._children.start(command, os.environ | variables, partial(self._on_exit, process), outputs)
        process.on_started(pid)
        return process

    def _on_exit(self, process: Process, status: int) -> None:
        _log.debug("%s (pid %s) exited with status %d", process.name, process.pid, status)
        if self.processes.get(process.name) is process:
            del self.processes[process.name]
        self._notify_exit(process)
        self._gpu_spares.on_exit(process)
        self._report(process.on_exit(status))
        if process is self._fork_server:
            self._fork_server = None
            never_forked = [child for child in self.processes.values() if child.pid is None]
            for child in never_forked:
                self._on_exit(child, status)
        self._top_up()
