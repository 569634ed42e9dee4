"""Carries out the coordinator's orders on one node, and tells it what happens there."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version

from msgspec import structs

from samestep._agent import adoption, environment, inquiries
from samestep._agent.checkpointer import Checkpointer, find_newest_step
from samestep._agent.children import Children, is_stopped, signal_group
from samestep._agent.devices import Devices, find_gpus
from samestep._agent.exchange import AddressExchange
from samestep._agent.health_reporter import NodeHealth
from samestep._agent.logs import Logs
from samestep._agent.pool import Pool
from samestep._agent.process import Process
from samestep._agent.settings import STDERR, STDOUT, AgentSettings
from samestep._agent.store import Store
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.errors import SamestepError
from samestep._protocol.health import HealthVerdict
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots.backups.server import SnapshotServer
from samestep._snapshots.checkpoints import places
from samestep._snapshots.store import SnapshotStore
from samestep._transport import addresses, streams

_log = logging.getLogger(__name__)

_TERMINATE_GRACE_S = 10.0  # for a worker that only has to flush its files


class Agent:
    """Supervises the workers of one node, and owns their snapshot stores, which outlive them.

    It decides nothing about the job: it carries out orders and reports what happens. It outlives coordinators too, so
    it keeps all that a new one needs to go on (see `join`). It runs in one event loop, and never imports torch.
    """

    def __init__(self, settings: AgentSettings, run: RunDirectory, id: str, secret: str, listen_on: str) -> None:
        self._settings = settings
        self._run = run
        self._id = id
        self._secret = secret
        self._listen_on = listen_on
        self._devices = Devices(find_gpus(), settings.workers, settings.virtual_local_rank)
        self.logs = Logs(settings.logs, settings.role, settings.run_id, run.path / "logs")
        self._uses_samestep = settings.uses_samestep()
        self._children = Children()
        self._exit_or_signal = asyncio.Event()  # wakes the wait for workers to stop
        self._is_told_to_hurry = False  # by a signal that came while it was stopping
        self._tasks: set[asyncio.Task[None]] = set()
        self._group: int | None = None  # the group whose snapshots are in this node's stores
        self._adoptions: dict[int, m.Adopt] = {}  # by group: the latest order
        self._launched_ranks: set[int] = set()
        self._term = 0
        self._attempt = 0
        self._is_released = False
        self.is_stopping = False
        self.last_line = ""  # the coordinator's verdict on the job
        self.layout: m.Layout | None = None
        self.signal = 0  # the last that this process got
        self._send: Callable[[m.FromAgent], None] | None = None  # None while there is no coordinator
        self._verdict_listeners: list[Callable[[HealthVerdict], None]] = []
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        run.muted_logs.mkdir(exist_ok=True)

    async def start(self, endpoint_port: int, checkpoint_dir: str | None) -> None:
        self._places = places.list_places(checkpoint_dir, self._run.checkpoints)
        self._step_at_start = await find_newest_step(self._places)
        settings = self._settings
        secret = self._secret
        store_at = (settings.master_addr, settings.master_port) if settings.is_alone else (self._listen_on, 0)
        self._store = Store(self._children, *store_at)
        worker_socket = addresses.bind(addresses.LOOPBACK)
        exchange_socket = addresses.bind(self._listen_on)
        snapshot_socket = addresses.bind(self._listen_on)
        self._ports = Ports(
            endpoint_port, addresses.port_of(snapshot_socket), addresses.port_of(exchange_socket), self._store.port
        )
        contact = {"address": (addresses.LOOPBACK, addresses.port_of(worker_socket)), "secret": secret}
        self.pool = Pool(settings, self._id, contact, self._children, self._devices, self.report, self._on_exit)
        self._checkpointer = Checkpointer(self._children, self._listen_on, self.report)
        self.health = NodeHealth(settings, self._children, self._devices, self.pool, self._on_verdict)
        self._in_background(self.health.run())
        self._server = SnapshotServer(snapshot_socket, secret)
        self._listeners = [
            await streams.listen(worker_socket, secret, m.FromWorker, self.pool.serve),
            await streams.listen(exchange_socket, secret, m.PostAddress | m.FetchAddresses, AddressExchange().serve),
        ]
        for name in settings.signals:
            asyncio.get_running_loop().add_signal_handler(signal.Signals[name], self._on_signal, signal.Signals[name])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with suppress(AttributeError):  # it may not have got through `start`
            self._store.stop()
            self.pool.begin_closing()
            for listener in self._listeners:
                listener.close()
        await self._children.end_all()
        self.logs.echo(to_the_end=True)

    def report(self, message: m.FromAgent) -> None:
        """With no coordinator the message is dropped, and `join` tells the next one what still matters."""
        if self._send:
            self._send(message)

    def disconnect(self) -> None:
        self._send = None

    def add_verdict_listener(self, listener: Callable[[HealthVerdict], None]) -> None:
        """The listener is called once for each new health verdict, and must not block."""
        self._verdict_listeners.append(listener)

    def _on_verdict(self, verdict: HealthVerdict) -> None:
        for listener in self._verdict_listeners:
            listener(verdict)

    def heartbeat(self) -> tuple[m.WorkerActivity, ...]:
        """Does the periodic work, and returns what each worker is doing."""
        self.logs.echo()
        self._checkpointer.watch()
        self.pool.update_gpu_spares()
        update = self.health.take_update()
        if update:
            self.report(update)
        return tuple(process.sample_activity() for process in self.pool.assigned())

    def join(self, term: int, hosts: tuple[str, ...], send: Callable[[m.FromAgent], None]) -> None:
        """Tells a new coordinator all that it needs. What its predecessor had only begun here is given up."""
        pool = self.pool
        self._send = send
        self._term = term
        self._adoptions.clear()
        self._checkpointer.cancel()
        kept = {rank: process for rank, process in pool.holders.items() if self._outlasts_coordinator(process)}
        leaving = [process for process in pool.assigned() if process not in kept.values()]
        _log.debug("joining term %d with ranks %s", term, sorted(kept))
        self._kill_unless_dismissed(leaving)
        self._report_join(hosts, kept, leaving)
        for process in kept.values():
            assert process.worker_record
            for report in process.worker_record.reports_to_repeat.values():
                self.report(m.Relayed(process.name, report))
            if process.worker_record.exit:
                self.report(process.worker_record.exit)
        self.health.on_new_coordinator()
        pool.on_new_coordinator()
        if self.signal:
            self.report(m.Signalled(self.signal))

    def _kill_unless_dismissed(self, processes: list[Process]) -> None:
        """A worker that has been ordered to exit keeps its time to flush its files."""
        for process in processes:
            if not process.is_dismissed:
                self.pool.kill(process)

    def _outlasts_coordinator(self, process: Process) -> bool:
        if self._settings.is_transparent and not process.is_running:
            return False  # a new coordinator can neither finish nor cancel a CRIU migration
        return process.is_holder and not process.is_killed

    def _report_join(self, hosts: tuple[str, ...], kept: dict[int, Process], leaving: list[Process]) -> None:
        settings = self._settings
        is_placed = bool(self.layout and self.layout.is_placed)
        self.report(
            m.Join(
                id=self._id,
                name=settings.node,
                workers=settings.workers,
                ports=self._ports,
                hosts=hosts,
                pid=os.getpid(),
                run_id="" if settings.is_alone else settings.run_id,
                version=version("samestep"),
                nodes=settings.nodes,
                node_rank=settings.node_rank,
                is_named=settings.is_named,
                spares=settings.spares,
                uses_samestep=self._uses_samestep,
                is_transparent=settings.is_transparent,
                is_strict=settings.is_strict,
                program=settings.program,
                checkpoint_step=self._checkpoint_step(),
                is_fresh=self.layout is None,
                group=self._group if is_placed else None,
                rank_slots=tuple(
                    self._describe_rank_slot(rank, kept.get(rank), leaving) for rank in self._ranks(self._group)
                ),
                released=self._is_released,
                domain=settings.domain,
                stripe=self.layout.routes.stripe if self.layout and self.layout.routes else (),
            )
        )

    def _checkpoint_step(self) -> int | None:
        """It must not wait for a server. A load looks for the newest checkpoint itself."""
        steps = (self._step_at_start, self._checkpointer.saved_step, self._run.checkpoint_step())
        return max((step for step in steps if step is not None), default=None)

    def _ranks(self, group: int | None) -> range:
        workers = self._settings.workers
        return range(0) if group is None else range(group * workers, (group + 1) * workers)

    def _describe_rank_slot(self, rank: int, process: Process | None, leaving: list[Process]) -> m.RankReport:
        worker_info = None
        if process and process.assignment and process.worker_record:
            worker_info = m.WorkerInfo(
                process.name, process.pid, process.assignment.start, process.worker_record.running_in
            )
        names = tuple(other.name for other in leaving if other.assignment and other.assignment.rank == rank)
        return m.RankReport(self._server.snapshot_stores[rank].holdings(), worker_info, names)

    def obey(self, order: m.ToAgent) -> None:
        if self.is_stopping:
            return
        _log.debug("order: %s", type(order).__name__)  # not its fields, which may hold the script's environment
        match order:
            case m.Layout():
                self._take_layout(order)
            case m.Adopt():
                self._adopt(order)
            case m.Forget():
                self._server.backups.fence(order.generation)
                self._server.backups.forget()
            case m.Imports():
                self.pool.learn_imports(order)
            case m.Launch():
                self._launch(order)
            case m.Kill() if order.worker in self.pool.processes:
                self.pool.kill(self.pool.processes[order.worker])
            case m.AvoidGpu():
                self._devices.avoid_gpu_of(order.worker)
            case m.Tell():
                self._tell(order)
            case m.Save() | m.Load() | m.Help():
                task = m.CheckpointTask(order, self._settings.workers, self._secret, self._places, self._term)
                self._checkpointer.start(task)
            case m.TakeStacks():
                self._in_background(self._answer(inquiries.take_stacks(order, self.pool.assigned()), self._term))
            case m.ProbeLinks():
                self._in_background(self._answer(inquiries.probe_links(order, self._id), self._term))
            case m.NewAttempt():
                self._in_background(self._begin_attempt(order.attempt))
            case m.Shutdown():
                self.is_stopping = True
                self.last_line = order.last_line
                self.pool.begin_closing()
                self._in_background(self._shut_down(order))

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            error = None if task.cancelled() else task.exception()
            if error and not self.status.done():
                self.status.set_exception(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)

    async def _answer(self, inquiry: Coroutine[None, None, m.FromAgent], term: int) -> None:
        answer = await inquiry
        if term == self._term:  # each coordinator numbers its own questions
            self.report(answer)

    def _on_signal(self, number: int) -> None:
        _log.debug("got signal %d", number)
        self.signal = number
        self.report(m.Signalled(number))
        if self.is_stopping:
            self._is_told_to_hurry = True
            self._exit_or_signal.set()

    def _on_exit(self, process: Process) -> None:
        self._devices.release(process.name)
        self._exit_or_signal.set()

    def _take_layout(self, layout: m.Layout) -> None:
        _log.debug("layout: group %s of %d, attempt %d", layout.group, layout.nodes, layout.attempt)
        before = self.layout
        self.layout = layout
        pool = self.pool
        if before and before.group is not None and before.group != layout.group:
            self._vacate()
        if layout.group is not None:
            for rank in self._ranks(layout.group):
                if rank not in self._server.snapshot_stores:
                    self._server.serve({rank: SnapshotStore.create(rank)})
            if before is None:  # in a first placement, there is nothing to fill the stores with
                self._group = layout.group
            self.logs.number_ranks_from(layout.group * self._settings.workers)
        # A spare node runs a TCPStore too, so that it is ready if the node gets group 0.
        if layout.group in (None, 0):
            self._store.start()
        else:
            self._store.stop()
        if layout.attempt > self._attempt and not pool.assigned():
            self._attempt = layout.attempt
            self.logs.begin_attempt(layout.attempt)
        pool.on_layout(layout)
        if layout.routes:
            for process in pool.assigned():
                process.send(m.Reroute(layout.routes))

    def _vacate(self) -> None:
        """Drops all that belongs to the group that this node had."""
        self._kill_unless_dismissed(self.pool.assigned())
        self._group = None
        self._server.drop_stores()
        self.pool.forget_holders()
        self._adoptions.clear()
        self._launched_ranks.clear()
        self._devices.reset()
        self._server.backups.forget()
        self._store.stop()

    def _adopt(self, order: m.Adopt) -> None:
        # In a planned move the new workers already have the stores open, so those are kept. Otherwise the stores are
        # new, because an earlier try may still be writing to the old ones.
        known = self._server.snapshot_stores if order.group in order.store_addresses else {}
        snapshot_stores = {rank: known.get(rank) or SnapshotStore.create(rank) for rank in self._ranks(order.group)}
        self._adoptions[order.group] = order

        def on_moved() -> None:
            if self._adoptions.get(order.group) is order:
                self.report(m.StillAdopting())

        def on_done(adopted: m.Adopted) -> None:
            if self._adoptions.get(order.group) is order:
                if adopted.holdings is not None:
                    self._server.serve(snapshot_stores)
                    if self.layout and self.layout.group == order.group:
                        self._group = order.group
                self.report(adopted)

        adoption.adopt(order, snapshot_stores, self._secret, on_moved, on_done)

    def _launch(self, order: m.Launch) -> None:
        settings = self._settings
        layout = self.layout
        rank = order.rank
        assert layout and layout.routes
        _log.debug("launching %s as rank %d (%s, generation %d)", order.worker, rank, order.start, order.generation)
        local_rank = rank % settings.workers
        self._group = layout.group
        variables = environment.of_rank(settings, layout, rank, self.logs.error_file(local_rank))
        is_first = order.start == m.Start.FIRST or rank not in self._launched_ranks
        self.health.cancel_gpu_test()
        view = self._devices.assign(order.worker, local_rank, is_first)
        self._launched_ranks.add(rank)
        if view:
            variables |= view.variables
        elif settings.virtual_local_rank:
            variables["CUDA_VISIBLE_DEVICES"] = str(local_rank)
        self._uses_samestep |= order.start not in (m.Start.FIRST, m.Start.FROM_DUMP)
        script, *arguments = settings.command
        assignment = m.Assignment(
            rank=rank,
            world_size=settings.workers * layout.nodes,
            node_size=settings.workers,
            start=order.start,
            is_rerun=layout.is_resumed or layout.attempt > 0,
            generation=order.generation,
            command=(script, *(argument.replace("${local_rank}", str(local_rank)) for argument in arguments)),
            is_module=settings.is_module,
            uses_samestep=self._uses_samestep,
            environment=variables,
            stdout=self.logs.destination(local_rank, STDOUT),
            stderr=self.logs.destination(local_rank, STDERR),
            muted_log=str(self._run.muted_logs.absolute() / f"rank{rank}-{order.worker}.log"),
            entropy=layout.entropy + rank,
            routes=layout.routes,
            snapshot_store=self._server.snapshot_stores[rank].paths(),
            numa_binding=settings.numa_binding,
            line_pipe=self.logs.line_pipe,
            backup_every=order.backup_every,
            source=settings.source,
        )
        try:
            self.pool.launch(order.worker, assignment, self._server.snapshot_stores[rank], view)
        except OSError as error:
            raise SamestepError(f"can't start {error.filename or script}: {error.strerror}") from None

    def _tell(self, tell: m.Tell) -> None:
        self._is_released |= isinstance(tell.order, m.Release)
        processes = self.pool.processes
        if tell.workers is None:
            recipients = [process for process in self.pool.assigned() if process.is_holder]
        else:
            recipients = [processes[name] for name in tell.workers if name in processes]
        _log.debug("passing %s to %s", type(tell.order).__name__, [process.name for process in recipients])
        for process in recipients:
            process.pass_order(tell.order)
            if isinstance(tell.order, m.Terminate):
                asyncio.get_running_loop().call_later(_TERMINATE_GRACE_S, self._kill_if_alive, process)

    def _kill_if_alive(self, process: Process) -> None:
        if self.pool.processes.get(process.name) is process:
            self.pool.kill(process)

    async def _shut_down(self, order: m.Shutdown) -> None:
        await self._stop_workers(order.signal)
        if order.status == 0:
            places.clear_last_place(self._places)
        self.status.set_result(order.status)

    async def _stop_workers(self, number: int) -> None:
        """`number` is the signal to pass on, as torchrun does, or 0 if the job has its own reason to end."""
        for process in self.pool.assigned():
            takes_orders = process.stream and (self._uses_samestep or process.activity != m.Activity())
            if process.pid is None or is_stopped(process.pid):
                self.pool.kill(process)
            elif takes_orders:
                process.send(m.Terminate(number))
            else:
                signal_group(process.pid, number or signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_timeout_s if number else _TERMINATE_GRACE_S):
                while self.pool.assigned() and not self._is_told_to_hurry:
                    self._exit_or_signal.clear()
                    await self._exit_or_signal.wait()
        for process in self.pool.assigned():
            self.pool.kill(process)

    async def _begin_attempt(self, number: int) -> None:
        self.pool.forget_holders()
        await self._stop_workers(signal.SIGTERM)
        while self.pool.assigned():
            await asyncio.sleep(0.01)
        await self._store.wipe()  # it holds the addresses of the workers that are gone
        for snapshot_store in self._server.snapshot_stores.values():
            snapshot_store.clear()
        self._server.backups.forget()
        if self.layout:
            self._take_layout(structs.replace(self.layout, attempt=number))
        self.report(m.Ready(number))
