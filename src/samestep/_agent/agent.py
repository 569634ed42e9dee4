"""Carries out the coordinator's orders on one node, and tells it what happens there."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.metadata import version

from msgspec import structs

from samestep._agent import adoption, environment
from samestep._agent.checkpointer import Checkpointer
from samestep._agent.children import Children, is_stopped, signal_group
from samestep._agent.devices import Devices, find_gpus
from samestep._agent.exchange import AddressExchange
from samestep._agent.health_reporter import NodeHealth
from samestep._agent.launch import STDERR, STDOUT, AgentSettings
from samestep._agent.logs import Logs
from samestep._agent.pool import Pool
from samestep._agent.process import Process
from samestep._agent.store import Store
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.errors import SamestepError
from samestep._protocol.health import HealthVerdict
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots.backups.server import SnapshotServer
from samestep._snapshots.store import SnapshotStore
from samestep._transport import addresses, streams

DISMISSAL_S = 10.0  # for a worker that only has to flush its files


class Agent:
    def __init__(self, settings: AgentSettings, run: RunDirectory, id: str, secret: str, listen_on: str) -> None:
        self._settings, self._run, self._id, self._secret, self._listen_on = settings, run, id, secret, listen_on
        self._devices = Devices(find_gpus(), settings.workers, settings.virtual_local_rank)
        self._logs = Logs(settings.logs, settings.role, settings.run_id, run.path / "logs")
        self._uses_samestep = settings.uses_samestep()
        self._children = Children()
        self._an_exit, self._hurry = asyncio.Event(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._group: int | None = None  # whose snapshot stores it has
        self._adoptions: dict[int, m.Adopt] = {}  # by group: the latest order
        self._launched: set[int] = set()
        self._term = self._attempt = 0
        self._is_released = self.is_stopping = False
        self.layout: m.Layout | None = None
        self.signal = 0
        self.report: Callable[[m.FromAgent], None] = lambda message: None
        self.on_verdict: Callable[[HealthVerdict], None] = lambda verdict: None  # once for each, and must not block
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        run.muted_logs.mkdir(exist_ok=True)

    async def start(self, endpoint_port: int) -> None:
        settings, secret = self._settings, self._secret
        store_at = (settings.master_addr, settings.master_port) if settings.is_alone else (self._listen_on, 0)
        self._store = Store(self._children, *store_at)
        self._pool = Pool(settings, self._id, self._children, self._devices, lambda message: self.report(message))
        self._checkpointer = Checkpointer(self._children, lambda message: self.report(message))
        workers, exchange, snapshot_stores = map(addresses.bind, (addresses.LOOPBACK, self._listen_on, self._listen_on))
        self._ports = Ports(
            endpoint_port, addresses.port_of(snapshot_stores), addresses.port_of(exchange), self._store.port
        )
        self._pool.contact = {"address": (addresses.LOOPBACK, addresses.port_of(workers)), "secret": secret}
        self._pool.on_exit = self._on_exit
        self._health = NodeHealth(
            settings, self._children, self._devices, self._pool, lambda verdict: self.on_verdict(verdict)
        )
        self._in_background(self._health.run())
        self._server = SnapshotServer(snapshot_stores, secret)
        self._listeners = [
            await streams.listen(workers, secret, m.FromWorker, self._pool.serve),
            await streams.listen(exchange, secret, m.PostAddress | m.FetchAddresses, AddressExchange().serve),
        ]
        for name in settings.signals:
            asyncio.get_running_loop().add_signal_handler(signal.Signals[name], self._on_signal, signal.Signals[name])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        with suppress(AttributeError):  # it may not have got through `start`
            self._store.stop()
            self._pool.is_closing = True
            for listener in self._listeners:
                listener.close()
        await self._children.end_all()
        self._logs.echo(to_the_end=True)

    @property
    def parts(self) -> tuple[Pool, Logs, NodeHealth]:
        """What the node's timekeeper watches and feeds."""
        return self._pool, self._logs, self._health

    def heartbeat(self) -> tuple[m.WorkerActivity, ...]:
        self._logs.echo()
        self._pool.tend_gpus()
        if news := self._health.news():
            self.report(news)
        return tuple(process.sign() for process in self._pool.assigned())

    def greet(self, term: int, hosts: tuple[str, ...]) -> None:
        """Tells a new coordinator all that it needs. What its predecessor had only begun here is given up."""
        settings, pool, self._term = self._settings, self._pool, term
        self._adoptions.clear()
        self._checkpointer.cancel()
        worker_infos = {
            rank: p
            for rank, p in pool.holders.items()
            if p.worker_record and p.worker_record.is_holder and not p.is_doomed
        }
        if settings.is_transparent:  # no other coordinator can finish a move, or call it off
            worker_infos = {
                rank: p
                for rank, p in worker_infos.items()
                if p.worker_record and p.worker_record.running_in is not None
            }
        leaving = [process for process in pool.assigned() if process not in worker_infos.values()]
        for process in leaving:
            if not process.is_dismissed:
                pool.kill(process)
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
                checkpoint_step=self._run.checkpoint_step(),
                is_fresh=self.layout is None,
                group=self._group if is_placed else None,
                rank_slots=tuple(
                    self._describe_rank_slot(rank, worker_infos.get(rank), leaving) for rank in self._ranks(self._group)
                ),
                released=self._is_released,
            )
        )
        for process in worker_infos.values():
            assert process.worker_record
            for report in process.worker_record.lasting.values():
                self.report(m.Relayed(process.name, report))
            if process.worker_record.exit:
                self.report(process.worker_record.exit)
        self._health.greet()
        pool.announce_spares()
        for imports in pool.imports if pool.shares_imports else []:
            self.report(imports)
        if self.signal:
            self.report(m.Signalled(self.signal))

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
        match order:
            case m.Layout():
                self._take_layout(order)
            case m.Adopt():
                self._adopt(order)
            case m.Forget():
                self._server.holding.fence(order.generation)
                self._server.holding.forget()
            case m.Imports():
                self._pool.learn_imports(order)
            case m.Launch():
                self._launch(order)
            case m.Kill() if process := self._pool.processes.get(order.worker):
                self._pool.kill(process)
            case m.AvoidGpu():
                self._devices.shun(order.worker)
            case m.Tell():
                self._tell(order)
            case m.Save() | m.Load():
                folders = str(self._run.checkpoints), str(self._run.staging(self._term))
                self._checkpointer.start(m.CheckpointTask(order, self._settings.workers, self._secret, *folders))
            case m.NewAttempt():
                self._in_background(self._begin_attempt(order.attempt))
            case m.Shutdown():
                self.is_stopping = self._pool.is_closing = True
                self._in_background(self._shut_down(order))

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()) and not self.status.done():
                self.status.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)

    def _on_signal(self, number: int) -> None:
        self.signal = number
        self.report(m.Signalled(number))
        if self.is_stopping:
            self._hurry.set()
            self._an_exit.set()

    def _on_exit(self, process: Process) -> None:
        self._devices.release(process.name)
        self._an_exit.set()

    def _take_layout(self, layout: m.Layout) -> None:
        before, self.layout, pool = self.layout, layout, self._pool
        if before and before.group is not None and before.group != layout.group:
            self._vacate()
        if layout.group is not None:
            for rank in self._ranks(layout.group):
                if rank not in self._server.snapshot_stores:
                    self._server.snapshot_stores[rank] = SnapshotStore.create(rank)
            if before is None:  # a first placement: its snapshot stores are rightly empty
                self._group = layout.group
            self._logs.first_rank = layout.group * self._settings.workers
        # A spare's store is warm, in case it gets the first group.
        if layout.group in (None, 0):
            self._store.start()
        else:
            self._store.stop()
        if layout.attempt > self._attempt and not pool.assigned():
            self._attempt = layout.attempt
            self._logs.begin_attempt(layout.attempt)
        pool.shares_imports = layout.group in (0, 1) and not self._settings.is_alone
        pool.stand_ready(layout.nodes, is_spare_node=layout.group is None)
        for process in pool.assigned() if layout.routes else []:
            assert layout.routes
            process.send(m.Reroute(layout.routes))

    def _vacate(self) -> None:
        for process in self._pool.assigned():
            if not process.is_dismissed:
                self._pool.kill(process)
        self._group, self._server.snapshot_stores, self._pool.holders = None, {}, {}
        self._adoptions.clear()
        self._launched.clear()
        self._devices.reset()
        self._server.holding.forget()
        self._store.stop()

    def _adopt(self, order: m.Adopt) -> None:
        # A move's new workers have its snapshot stores open. Else new ones, which an earlier try can't be writing to.
        known = self._server.snapshot_stores if order.group in order.sites else {}
        snapshot_stores = {rank: known.get(rank) or SnapshotStore.create(rank) for rank in self._ranks(order.group)}
        self._adoptions[order.group] = order

        def on_done(adopted: m.Adopted) -> None:
            if self._adoptions.get(order.group) is order:
                if adopted.holdings is not None:
                    self._server.snapshot_stores.update(snapshot_stores)
                    if self.layout and self.layout.group == order.group:
                        self._group = order.group
                self.report(adopted)

        adoption.adopt(order, snapshot_stores, self._secret, on_done)

    def _launch(self, order: m.Launch) -> None:
        settings, layout, rank = self._settings, self.layout, order.rank
        assert layout and layout.routes
        local_rank, self._group = rank % settings.workers, layout.group
        variables = environment.of_rank(settings, layout, rank, self._logs.error_file(local_rank))
        is_first = order.start == m.Start.FIRST or rank not in self._launched
        self._health.make_way()
        view = self._devices.assign(order.worker, local_rank, is_first)
        self._launched.add(rank)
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
            stdout=self._logs.destination(local_rank, STDOUT),
            stderr=self._logs.destination(local_rank, STDERR),
            muted_log=str(self._run.muted_logs.absolute() / f"rank{rank}-{order.worker}.log"),
            entropy=layout.entropy + rank,
            routes=layout.routes,
            snapshot_store=self._server.snapshot_stores[rank].paths(),
            numa_binding=settings.numa_binding,
            line_pipe=self._logs.line_pipe,
        )
        try:
            self._pool.rank_slot(order.worker, assignment, self._server.snapshot_stores[rank], view)
        except OSError as error:
            raise SamestepError(f"can't start {error.filename or script}: {error.strerror}") from None

    def _tell(self, tell: m.Tell) -> None:
        self._is_released |= isinstance(tell.order, m.Release)
        holders = [
            process for process in self._pool.assigned() if process.worker_record and process.worker_record.is_holder
        ]
        for process in holders if tell.workers is None else filter(None, map(self._pool.processes.get, tell.workers)):
            process.send(tell.order)
            if process.worker_record:
                process.worker_record.on_order(tell.order)
            if isinstance(tell.order, m.Terminate):
                process.is_dismissed = True
                asyncio.get_running_loop().call_later(DISMISSAL_S, self._kill_if_alive, process)

    def _kill_if_alive(self, process: Process) -> None:
        if self._pool.processes.get(process.name) is process:
            self._pool.kill(process)

    async def _shut_down(self, order: m.Shutdown) -> None:
        await self._stop_workers(order.signal)
        self.status.set_result(order.status)

    async def _stop_workers(self, number: int) -> None:
        """With a signal, as torchrun does, or with none if the job has its own reason to end."""
        for process in self._pool.assigned():
            is_member = process.stream and (self._uses_samestep or process.activity != m.Activity())
            if process.pid is None or is_stopped(process.pid):
                self._pool.kill(process)
            elif is_member:
                process.send(m.Terminate(number))
            else:
                signal_group(process.pid, number or signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.shutdown_timeout_s if number else DISMISSAL_S):
                while self._pool.assigned() and not self._hurry.is_set():
                    self._an_exit.clear()
                    await self._an_exit.wait()
        for process in self._pool.assigned():
            self._pool.kill(process)

    async def _begin_attempt(self, number: int) -> None:
        self._pool.holders = {}
        await self._stop_workers(signal.SIGTERM)
        while self._pool.assigned():
            await asyncio.sleep(0.01)
        await self._store.wipe()  # it holds the addresses of the workers that are gone
        for snapshot_store in self._server.snapshot_stores.values():
            snapshot_store.clear()
        self._server.holding.forget()
        if self.layout:
            self._take_layout(structs.replace(self.layout, attempt=number))
        self.report(m.Ready(number))
