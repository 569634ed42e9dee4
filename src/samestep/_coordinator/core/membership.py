"""Which node holds which group of ranks, which worker holds which rank, and the outbox for effects."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import chain

from samestep._coordinator.core.effects import Broadcast, Drop, Effect, Persist, Record, Say, Send
from samestep._coordinator.core.members import Node, RankSlot, Worker
from samestep._coordinator.core.stripes import form_stripes, stripes_by_order
from samestep._coordinator.core.transfer_progress import TransferProgress
from samestep._protocol import messages as m
from samestep._protocol.cluster import Address, JobRecord, Pace, Stripe, holder_of, stripe_mates
from samestep._protocol.events import AnyEvent, Notice, RankAssigned
from samestep._protocol.settings import JobSettings

MOST_FAILED_NAMES = 256
GENERATIONS_IN_A_TERM = 1_000_000  # so that no two coordinators use the same number


class Membership:
    """The job's nodes, workers and rank slots, and the counters that every node must agree on.

    A group is the ranks of one node. What must stay true:
    - A rank has at most one holder, and `workers` has every holder and every successor.
    - A holder that has been released stays in `leaving` until it has exited, since it may still write to its store.
    - `generation` only rises once this coordinator has used it, and no two terms use the same one.
    - The stripes never change once the job has started, since the backups would have to move.
    - After `groups` has changed, no rank trains until `is_persisted`.
    """

    def __init__(
        self, settings: JobSettings, term: int, coordinator_id: str, entropy: int, now: float, is_resumed: bool = False
    ) -> None:
        self.settings = settings
        self.term = term
        self.coordinator_id = coordinator_id  # the id of the node that this coordinator runs on
        self.entropy = entropy
        self.now = now
        self.pace = Pace(settings.most_nodes, settings.hang_timeout_s)
        self.generation = 0
        self.step = 0
        self.attempt = 0
        self.path = 0  # the network that all nodes use
        self.has_committed = False
        self.is_resumed = is_resumed
        self.rank_slots: list[RankSlot] = []
        self.workers: dict[str, Worker] = {}
        self.leaving: dict[str, int] = {}  # by former holder: its rank
        self.nodes: dict[str, Node] = {}  # those that have joined, spares included
        self.groups: list[Node] = []  # by group: the node that has its snapshot stores
        self.stripes: list[Stripe] = []  # by group
        self.missing: set[int] = set()  # groups whose node can't be reached
        # Groups whose snapshot stores are still to be filled, and the generation in which that was last ordered.
        self.unfilled: dict[int, int | None] = {}
        self.groups_without_backups: set[int] = set()  # their node may not have the other nodes' backups yet
        self.transfers = TransferProgress()
        self.node_failures: Counter[str] = Counter()  # by node name: how often it had to be replaced
        self.placement: tuple[tuple[str, str], ...] = ()
        self.groups_by_domain: dict[str, tuple[int, ...]] = {}  # in that placement
        self.recorded_stripes: tuple[Stripe, ...] = ()  # as in `JobRecord`
        self.version = 0  # of the job's record in the lease
        self._placement_version = 0  # the first that has the present placement
        self._persisted_version = 0
        self._effects: list[Effect] = []
        self._launches = 0
        self._first_lacking: dict[str, int] = {}

    # Queries.

    @property
    def is_persisted(self) -> bool:
        return self._persisted_version >= self._placement_version

    def holders(self) -> list[Worker]:
        return [slot.worker for slot in self.rank_slots if slot.worker]

    def is_holder(self, worker: Worker) -> bool:
        return self.rank_slots[worker.rank].worker is worker

    def is_successor(self, worker: Worker) -> bool:
        return self.rank_slots[worker.rank].successor is worker

    def group_of(self, rank: int) -> int:
        return rank // self.settings.workers

    def node_of(self, rank: int) -> Node:
        return self.groups[self.group_of(rank)]

    def backup_holder_of(self, rank: int) -> int | None:
        return holder_of(rank, self.settings.workers, self.stripes[self.group_of(rank)])

    def mates_of(self, group: int) -> list[int]:
        return stripe_mates(group, self.stripes[group])

    def steps_between_backups(self) -> int:
        """1 unless --backup-every applies to some rank's state."""
        has_own_units = any(slot.protection and slot.protection.has_own_units for slot in self.rank_slots)
        return max(1, self.settings.backup_every) if has_own_units else 1

    def rank_slots_of(self, group: int) -> list[RankSlot]:
        return self.rank_slots[group * self.settings.workers : (group + 1) * self.settings.workers]

    def ranks_of(self, group: int) -> tuple[int, ...]:
        return tuple(slot.rank for slot in self.rank_slots_of(group))

    def known_nodes(self) -> set[Node]:
        """Also those that hold a group and have not found this coordinator."""
        return {*self.nodes.values(), *self.groups}

    def is_heard(self, node: Node) -> bool:
        return self.now - node.heard_at < self.pace.quiet_s

    def host_of(self, node: Node) -> str:
        return node.hosts[self.path if self.path < len(node.hosts) else 0]

    def store_address_of(self, node: Node) -> Address:
        assert node.join
        return self.host_of(node), node.join.ports.snapshot_stores

    def store_addresses(self) -> tuple[Address, ...]:
        """By group."""
        return tuple(map(self.store_address_of, self.groups))

    def node_with_newest_checkpoint(self) -> Node:
        """With a shared run directory that is any, and so the coordinator's."""

        def preference(node: Node) -> tuple[int, bool]:
            step = -1 if node.checkpoint_step is None else node.checkpoint_step
            return step, node.id == self.coordinator_id

        return max(self.nodes.values(), key=preference)

    def every(self, topic: str, holds: Callable[[RankSlot], object]) -> bool:
        """Starts at the slot that last failed, so that asking after each of many reports takes linear time in all."""
        start = self._first_lacking.get(topic, 0)
        for rank in chain(range(start, len(self.rank_slots)), range(min(start, len(self.rank_slots)))):
            if not holds(self.rank_slots[rank]):
                self._first_lacking[topic] = rank
                return False
        return True

    # Time and progress.

    def advance_clock(self, now: float) -> None:
        self.now = now

    def excuse_silence_until(self, now: float) -> None:
        for worker in self.workers.values():
            worker.excuse_silence(now)
        for node in self.known_nodes():
            node.excuse_silence(now - self.now)

    def on_step(self, step: int) -> None:
        """The whole job is at this step, which after a recovery from disk may be an earlier one."""
        self.step = step

    def on_rank_ended_at(self, step: int) -> None:
        self.step = max(self.step, step)

    def on_commit_seen(self) -> None:
        self.has_committed = True

    def begin_generation(self) -> None:
        self.generation = max(self.generation, self.term * GENERATIONS_IN_A_TERM) + 1

    def adopt_generation(self, generation: int) -> None:
        """The workers of an earlier coordinator still train in it."""
        self.generation = generation

    def switch_path(self, path: int) -> None:
        self.path = path

    # The start of a job, of a term and of an attempt.

    def start(self, nodes: list[Node]) -> None:
        self.groups = nodes
        self._set_stripes(form_stripes([node.domain for node in nodes]))
        self._make_rank_slots()
        for group, node in enumerate(nodes):
            node.take_group(group)
        if self.term:
            self.begin_generation()
        self.has_committed = self.node_with_newest_checkpoint().checkpoint_step is not None
        self.is_resumed |= self.has_committed
        self.persist()

    def inherit(self, record: JobRecord, last_heard_at: float, is_predecessor_gone: bool) -> None:
        """Takes over an earlier coordinator's job. Each group is missing until its node has joined."""
        self.groups = [Node(*names, last_heard_at, group=group) for group, names in enumerate(record.placement)]
        self._set_stripes(list(record.stripes) or stripes_by_order(len(self.groups)))
        for domain, groups in record.domains.items():
            for group in groups:
                self.groups[group].inherit_domain(domain)
        for node in self.groups:
            if node.id == record.home and is_predecessor_gone:
                node.on_disconnected(last_heard_at)
        self._make_rank_slots()
        self.missing = set(range(len(self.groups)))
        self.entropy = record.entropy
        self.attempt = record.attempt
        self.path = record.path
        self.step = record.step
        self.has_committed = record.has_committed
        self.is_resumed = False
        self.node_failures.update(record.strikes)
        self.persist()

    def _set_stripes(self, stripes: list[Stripe]) -> None:
        self.stripes = [()] * len(self.groups)
        for stripe in stripes:
            self.learn_stripe(stripe)
        self.recorded_stripes = () if stripes == stripes_by_order(len(self.groups)) else tuple(stripes)

    def learn_stripe(self, stripe: Stripe) -> None:
        for group in stripe:
            self.stripes[group] = stripe

    def abandon_attempt(self) -> None:
        self.attempt += 1
        for worker in list(self.workers.values()):
            self.release(worker)

    def begin_attempt(self) -> None:
        """The script starts again from its top, from scratch."""
        self.step = 0
        self.has_committed = False
        self.begin_generation()
        self._make_rank_slots()
        self.leaving = {}
        self.unfilled = {}
        self.groups_without_backups = set()
        self.emit(Broadcast([node.id for node in self.groups], m.NewAttempt(self.attempt)))

    def _make_rank_slots(self) -> None:
        self.rank_slots = [RankSlot(rank) for rank in range(len(self.groups) * self.settings.workers)]

    # Nodes and groups.

    def admit(self, node: Node, join: m.Join) -> None:
        node.on_joined(join, self.now)
        self.nodes[node.id] = node

    def dismiss(self, node: Node) -> None:
        """It has been told to exit, and its channel stays open so that it hears."""
        del self.nodes[node.id]

    def evict(self, node: Node) -> None:
        """Gives up on the node and on all that it holds."""
        if self.nodes.pop(node.id, None):
            self.emit(Drop(node.id))
        if node.group is not None:
            self.vacate(node.group)

    def vacate(self, group: int) -> None:
        """Forgets the group's workers and what its snapshot stores held."""
        for slot in self.rank_slots_of(group):
            for worker in filter(None, (slot.worker, slot.successor)):
                self.release(worker)
            slot.on_store_lost()
        self.leaving = {name: rank for name, rank in self.leaving.items() if self.group_of(rank) != group}

    def declare_lost(self, group: int) -> None:
        self.missing.add(group)
        self.groups[group].declare_lost()

    def stop_missing(self, group: int) -> None:
        self.missing.discard(group)

    def replace_failed_node(self, group: int, node: Node, only_to_save: bool) -> None:
        """With `only_to_save` the node hosts the group's snapshot stores for a last checkpoint, and not its ranks."""
        old = self.groups[group]
        if not old.signalled:
            self._count_failure_of(old.name)
        old.give_up_group()
        self.groups[group] = node
        self.missing.discard(group)
        self.groups_without_backups.add(group)
        if not only_to_save:
            node.take_group(group)

    def _count_failure_of(self, name: str) -> None:
        """The name that failed longest ago is forgotten: the lease holds them all, and pods have ever new names."""
        self.node_failures[name] = self.node_failures.pop(name, 0) + 1
        while len(self.node_failures) > MOST_FAILED_NAMES:
            del self.node_failures[next(iter(self.node_failures))]

    def move_group(self, group: int, node: Node) -> None:
        """The last step of a planned move."""
        self.groups[group].give_up_group()
        self.groups[group].make_last_resort()
        self.groups[group] = node
        node.take_group(group)
        self.groups_without_backups.add(group)

    def forget_backups(self) -> None:
        self.groups_without_backups = set(range(len(self.groups)))
        self.tell_agents(m.Forget(self.generation))

    def on_backups_renewed(self) -> None:
        self.groups_without_backups = set()

    def require_fill(self, group: int) -> None:
        self.unfilled[group] = None

    def inherit_unfilled(self, group: int) -> None:
        """An earlier coordinator gave the group to a node that has not got its snapshot stores yet."""
        self.require_fill(group)
        self.groups_without_backups.add(group)

    def on_fill_ordered(self, group: int) -> None:
        self.unfilled[group] = self.generation

    def end_fill(self, group: int) -> None:
        self.unfilled.pop(group, None)

    def persist(self) -> None:
        """No rank trains under a placement that a later coordinator might not know of."""
        self.placement = tuple((node.id, node.name) for node in self.groups)
        by_domain = defaultdict(list)
        for group, node in enumerate(self.groups):
            by_domain[node.domain].append(group)
        self.groups_by_domain = {domain: tuple(groups) for domain, groups in by_domain.items() if domain}
        self.persist_record()
        self._placement_version = self.version

    def persist_record(self) -> None:
        self.version += 1
        self.emit(Persist())

    def on_persisted(self, version: int) -> None:
        self._persisted_version = max(self._persisted_version, version)

    # Workers.

    def launch(self, slot: RankSlot, start: m.Start, node: Node | None = None) -> Worker:
        """Starts a worker for the rank, but does not put it in the slot."""
        node = node or self.node_of(slot.rank)
        spare = None if start == m.Start.FIRST else node.take_spare()
        self._launches += 1
        name = spare.name if spare else f"worker-{self.term * GENERATIONS_IN_A_TERM + self._launches}"
        worker = Worker(name, node.id, slot.rank, self.now, self.now, start)
        self.workers[name] = worker
        self.send(node.id, m.Launch(name, slot.rank, start, self.generation, self.settings.backup_every))
        return worker

    def inherit_rank(self, slot: RankSlot, node_id: str, report: m.RankReport, incidents: int) -> None:
        """Takes in what an agent has of one rank from an earlier coordinator."""
        slot.on_holdings(report.holdings)
        self.step = max(self.step, report.holdings.steps)  # in etcd, the job's record may have an old one
        self.leaving.update(dict.fromkeys(report.leaving, slot.rank))
        info = report.worker_info
        if info is None:
            if report.holdings.held_epoch is None:  # the node is new to the job
                self.groups_without_backups.add(self.group_of(slot.rank))
            return
        worker = Worker(info.worker, node_id, slot.rank, self.now, self.now, info.start, info.pid, is_prepared=True)
        if info.running_in is not None:
            worker.on_incident_recorded(incidents)
        self.workers[worker.name] = worker
        slot.assign(worker)

    def promote(self, worker: Worker) -> None:
        """Makes the worker the holder of its rank."""
        slot = self.rank_slots[worker.rank]
        if slot.worker:
            # It is not killed, so that it can flush its files. It has stopped writing to the snapshot store.
            self.tell([slot.worker], m.Terminate(0))
            del self.workers[slot.worker.name]
        slot.assign(worker)
        self.record(RankAssigned(worker.rank, self.nodes[worker.node].name, worker.pid or 0))

    def kill(self, worker: Worker) -> None:
        self.release(worker)
        self.send(worker.node, m.Kill(worker.name))

    def release(self, worker: Worker) -> None:
        """Takes the worker out of its slot. A holder's exit is awaited before its snapshot store is trusted."""
        slot = self.rank_slots[worker.rank]
        if slot.worker is worker:
            self.leaving[worker.name] = slot.rank
        slot.release(worker)
        self.workers.pop(worker.name, None)

    def on_exited(self, exited: m.Exited) -> None:
        rank = self.leaving.pop(exited.worker, None)
        if rank is not None and exited.holdings:
            self.rank_slots[rank].on_holdings(exited.holdings)

    # The outbox.

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def take_effects(self) -> list[Effect]:
        effects = self._effects
        self._effects = []
        return effects

    def send(self, node_id: str, message: m.ToAgent) -> None:
        self._effects.append(Send(node_id, message))

    def tell(self, workers: Iterable[Worker], order: m.Order) -> None:
        names_by_node = defaultdict(list)
        for worker in workers:
            names_by_node[worker.node].append(worker.name)
        for node_id, names in names_by_node.items():
            self.send(node_id, m.Tell(tuple(names), order))

    def tell_holders(self, order: m.Order) -> None:
        self.emit(Broadcast([node.id for node in self.groups if node.join], m.Tell(None, order)))

    def tell_agents(self, message: m.ToAgent) -> None:
        self.emit(Broadcast(list(self.nodes), message))

    def record(self, event: AnyEvent) -> None:
        self.emit(Record(event))

    def say(self, text: str) -> None:
        self.emit(Say(text))

    def notice(self, text: str) -> None:
        """On the console and in the event log."""
        self.say(text)
        self.record(Notice(text))
