"""Short notes between the ranks after a recovery, for what their collectives can't tell them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from samestep._protocol.cluster import Routes
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives.exchange import ExchangeStore
from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.pool import CommunicatorPool


class PeerNotes:
    """A rank's first note on a topic stays for one generation. Raises Aborted once that generation is over."""

    def __init__(self, pool: CommunicatorPool, secret: str, routes: Callable[[], Routes], rank: int) -> None:
        self._pool = pool
        self._secret = secret
        self._routes = routes
        self._rank = rank
        self._lock = threading.Lock()
        self._open: set[ExchangeStore] = set()
        pool.call_on_abort(self._give_up)

    def post(self, generation: int, notes: dict[str, bytes]) -> None:
        with self._exchange(generation) as exchange:
            for topic, note in notes.items():
                exchange.set(f"{topic}/{self._rank}", note)

    def read(self, generation: int, topic: str, ranks: list[int]) -> list[bytes]:
        """Waits until each of those ranks has posted."""
        keys = [f"{topic}/{rank}" for rank in ranks]
        with self._exchange(generation) as exchange:
            exchange.wait(keys)
            return [exchange.get(key) for key in keys]

    @contextmanager
    def _exchange(self, generation: int) -> Iterator[ExchangeStore]:
        try:
            with closing(ExchangeStore(self._routes().exchange, self._secret, generation, "notes")) as exchange:
                with self._lock:
                    self._open.add(exchange)
                try:
                    if self._pool.is_aborted or self._pool.generation != generation:
                        raise Aborted
                    yield exchange
                finally:
                    with self._lock:
                        self._open.remove(exchange)
        except (OSError, HandshakeRefused):
            self._pool.abort_generation(generation)  # no group can connect without the exchange either
            raise Aborted from None

    def _give_up(self) -> None:
        with self._lock:
            for exchange in self._open:
                exchange.give_up()
