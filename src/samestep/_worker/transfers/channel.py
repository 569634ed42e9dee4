"""Two workers' connection for messages, with a gloo or NCCL group of their own for chunks."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from samestep import _accelerator as accelerator
from samestep._protocol.cluster import Routes
from samestep._snapshots.staging import StagingBuffer
from samestep._transport.blocking import Connection
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives import gloo, nccl, waiting
from samestep._worker.collectives.link import Aborted, Link, LinkSettings
from samestep._worker.collectives.specs import SHORTEST_TIMEOUT, GroupSpec
from samestep._worker.transfers import wire


class ChannelBroken(ConnectionError):
    """The peer is gone, or the channel was aborted."""


@dataclass(frozen=True)
class Context:
    """What all channels of a worker need from it."""

    secret: str
    routes: Callable[[], Routes]
    is_one_node: bool
    uses_nccl: Callable[[], bool]
    tick: Callable[[], None]


class TransferChannel:
    """One thread uses it, and any thread may abort it. An abort or the peer's death ends every wait.

    Unlike the script's groups, it may abort NCCL at any time. The garbage that this leaves with the peer either fails
    its checksum, or lands in a part of the arena that no slot refers to.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self.device = torch.device("cpu")
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._error = ""
        self._connection: Connection | None = None
        self._link: Link | None = None
        self._rank = 0
        self._works: list[Any] = []

    def listen(self, connect: Callable[[], Connection]) -> None:
        """Connects and reads in a thread, because neither can be given up while the peer's node is silent."""
        threading.Thread(target=self._read, args=(connect,), name="samestep-channel", daemon=True).start()

    def _read(self, connect: Callable[[], Connection]) -> None:
        try:
            connection = connect()
            with connection.socket:
                with self._lock:
                    self._connection = connection
                while not self._error:
                    self._inbox.put(connection.receive())
        except (OSError, HandshakeRefused, msgspec.DecodeError) as error:
            self.abort(str(error))

    def join_group(self, opened: wire.Opened, is_server: bool) -> None:
        context = self._context
        routes = msgspec.structs.replace(context.routes(), exchange=opened.exchange, store=opened.store)
        self._rank = int(is_server)
        self.device = accelerator.device() if opened.uses_nccl else torch.device("cpu")
        if opened.uses_nccl:
            is_for_backups = opened.epoch is not None
            options = nccl.background_options() if is_for_backups else None
            spec = GroupSpec(opened.name, (0, 1), self._rank, {"cuda": "nccl"}, options, gpu=self.device)
        else:
            spec = GroupSpec(opened.name, (0, 1), self._rank, {"cpu": "gloo"})
        settings = LinkSettings(context.secret, lambda: routes, context.is_one_node, False, self._lock)
        with self._lock:
            self.check()
            self._link = Link(spec, opened.generation, settings)
        try:
            self._link.wait()
            if opened.uses_nccl:
                self._link.wait_for_nccl()
        except (Aborted, RuntimeError) as error:
            raise self._broken(error) from None

    @property
    def listeners(self) -> set[gloo.Address]:
        return self._link.listeners if self._link else set()

    # Messages.

    def send(self, message: wire.TransferMessage) -> None:
        self.check()
        assert self._connection
        try:
            self._connection.send(message)
        except OSError as error:
            raise self._broken(error) from None

    def receive(self) -> Any:
        self.check()
        message = self._inbox.get()
        self.check()
        return message

    # Chunks. Each transfer is only begun, and is over once the buffer has settled.

    def send_chunk(self, buffer: StagingBuffer, nbytes: int) -> None:
        self._begin(buffer, nbytes, sender=self._rank)

    def receive_chunk(self, buffer: StagingBuffer, nbytes: int) -> None:
        self._begin(buffer, nbytes, sender=1 - self._rank)

    def _begin(self, buffer: StagingBuffer, nbytes: int, sender: int) -> None:
        self.check()
        assert self._link
        group = self._link.native
        data = buffer.view(nbytes)
        try:
            if data.is_cpu:
                work = (group.send if sender == self._rank else group.recv)([data], 1 - self._rank, 0)
                self._works.append(work)
                buffer.defer(partial(self._await_gloo, work))
                return
            # A synchronous broadcast runs on our stream. A send would run on one from the pool that the script shares.
            options: Any = dist.BroadcastOptions()
            options.rootRank = sender
            options.asyncOp = False
            with buffer.on_stream():
                group.broadcast([data], options)
            buffer.defer(partial(self._await_nccl, buffer))
        except RuntimeError as error:
            raise self._broken(error) from None

    def _await_gloo(self, work: Any) -> None:
        assert self._link
        if work not in self._works:  # `close` has waited for it
            self.check()
        self._works.remove(work)
        try:
            waiting.wait_in_thread(work, self._link, SHORTEST_TIMEOUT)
        except RuntimeError as error:
            raise self._broken(error) from None
        self.check()
        self._context.tick()

    def _await_nccl(self, buffer: StagingBuffer) -> None:
        buffer.await_stream(self._check_nccl)
        self._context.tick()

    def _check_nccl(self) -> None:
        assert self._link and self._link.communicator
        with self._lock:
            if not self._error and self._link.communicator.has_failed():
                self.abort("NCCL reported a failed connection")
        self.check()

    # The end.

    @property
    def is_broken(self) -> bool:
        return bool(self._error)

    def check(self) -> None:
        if self._error:
            raise ChannelBroken(self._error)

    def _broken(self, error: Exception) -> ChannelBroken:
        self.abort(str(error).partition("\n")[0])
        return ChannelBroken(self._error)

    def abort(self, reason: str = "") -> None:
        with self._lock:
            if self._error:
                return
            self._error = reason or "the transfer was aborted"
            self._inbox.put(None)
            if self._connection:
                self._connection.interrupt()
            link = self._link
            if link is None:
                return
            link.abort_kernels()
            gloo.shut_down_connections(link.listeners)
        threading.Thread(target=_await_quiet, args=(link,), name="samestep-quiet", daemon=True).start()

    def close(self) -> None:
        """In the thread that uses it. Afterwards the backend touches no buffer."""
        self.abort()
        for work in list(self._works):
            with suppress(ChannelBroken):
                self._await_gloo(work)
        if self._link:
            self._link.await_kernel_abort()
            self._link.free()


def _await_quiet(link: Link) -> None:
    gloo.await_quiet(link.device_threads)
    link.on_quiet()
