"""The native backends of one worker: built anew for each generation, and aborted all at once."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable

import torch

from samestep import _accelerator as accelerator
from samestep._protocol.cluster import Routes
from samestep._protocol.messages import Assignment, Start
from samestep._transport.stack_file import Tally, TallyTable
from samestep._worker.collectives import gloo, nccl
from samestep._worker.collectives.link import Aborted, Link, LinkSettings
from samestep._worker.collectives.ops import Op
from samestep._worker.collectives.specs import GroupSpec

_log = logging.getLogger(__name__)


class CommunicatorPool:
    """Holds a Link for each group. Any thread may abort it; only the script's thread reconnects it.

    NCCL is stopped in two steps, because an aborted kernel lets its peers' kernels end as if all were well, with
    garbage. `abort` only marks the generation as over. `abort_kernels` follows when the coordinator knows that every
    rank has made that mark, so no rank trusts the garbage.

    The next generation's links may connect ahead, while a replacement still gets its state. They carry nothing until
    `reconnect` takes them over, so a further halt can end them at once.
    """

    outlives_peers = True  # else the script's timeouts and NCCL's watchdog stay as they are

    def __init__(self, assignment: Assignment, secret: str, routes: Callable[[], Routes]) -> None:
        self.generation = assignment.generation
        self.is_aborted = assignment.start != Start.FIRST
        self.first_generation = None if self.is_aborted else self.generation  # the job's, if this process was in it
        self._lock = threading.RLock()
        is_one_node = assignment.node_size == assignment.world_size
        self._settings = LinkSettings(secret, routes, is_one_node, not self.outlives_peers, self._lock)
        self._specs: list[GroupSpec] = []
        self._tallies = TallyTable(assignment.stack_file)
        self._links: dict[GroupSpec, Link] = {}
        self._links_ahead: dict[GroupSpec, Link] = {}
        self._old_links: list[Link] = []
        self._name_counts: Counter[str] = Counter()
        self._announced_generation = -1
        self._abort_callbacks: list[Callable[[], None]] = []

    @property
    def is_superseded(self) -> bool:
        """Whether the coordinator has begun a later generation."""
        return self.generation < self._announced_generation

    @property
    def newest_generation(self) -> int:
        return max(self.generation, self._announced_generation)

    def listeners(self) -> set[gloo.Address]:
        return {address for link in list(self._links.values()) for address in link.listeners}

    def call_on_abort(self, callback: Callable[[], None]) -> None:
        """It is also called at each further halt, while the groups are already aborted."""
        self._abort_callbacks.append(callback)

    def add(self, spec: GroupSpec) -> None:
        if self.outlives_peers and spec.has_nccl:
            nccl.prepare_environment()
        with self._lock:
            self._name_counts[spec.name] += 1
            spec.make_name_unique(self._name_counts[spec.name])
            self._specs.append(spec)
            if spec.backends and not spec.is_pair:
                spec.keep_tally_in(self._tallies.take(spec.describe()))
            if not self.is_aborted:
                self._links[spec] = Link(spec, self.generation, self._settings)

    def holds(self, spec: GroupSpec) -> bool:
        return spec in self._specs

    def lacks_members(self, spec: GroupSpec) -> bool:
        link = self._links.get(spec)
        return link is not None and not link.has_all_members

    def groups_of_setup(self) -> list[GroupSpec]:
        return [spec for spec in self._specs if not (spec.is_closed or spec.is_pair or spec.is_late)]

    def nccl_carrier(self, spec: GroupSpec, gpu: torch.device, peer: int | None) -> GroupSpec:
        """The group whose backend runs an NCCL operation on `spec`. With a `peer`, that is a lone send or receive.

        As in torch, each pair of ranks has a communicator for those. Here it has a backend of its own too.
        """
        accelerator.claim(gpu)
        if peer is None:
            spec.note_nccl_use(gpu)
            return spec
        with self._lock:
            if peer not in spec.pairs:
                self.add(spec.add_pair(peer, gpu))
            return spec.pairs[peer]

    def connected(self, spec: GroupSpec) -> Link:
        link = self._links.get(spec)
        if self.is_aborted or link is None:
            raise Aborted
        link.wait()
        return link

    def connected_by_nccl(self, spec: GroupSpec) -> Link:
        link = self.connected(spec)
        link.wait_for_nccl()
        return link

    def ready_link(self, op: Op) -> Link | None:
        """The link of its group, if using that takes no wait and no note of a first use."""
        link = self._links.get(op.spec)
        if self.is_aborted or link is None or link.native is None:
            return None
        if op.is_nccl and not (op.spec.gpu and link.communicator and link.communicator.is_connected):
            return None
        return link

    def link_for(self, op: Op) -> Link:
        if op.on_first_use and not self.is_aborted and op.spec.note_use(self.generation):
            op.on_first_use()
        return self.connected_by_nccl(op.carrier) if op.is_nccl else self.connected(op.spec)

    def await_links(self, needed: list[GroupSpec]) -> RuntimeError | None:
        """Waits for those groups, and then for any whose members are all there. Returns the first error."""
        try:
            for spec in needed:
                self._await_link(spec)
            for spec, link in list(self._links.items()):
                if link.has_all_members:
                    self._await_link(spec)
        except Aborted:
            pass
        except RuntimeError as error:
            return error
        return None

    def _await_link(self, spec: GroupSpec) -> None:
        link = self.connected(spec)
        if link.reconnects_nccl:
            link.wait_for_nccl()

    def _communicators(self) -> list[nccl.Communicator]:
        return [link.communicator for link in list(self._links.values()) if link.communicator]

    def has_nccl(self) -> bool:
        return any(spec.has_nccl for spec in self._specs)

    def is_connecting_nccl(self) -> bool:
        return not self.is_aborted and any(communicator.is_connecting for communicator in self._communicators())

    def has_nccl_error(self) -> bool:
        with self._lock:
            return not self.is_aborted and any(communicator.has_failed() for communicator in self._communicators())

    def has_running_kernels(self) -> bool:
        """Whether it is aborted, and may have kernels that only `abort_kernels` can end."""
        with self._lock:
            return self.is_aborted and any(communicator.is_live for communicator in self._communicators())

    def abort(self, announced_generation: int = -1) -> None:
        """Wakes every wait in every group, also those of peers that wait for us. Only NCCL's kernels run on."""
        with self._lock:
            was_aborted = self.is_aborted
            is_new_halt = announced_generation > self._announced_generation
            self._announced_generation = max(self._announced_generation, announced_generation)
            self.is_aborted = True
            if is_new_halt or not was_aborted:
                for callback in self._abort_callbacks:
                    callback()
            self._drop_links_ahead(before=self._announced_generation)
            if was_aborted:
                return
            links = list(self._links.values())
            for link in links:
                link.abort()
            gloo.shut_down_connections(self.listeners())
            # Not the next generation's, nor the one started below: if gloo's thread starts it, it has gloo's name.
            threads = gloo.list_threads()
        _log.debug("aborted the %d groups of generation %d", len(links), self.generation)
        threading.Thread(target=_await_quiet, args=(links, threads), name="samestep-quiet", daemon=True).start()

    def abort_generation(self, generation: int) -> None:
        """For a thread that may hear of a failure only after the recovery from it."""
        with self._lock:
            if generation == self.generation:
                self.abort()

    def abort_kernels(self) -> None:
        """Only for when every rank has called `abort`."""
        with self._lock:
            if self.is_aborted:
                for link in list(self._links.values()):
                    link.abort_kernels()

    def _drop_links_ahead(self, before: int) -> None:
        with self._lock:
            for spec, link in list(self._links_ahead.items()):
                if link.generation < before:
                    self._old_links.append(self._links_ahead.pop(spec))
                    link.abort_kernels()
                    gloo.shut_down_connections(link.listeners)

    def _end_links(self, before: int) -> None:
        """Old communicators must give back their GPU memory before new ones take theirs."""
        self.abort_kernels()
        self._drop_links_ahead(before)
        for link in [*self._links.values(), *self._old_links]:
            link.await_kernel_abort()

    def connect_ahead(self, generation: int) -> None:
        """Starts to connect the groups of that generation, and stays aborted."""
        self._end_links(before=generation)
        with self._lock:
            if self._announced_generation > generation:
                return
            for spec in self._specs:
                if spec.can_connect_ahead and spec not in self._links_ahead:
                    self._links_ahead[spec] = Link(spec, generation, self._settings)

    def reconnect(self, generation: int) -> bool:
        """Starts to connect every group again. Returns False if a later generation has been announced."""
        self._end_links(before=generation)
        with self._lock:
            if self._announced_generation > generation:
                return False
            self._old_links += self._links.values()
            self.generation = generation
            for spec in self._specs:
                spec.tally.reset()  # so that a replacement counts as its peers do
            ahead = self._links_ahead
            self._links_ahead = {}
            self._links = {spec: ahead.get(spec) or Link(spec, generation, self._settings) for spec in self._specs}
            self.is_aborted = False
            return True

    def free_old_links(self) -> None:
        """Once a call has committed, no recovery can need them, nor the groups that the script has destroyed."""
        if not self._old_links and not any(spec.is_closed for spec in self._specs):
            return
        with self._lock:
            old = self._old_links + [self._links.pop(spec) for spec in list(self._links) if spec.is_closed]
            for spec in self._specs:
                if spec.is_closed:
                    self._tallies.give_back(spec.tally)
                    spec.keep_tally_in(Tally())
            self._specs = [spec for spec in self._specs if not spec.is_closed]
            self._old_links = []
        for link in old:
            link.abort_kernels()
            link.free()

    def close(self) -> None:
        for spec in self._specs:
            spec.close()
        self._drop_links_ahead(before=sys.maxsize)
        links = [*self._old_links, *self._links.values()]
        self.free_old_links()
        self.is_aborted = True
        for link in links:
            link.join_threads(timeout_s=1.0)


def _await_quiet(links: list[Link], threads: set[str]) -> None:
    gloo.await_quiet(threads)
    for link in links:
        link.on_quiet()
