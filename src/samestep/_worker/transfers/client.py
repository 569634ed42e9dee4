"""The client's end of a channel: it writes a backup to its holder, or reads from a holder or a live replica."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from samestep._protocol.cluster import Address
from samestep._snapshots.slots import Slot, SlotReader
from samestep._snapshots.staging import StagingBuffer
from samestep._snapshots.store import SlotLabel
from samestep._transport.blocking import Connection, keep_alive
from samestep._worker.state.bulk import Unit, fill_units
from samestep._worker.transfers import wire
from samestep._worker.transfers.channel import Context, TransferChannel


class Client:
    """It begins to connect at once. Every method waits for that, and raises ChannelBroken if the peer fails."""

    def __init__(
        self,
        context: Context,
        find_server: Callable[[], Address],
        backs_up_in: int | None = None,
        before_write: Callable[[], None] = lambda: None,
    ) -> None:
        def connect() -> Connection:
            connection = Connection.open(find_server(), context.secret, wire.Answer)
            keep_alive(connection.socket, idle_s=30)
            connection.send(wire.OpenTransfer(context.uses_nccl(), backs_up_in))
            return connection

        self.channel = TransferChannel(context)
        self.channel.listen(connect)
        self._opened: wire.Opened | None = None
        self._reserved_bytes = 0
        self._before_write = before_write

    def await_open(self) -> wire.Opened:
        if self._opened is None:
            opened: wire.Opened = self.channel.receive()
            self.channel.join_group(opened, is_server=False)
            self._opened = opened
        return self._opened

    # As the destination of a backup.

    def reserve(self, total_bytes: int) -> None:
        if total_bytes > self._reserved_bytes:
            self._ask(wire.Reserve(total_bytes))
            self._reserved_bytes = total_bytes

    def trim(self, end: int) -> None:
        self._ask(wire.Trim(end))
        self._reserved_bytes = min(self._reserved_bytes, end)

    def write(self, buffer: StagingBuffer, nbytes: int, offset: int) -> None:
        self._before_write()
        self.channel.send(wire.WriteChunk(offset, nbytes))
        self.channel.send_chunk(buffer, nbytes)

    def flush(self) -> None:
        self._ask(wire.Flush())

    def _ask(self, request: wire.TransferMessage) -> None:
        self.channel.send(request)
        done: wire.Done = self.channel.receive()
        if done.no_room:
            raise MemoryError(f"on the node that keeps it, {done.no_room}")

    # As the source of a recovery.

    def open_held(self, label: SlotLabel) -> Slot:
        """A slot of this rank, whose chunks the server holds."""

        def fetch(number: int, buffer: StagingBuffer) -> Callable[[], int]:
            chunk = label.chunks[number]
            assert chunk.held is not None
            self.channel.send(wire.ReadChunk(chunk.held, chunk.nbytes))
            self.channel.receive_chunk(buffer, chunk.nbytes)
            return partial(_settled, buffer, lambda: chunk.checksum)

        self.await_open()
        return Slot(label, fetch, self.channel.device)

    def open_live(self, units: Sequence[Unit]) -> Slot:
        """These units, straight from the server's own tensors."""

        def fetch(number: int, buffer: StagingBuffer) -> Callable[[], int]:
            self.channel.receive_chunk(buffer, label.chunks[number].nbytes)
            self.channel.send(wire.ReadLive(number))
            return partial(_settled, buffer, lambda: self.channel.receive().value)

        self.await_open()
        self.channel.send(wire.Describe([(unit.name, bool(unit.optimizers)) for unit in units]))
        label: SlotLabel = self.channel.receive().label
        return Slot(label, fetch, self.channel.device)


def copy_live_units(context: Context, donor: Address, units: Sequence[Unit]) -> int:
    """Fills the units in place from a replica. Returns the bytes copied."""
    client = Client(context, lambda: donor)
    with closing(client.channel), closing(SlotReader([client.open_live(units)])) as reader:
        return fill_units(reader, {unit.name: unit for unit in units})


def _settled(buffer: StagingBuffer, checksum: Callable[[], int]) -> int:
    buffer.settle()
    return checksum()
