"""One process group's native backends in one generation."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import torch.distributed as dist

from samestep import _accelerator as accelerator
from samestep._compat import c10d
from samestep._protocol.cluster import Routes
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives import gloo, nccl
from samestep._worker.collectives.exchange import ExchangeStore
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.collectives.tree import Tree


class Aborted(Exception):
    """The groups of this generation are gone."""


@dataclass(frozen=True)
class LinkSettings:
    """The same for all links of a worker."""

    secret: str
    routes: Callable[[], Routes]
    is_one_node: bool
    keeps_script_timeouts: bool
    lock: threading.RLock  # the pool's, so that an abort sees each link either before or after a change


class _Greeting(msgspec.Struct, array_like=True):
    """What each member of a group tells the others before they connect."""

    listeners: set[gloo.Address]
    has_used_nccl: bool
    knows_gpu: bool  # a replacement that starts from the script's top may not, and then repeats each first use


class Link:
    """Connecting blocks on absent peers, so a thread does it. `abort` must end every wait for the link."""

    def __init__(self, spec: GroupSpec, generation: int, settings: LinkSettings) -> None:
        self._spec = spec
        self.generation = generation
        self._settings = settings
        self.settled = threading.Event()  # it has connected, failed or been aborted
        self.aborted = threading.Event()
        self.quiet = threading.Event()  # aborted, and writing to no tensor any more
        self.native: Any = None
        self.tree: Tree | None = None
        self.communicator: nccl.Communicator | None = None
        self.error: RuntimeError | None = None
        self.has_all_members = False  # from here on, connecting waits for no rank's script
        self.reconnects_nccl = False
        self.listeners: set[gloo.Address] = set()
        self.device_threads: set[str] = set()
        self._exchange: ExchangeStore | None = None
        self._when_quiet: dict[object, Callable[[], None]] = {}
        self._aborter: threading.Thread | None = None
        # Read here, so that a first use which overtakes the thread does not look like an earlier one.
        self._has_used_nccl = spec.gpu is not None
        self._builder = threading.Thread(target=self._connect, name="samestep-link", daemon=True)
        self._builder.start()

    def wait(self) -> None:
        self.settled.wait()
        self._raise_for(self.error)

    def wait_for_nccl(self) -> None:
        """As in torch, a group that is never used gets no communicator, since each takes GPU memory."""
        assert self.communicator
        if not self.communicator.settled.is_set() and self.communicator.request():
            threading.Thread(target=self._first_use_of_nccl, name="samestep-nccl", daemon=True).start()
        self.communicator.settled.wait()
        self._raise_for(self.communicator.error)

    def _raise_for(self, error: BaseException | None) -> None:
        if self.aborted.is_set():
            raise Aborted
        if error:
            raise error

    def abort(self) -> None:
        """Wakes whoever waits for this link. NCCL's kernels go on until `abort_kernels`."""
        self.aborted.set()
        self.settled.set()
        if self._exchange:
            self._exchange.give_up()
        if self.tree:
            self.tree.shut_down()
        if self.communicator:
            self.communicator.abandon()

    def abort_kernels(self) -> None:
        self.abort()
        if self.communicator:
            self._aborter = self.communicator.abort() or self._aborter

    def await_kernel_abort(self) -> None:
        if self._aborter:
            self._aborter.join()  # the agent ends a worker whose abort hangs

    def join_threads(self, timeout_s: float | None = None) -> None:
        for thread in filter(None, (self._builder, self._aborter)):
            thread.join(timeout_s)

    def free(self) -> None:
        self.native = None
        self.tree = None

    def call_when_quiet(self, key: object, callback: Callable[[], None]) -> None:
        """It may be called twice."""
        self._when_quiet[key] = callback
        if self.quiet.is_set():
            callback()

    def cancel_callback(self, key: object) -> None:
        self._when_quiet.pop(key, None)

    def on_quiet(self) -> None:
        self.quiet.set()
        while self._when_quiet:
            with suppress(KeyError):
                _, callback = self._when_quiet.popitem()
                callback()

    def _open_exchange(self) -> closing[ExchangeStore]:
        settings = self._settings
        exchange = ExchangeStore(settings.routes().exchange, settings.secret, self.generation, self._spec.name)
        with settings.lock:
            self._exchange = exchange
            if self.aborted.is_set():
                exchange.close()
                raise Aborted
        return closing(exchange)

    def _connect(self) -> None:
        spec = self._spec
        try:
            with self._settings.lock:
                self.tree = None if spec.backends else Tree(spec.rank, len(spec.ranks))
            with self._open_exchange() as exchange:
                native = self._build(exchange)
            with self._settings.lock:
                if self.aborted.is_set():  # it connected after the abort
                    gloo.shut_down_connections(self.listeners)
                    self.abort_kernels()
                else:
                    self.native = native
        except (OSError, HandshakeRefused) as error:
            self.error = _exchange_failed(error)
        except Exception as error:
            self.error = RuntimeError(str(error))
        # Not at its next use: that may be a batch of sends and receives, which only some members take part in.
        communicator = self.communicator if self.reconnects_nccl and not self.error else None
        if communicator:
            communicator.request()
        self.settled.set()
        if communicator:
            communicator.connect(spec.gpu or accelerator.device())

    def _first_use_of_nccl(self) -> None:
        """Enters NCCL only once all members want to, which keeps short the time in which it can't be stopped."""
        spec = self._spec
        assert self.communicator and spec.gpu
        try:
            with self._open_exchange() as exchange:
                exchange.all_gather("nccl", spec.rank, len(spec.ranks), b"")
        except Aborted:
            pass
        except (OSError, HandshakeRefused) as error:
            self.communicator.fail(_exchange_failed(error))
        else:
            self.communicator.connect(spec.gpu)

    def _build(self, exchange: ExchangeStore) -> Any:
        spec = self._spec
        routes = self._settings.routes()
        if self.tree:
            tree = self.tree
            tree.connect(exchange, routes.host, self._settings.secret)
            return tree
        devices: list[Any] = []
        listeners: set[gloo.Address] = set()
        if spec.has_gloo:
            host = None if self._settings.is_one_node else routes.host
            devices, listeners, self.device_threads = gloo.open_devices(host, routes.is_failover)
        self._greet(exchange, listeners)

        timeout = spec.timeout if self._settings.keeps_script_timeouts else spec.backend_timeout
        backends = {}
        if spec.has_gloo:
            backends["gloo"] = gloo.connect(exchange, spec.rank, len(spec.ranks), devices, timeout)
        if spec.has_nccl:
            name = f"samestep/{self.generation}/{spec.name}"
            # A client of its own: a wait on a shared one would hold up every other group.
            client = c10d.connect_to_store(self._settings.routes().store, spec.backend_timeout)
            store = dist.PrefixStore(name, client)
            backends["nccl"] = nccl.make_backend(store, spec.rank, spec.ranks, name, spec.options, timeout)
            self.communicator = nccl.Communicator(backends["nccl"])
        return c10d.new_native_group(spec.rank, len(spec.ranks), spec.backends, backends)

    def _greet(self, exchange: ExchangeStore, listeners: set[gloo.Address]) -> None:
        """Waits for all members before any backend is built, since a backend's own waits can't be given up."""
        own = msgspec.json.encode(_Greeting(listeners, self._has_used_nccl, accelerator.is_in_use()))
        heard = exchange.all_gather("greeting", self._spec.rank, len(self._spec.ranks), own)
        greetings = [msgspec.json.decode(greeting, type=_Greeting) for greeting in heard]
        self.listeners = {address for greeting in greetings for address in greeting.listeners}
        was_used = any(greeting.has_used_nccl for greeting in greetings)
        self.reconnects_nccl = was_used and all(greeting.knows_gpu for greeting in greetings)
        self.has_all_members = True


def _exchange_failed(error: Exception) -> RuntimeError:
    return dist.DistNetworkError(f"the connection to the agent that holds the group's addresses failed: {error}")
