"""Keeps what would be lost with this node on other nodes. In a job of one node it does nothing."""

import threading
from contextlib import closing

import msgspec

from samestep._protocol.cluster import Address, holder_of
from samestep._protocol.messages import Assignment
from samestep._protocol.points import Phase
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.store import CHECKPOINT_SNAPSHOT, PERIODIC_SNAPSHOTS, STRIPE_SLOTS, SnapshotStore
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives.dispatcher import Dispatcher
from samestep._worker.collectives.exchange import ExchangeStore
from samestep._worker.control import Control
from samestep._worker.transfers.channel import ChannelBroken, Context
from samestep._worker.transfers.client import Client


class Replicator:
    """Snapshots and slot labels go to the agents of the stripe. Chunks go to the rank's holder.

    Both connections belong to one generation, and are aborted together with the groups.
    """

    def __init__(
        self, store: SnapshotStore, dispatcher: Dispatcher, assignment: Assignment, control: Control, context: Context
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._rank = assignment.rank
        self._control = control
        self._context = context
        self.holder = holder_of(assignment.rank, assignment.node_size, assignment.routes.stripe)
        self._lock = threading.Lock()
        self._sender: Sender | None = None
        self._client: Client | None = None
        self._client_generation = -1
        self._lookup: ExchangeStore | None = None
        self._pool.call_on_abort(self._abort)

    def listeners(self) -> set[Address]:
        return {*self._control.routes.mates, *(self._client.channel.listeners if self._client else ())}

    def _abort(self) -> None:
        with self._lock:
            if self._sender:
                self._sender.abort()
            if self._client:
                self._client.channel.abort()
            if self._lookup:
                self._lookup.give_up()

    def close(self) -> None:
        """Only while no backup is being written."""
        self._abort()
        if self._client:
            self._client.channel.close()

    # Chunks.

    def _open_exchange(self, generation: int) -> ExchangeStore:
        return ExchangeStore(self._control.routes.exchange, self._context.secret, generation, "holders")

    def announce_server(self, port: int) -> None:
        """Tells the rank whose backup this worker holds where to send it. Once in each generation."""
        generation = self._pool.generation

        def post() -> None:
            try:
                with closing(self._open_exchange(generation)) as exchange:
                    exchange.set(str(self._rank), msgspec.json.encode((self._control.routes.host, port)))
            except (OSError, HandshakeRefused) as error:
                if self._pool.generation == generation:
                    self._dispatcher.fail(f"the connection to the agent that holds the addresses failed: {error}")

        if self.holder is not None and not self._pool.is_aborted:
            threading.Thread(target=post, name="samestep-announce", daemon=True).start()

    def connect_to_holder(self) -> Client | None:
        """None in a job of one node. Raises ChannelBroken once the generation is over."""
        if self.holder is None:
            return None
        generation = self._pool.generation

        def find_holder() -> Address:
            with closing(self._open_exchange(generation)) as exchange:
                with self._lock:
                    if self._pool.is_aborted or self._pool.generation != generation:
                        raise ChannelBroken("the groups were aborted")
                    self._lookup = exchange
                return msgspec.json.decode(exchange.get(str(self.holder)), type=Address)

        with self._lock:
            if self._pool.is_aborted:
                raise ChannelBroken("the groups were aborted")
            if self._client is None or self._client_generation != generation:
                self._client = Client(self._context, find_holder, generation, self._dispatcher.await_idle_network)
                self._client_generation = generation
        self._client.await_open()
        return self._client

    # Snapshots and labels.

    def _current_sender(self) -> Sender | None:
        mates = self._control.routes.mates
        with self._lock:
            if self._pool.is_aborted or not mates:
                return None
            if self._sender is None or self._sender.generation != self._pool.generation:
                self._sender = Sender(self._store, self._rank, mates, self._context.secret, self._pool.generation)
            return self._sender

    def offer_snapshot(self, index: int) -> None:
        sender = self._current_sender() if self._control.routes.mates else None
        if sender:
            sender.offer_snapshot(index)

    def offer_slot(self, index: int) -> None:
        sender = self._current_sender()
        if sender:
            sender.offer_slot(self._store.slots[index])

    def resend(self, committed: int) -> None:
        """After a recovery a node of the stripe may be new, so the last commit is sent again."""
        if self.holder is None:
            return
        for index, snapshot in enumerate(self._store.snapshots[:CHECKPOINT_SNAPSHOT]):
            label = snapshot.label()
            is_of_commit = label and label.points[0].call == committed and label.points[0].phase != Phase.ENTRY
            if is_of_commit or index in PERIODIC_SNAPSHOTS:
                self.offer_snapshot(index)
        for index in STRIPE_SLOTS:
            self.offer_slot(index)

    def flush(self) -> None:
        """Returns once the stripe has all that was offered. Raises ChannelBroken once the generation is over."""
        if self.holder is None:
            return
        sender = self._current_sender()
        if sender is None or not sender.flush():
            raise ChannelBroken(sender.error if sender else "the groups were aborted")
