"""The server's end of a channel: it holds another rank's backup, and gives out that and its own live units."""

import logging
import secrets
import threading
from collections.abc import Callable, Mapping

import torch

from samestep import _accelerator as accelerator
from samestep._protocol.points import START
from samestep._snapshots import packing, slots, tensors
from samestep._snapshots.arena import Arena
from samestep._snapshots.checkpoints.donors import DescribeUnits, ReadTensor
from samestep._snapshots.staging import DoubleBuffer, StagingBuffer
from samestep._snapshots.store import Chunk, SlotLabel, SnapshotStore
from samestep._transport.addresses import bind, port_of
from samestep._transport.blocking import Connection, serve_in_threads
from samestep._worker.collectives import gloo
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.state.bulk import Unit, extras_of
from samestep._worker.transfers import wire
from samestep._worker.transfers.channel import ChannelBroken, Context, TransferChannel
from samestep._worker.transfers.saving import serve_checkpoint_writer

_log = logging.getLogger(__name__)


class TransferServer:
    """Has a thread for each client. Every halt ends all transfers, so no rank of an earlier generation can write here.

    The coordinator gives out its address for reading only while this worker's units stand still.
    """

    def __init__(
        self,
        host: str,
        context: Context,
        pool: CommunicatorPool,
        store: SnapshotStore,
        units: Callable[[], Mapping[str, Unit]],
    ) -> None:
        self._context = context
        self._pool = pool
        self._store = store
        self._units = units
        self._arena = Arena(store.held_arena)
        self._writing = threading.Lock()  # so that a new generation's backup waits for the last one's end
        self._threads: dict[TransferChannel, threading.Thread] = {}
        listener = bind(host)
        self.port = port_of(listener)
        pool.call_on_abort(self.abort)
        serve_in_threads(listener, context.secret, wire.Request | DescribeUnits | ReadTensor, self._serve)

    def listeners(self) -> set[gloo.Address]:
        return {address for channel in list(self._threads) for address in channel.listeners}

    def abort(self) -> None:
        for channel in list(self._threads):
            channel.abort()

    def end_transfers(self) -> None:
        """Returns once no transfer uses the device."""
        self.abort()
        for thread in list(self._threads.values()):
            thread.join()

    def _serve(self, connection: Connection) -> None:
        accelerator.use_in_this_thread()
        request: wire.OpenTransfer | DescribeUnits = connection.receive()
        if isinstance(request, DescribeUnits):
            serve_checkpoint_writer(connection, self._units())
            return
        channel = TransferChannel(self._context)
        self._threads[channel] = threading.current_thread()
        try:
            if request.backs_up_in is None:
                self._answer(channel, connection, request, None)
            elif request.backs_up_in == self._pool.generation and not self._pool.is_aborted:
                with self._writing:
                    self._answer(channel, connection, request, self._epoch(request.backs_up_in))
        except (ChannelBroken, RuntimeError) as error:  # the client reports it
            _log.debug("a transfer ended: %s", error)
        finally:
            channel.close()
            del self._threads[channel]

    def _epoch(self, generation: int) -> int:
        if self._store.held_epoch.label() is None:
            self._store.held_epoch.relabel(generation)
        return self._store.held_epoch.label() or 0

    def _answer(
        self, channel: TransferChannel, connection: Connection, request: wire.OpenTransfer, epoch: int | None
    ) -> None:
        routes = self._context.routes()
        uses_nccl = request.uses_nccl and self._context.uses_nccl()
        name = f"transfer-{secrets.token_hex(8)}"
        opened = wire.Opened(uses_nccl, name, self._pool.newest_generation, routes.exchange, routes.store, epoch)
        connection.send(opened)
        channel.listen(lambda: connection)
        channel.join_group(opened, is_server=True)
        _Session(channel, self._arena, self._units, may_write=epoch is not None).run()


class _Session:
    """Answers one client's requests, in order."""

    def __init__(
        self, channel: TransferChannel, arena: Arena, units: Callable[[], Mapping[str, Unit]], may_write: bool
    ) -> None:
        self._channel = channel
        self._arena = arena
        self._units = units
        self._may_write = may_write
        self._buffers = DoubleBuffer(channel.device)
        self._live_chunks: list[list[torch.Tensor]] = []
        self._no_room = ""

    def run(self) -> None:
        try:
            while True:
                self._handle(self._channel.receive())
        finally:
            self._channel.abort()
            self._buffers.abandon()

    def _handle(self, request: wire.TransferMessage) -> None:
        match request:
            case wire.Reserve():
                self._attempt(lambda: self._arena.reserve(request.total_bytes))
                self._report()
            case wire.Trim() if self._may_write:
                self._arena.trim(request.end)
                self._report()
            case wire.WriteChunk() if self._may_write:
                self._write(request, self._buffers.next())
            case wire.Flush():
                self._buffers.drain()
                self._report()
            case wire.ReadChunk():
                buffer = self._buffers.next()
                self._arena.read(buffer, request.nbytes, request.offset)
                self._channel.send_chunk(buffer, request.nbytes)
            case wire.Describe():
                self._channel.send(wire.Described(self._describe(request)))
            case wire.ReadLive():
                self._send_live(self._live_chunks[request.number])

    def _write(self, request: wire.WriteChunk, buffer: StagingBuffer) -> None:
        self._channel.receive_chunk(buffer, request.nbytes)
        buffer.defer(lambda: self._attempt(lambda: self._arena.write(buffer, request.nbytes, request.offset)))

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (MemoryError, OSError) as error:
            self._no_room = str(error)

    def _report(self) -> None:
        self._channel.send(wire.Done(self._no_room))
        self._no_room = ""

    def _describe(self, request: wire.Describe) -> SlotLabel:
        own = self._units()
        units = [own[name] if with_state else Unit(name, own[name].param) for name, with_state in request.units]
        entries = [entry for unit in units for entry in unit.entries()]
        sources = (tensors.local(entry.tensor) for entry in entries)
        self._live_chunks = list(packing.split(sources, packing.chunk_bytes(self._channel.device)))
        chunks = [Chunk(packing.size_of(pieces), 0) for pieces in self._live_chunks]
        return SlotLabel(START, -1, slots.lay_out(entries), extras_of(units), chunks)

    def _send_live(self, pieces: list[torch.Tensor]) -> None:
        nbytes = packing.size_of(pieces)
        buffer = self._buffers.next()
        with buffer.on_stream():
            packing.pack(pieces, buffer.view(nbytes))
        self._channel.send(wire.Checksum(buffer.checksum(nbytes)))
        self._channel.send_chunk(buffer, nbytes)
