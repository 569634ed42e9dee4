"""The native backends of one worker: built for each generation, cut all at once.

NCCL is stopped in two steps. An aborted kernel lets its peers' kernels end as if all were well, with garbage. So `cut`
only marks the generation as over, and `abort` follows when the coordinator knows that every rank has made that mark.
"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from samestep import _accelerator as accelerator
from samestep._protocol.cluster import Routes
from samestep._protocol.messages import Assignment, Start
from samestep._transport.frames import HandshakeRefused
from samestep._worker.collectives import gloo, nccl
from samestep._worker.collectives.exchange import Meeting
from samestep._worker.collectives.specs import Cut, GroupSpec, Link
from samestep._worker.collectives.tree import Tree


class _Greeting(msgspec.Struct, array_like=True):
    """What each member of a group tells the others before they connect."""

    listeners: set[gloo.Address]
    has_used_nccl: bool
    knows_gpu: bool  # a replacement that starts from the script's top may not, and then repeats each first use


class CommunicatorPool:
    outlives_peers = True  # else the script's timeouts and NCCL's watchdog stay as they are

    def __init__(self, assignment: Assignment, secret: str, routes: Callable[[], Routes]) -> None:
        self._secret, self._routes = secret, routes
        self._is_one_node = assignment.node_size == assignment.world_size
        self.on_cut: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        self._names: Counter[str] = Counter()
        self._halted_by = -1
        self._old_links: list[Link] = []
        self.generation = assignment.generation
        self.is_cut = assignment.start != Start.FIRST
        self.specs: list[GroupSpec] = []

    def add(self, spec: GroupSpec) -> None:
        if self.outlives_peers and spec.has_nccl:
            nccl.prepare_environment()
        with self._lock:
            # torch reuses names after destroy_process_group(), and gives one name to groups that don't overlap.
            self._names[spec.name] += 1
            spec.name = f"{spec.name}.{self._names[spec.name]}.{spec.ranks[0]}"
            self.specs.append(spec)
            if not self.is_cut:
                self._start(spec)

    def nccl_spec(self, spec: GroupSpec, gpu: torch.device, peer: int | None) -> GroupSpec:
        """The lane that carries an NCCL operation on `spec`. With a `peer`, that is a lone send or receive.

        As in torch, each pair of ranks has a communicator for those. Here it has a backend of its own too.
        """
        accelerator.claim(gpu)
        if peer is None:
            spec.gpu = gpu
            return spec
        with self._lock:
            if peer not in spec.pairs:
                low, high = sorted((spec.rank, peer))
                name = f"{spec.name}:{low}-{high}"
                ranks = spec.ranks[low], spec.ranks[high]
                rank = int(spec.rank == high)
                spec.pairs[peer] = GroupSpec(name, ranks, rank, {"cuda": "nccl"}, spec.options, gpu=gpu, is_pair=True)
                self.add(spec.pairs[peer])
            return spec.pairs[peer]

    def connected(self, spec: GroupSpec) -> Link:
        link = spec.link
        if self.is_cut or link is None:
            raise Cut
        link.wait()
        return link

    def connected_by_nccl(self, spec: GroupSpec) -> Link:
        """As in torch, a group that is never used gets no communicator, since each takes GPU memory."""
        link = self.connected(spec)
        assert link.communicator
        if not link.communicator.settled.is_set() and link.communicator.request():
            arguments = spec, link, self.generation
            threading.Thread(target=self._first_use, args=arguments, name="samestep-nccl", daemon=True).start()
        link.wait_for_nccl()
        return link

    def await_links(self, needed: list[GroupSpec]) -> BaseException | None:
        """Waits for those lanes, and then for any whose members are all there. Returns the error of one that failed."""
        try:
            for spec in needed:
                self._await_link(spec)
            for spec in list(self.specs):
                if spec.link and spec.link.has_all_members:
                    self._await_link(spec)
        except Cut:
            pass
        except RuntimeError as error:
            return error
        return None

    def _await_link(self, spec: GroupSpec) -> None:
        link = self.connected(spec)
        if link.reconnects_nccl:
            link.wait_for_nccl()

    def _communicators(self) -> list[nccl.Communicator]:
        return [spec.link.communicator for spec in self.specs if spec.link and spec.link.communicator]

    def has_nccl(self) -> bool:
        return any(spec.has_nccl for spec in self.specs)

    def is_connecting_nccl(self) -> bool:
        return not self.is_cut and any(communicator.is_connecting for communicator in self._communicators())

    def has_nccl_error(self) -> bool:
        with self._lock:
            return not self.is_cut and any(communicator.has_failed() for communicator in self._communicators())

    def awaits_abort(self) -> bool:
        with self._lock:
            return self.is_cut and any(communicator.is_live for communicator in self._communicators())

    def cut(self, halted_by: int = -1) -> None:
        """Wakes every wait in every group, also those of peers that wait for us. Only NCCL's kernels run on."""
        with self._lock:
            self._halted_by = max(self._halted_by, halted_by)
            if self.is_cut:
                return
            self.is_cut = True
            links = [spec.link for spec in self.specs if spec.link]
            for link in links:
                link.abandon()
            gloo.cut({address for link in links for address in link.listeners})
            self.on_cut()
            # Not the next generation's, nor the one started below: if gloo's thread starts it, it has gloo's name.
            threads = gloo.list_threads()
        threading.Thread(target=_see_to_rest, args=(links, threads), name="samestep-rest", daemon=True).start()

    def abort(self) -> None:
        """Ends NCCL's kernels. Only for when every rank has been cut."""
        with self._lock:
            for spec in self.specs:
                if self.is_cut and spec.link:
                    spec.link.abort()

    def rejoin(self, generation: int) -> bool:
        """Starts to connect every lane again, unless a later generation has been announced."""
        self.abort()
        for spec in self.specs:
            if spec.link and spec.link.aborter:
                spec.link.aborter.join()  # the agent ends a worker whose abort hangs
        with self._lock:
            if self._halted_by > generation:
                return False
            self._old_links += [spec.link for spec in self.specs if spec.link]
            self.generation, self.is_cut = generation, False
            for spec in self.specs:
                self._start(spec)
            return True

    def sweep(self) -> None:
        """Frees what no recovery can need once a call has committed."""
        if not self._old_links and not any(spec.closed for spec in self.specs):
            return
        with self._lock:
            self._old_links += [spec.link for spec in self.specs if spec.closed and spec.link]
            self.specs = [spec for spec in self.specs if not spec.closed]
            old, self._old_links = self._old_links, []
        for link in old:
            link.abort()
            link.native = link.tree = None

    def close(self) -> None:
        for spec in self.specs:
            spec.close()
        links = [*self._old_links, *(spec.link for spec in self.specs if spec.link)]
        self.sweep()
        self.is_cut = True
        for thread in [thread for link in links for thread in link.threads]:
            thread.join(1.0)

    def _start(self, spec: GroupSpec) -> None:
        link = spec.link = Link()
        # Read here, so that a first use which overtakes the thread does not look like an earlier one.
        arguments = spec, link, self.generation, spec.gpu is not None
        link.builder = threading.Thread(target=self._connect, args=arguments, name="samestep-link", daemon=True)
        link.builder.start()

    def _meet(self, spec: GroupSpec, link: Link, generation: int) -> closing[Meeting]:
        meeting = Meeting(self._routes().exchange, self._secret, generation, spec.name)
        with self._lock:
            link.meeting = meeting
            if link.abandoned.is_set():
                meeting.close()
                raise Cut
        return closing(meeting)

    def _connect(self, spec: GroupSpec, link: Link, generation: int, has_used_nccl: bool) -> None:
        try:
            with self._lock:
                link.tree = None if spec.backends else Tree(spec.rank, len(spec.ranks))
            with self._meet(spec, link, generation) as meeting:
                native = self._build(spec, link, meeting, f"samestep/{generation}/{spec.name}", has_used_nccl)
            with self._lock:
                if link.abandoned.is_set():  # it connected after the cut
                    gloo.cut(link.listeners)
                    link.abort()
                else:
                    link.native = native
        except (OSError, HandshakeRefused) as error:
            link.error = _meeting_failed(error)
        except Exception as error:
            link.error = RuntimeError(str(error))
        # Not at its next use: that may be a batch of sends and receives, which only some members take part in.
        communicator = link.communicator if link.reconnects_nccl and not link.error else None
        if communicator:
            communicator.request()
        link.settled.set()
        if communicator:
            communicator.connect(spec.gpu or accelerator.device())

    def _first_use(self, spec: GroupSpec, link: Link, generation: int) -> None:
        """Enters NCCL only once all members want to, which keeps short the time in which it can't be stopped."""
        assert link.communicator and spec.gpu
        try:
            with self._meet(spec, link, generation) as meeting:
                meeting.exchange("nccl", spec.rank, len(spec.ranks), b"")
        except Cut:
            pass
        except (OSError, HandshakeRefused) as error:
            link.communicator.fail(_meeting_failed(error))
        else:
            link.communicator.connect(spec.gpu)

    def _build(self, spec: GroupSpec, link: Link, meeting: Meeting, name: str, has_used_nccl: bool) -> Any:
        if link.tree:
            link.tree.connect(meeting, self._routes().host, self._secret)
            return link.tree
        size, kinds = len(spec.ranks), dist.ProcessGroup.BackendType
        devices, listeners, link.device_threads = self._open_devices(spec)
        # All members are present before any backend is built, since its waits can't be given up.
        own = msgspec.json.encode(_Greeting(listeners, has_used_nccl, accelerator.is_in_use()))
        heard = meeting.exchange("greeting", spec.rank, size, own)
        greetings = [msgspec.json.decode(greeting, type=_Greeting) for greeting in heard]
        link.listeners = {address for greeting in greetings for address in greeting.listeners}
        was_used = any(greeting.has_used_nccl for greeting in greetings)
        link.reconnects_nccl = was_used and all(greeting.knows_gpu for greeting in greetings)
        link.has_all_members = True

        native: Any = dist.ProcessGroup(dist.HashStore(), spec.rank, size)
        built, timeout = {}, spec.patience if self.outlives_peers else spec.timeout
        if devices:
            built["gloo"] = kinds.GLOO, gloo.connect(meeting, spec.rank, size, devices, timeout)
        if spec.has_nccl:
            # A client of its own: a wait on a shared one would hold up every other lane.
            store = dist.PrefixStore(name, dist.TCPStore(*self._routes().store, timeout=spec.patience))
            built["nccl"] = kinds.NCCL, nccl.make_backend(store, spec.rank, spec.ranks, name, spec.options, timeout)
            link.communicator = nccl.Communicator(built["nccl"][1])
        native._set_default_backend(kinds.NCCL if "nccl" in built else kinds.GLOO)
        for device_type, backend in spec.backends.items():
            native._register_backend(torch.device(device_type), *built[backend])
        return native

    def _open_devices(self, spec: GroupSpec) -> tuple[list[Any], set[gloo.Address], set[str]]:
        if "gloo" not in spec.backends.values():
            return [], set(), set()
        routes = self._routes()
        return gloo.open_devices(None if self._is_one_node else routes.host, routes.is_detour)


def _meeting_failed(error: Exception) -> RuntimeError:
    return RuntimeError(f"the connection to the group's meeting place failed: {error}")


def _see_to_rest(links: list[Link], threads: set[str]) -> None:
    gloo.await_rest(threads)
    for link in links:
        link.at_rest.set()
        while link.on_rest:
            with suppress(KeyError):
                link.on_rest.popitem()[1]()
