"""A model of an agent. Its coordinator, its part in elections and what it remembers of workers are the real ones."""

from collections import deque
from dataclasses import replace
from itertools import chain

from msgspec import structs

from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Broadcast, Drop, Persist, Send
from samestep._coordinator.core.election import RENEW_S, Candidacy
from samestep._coordinator.core.job import Takeover
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m
from samestep._protocol.cluster import Endpoint, Leader, Lease, Ports, holder_of
from samestep._protocol.points import Phase, Point
from samestep._protocol.stacks import MAIN_THREAD, StackFrame, ThreadStack, WorkerStack
from tests.simulation.stores import SnapshotStore
from tests.simulation.workers import Worker

HEARTBEAT_S = 0.2


def spread(effect):
    return [Send(node, effect.message) for node in effect.nodes] if isinstance(effect, Broadcast) else [effect]


def stack_of(worker):
    """The state of its machine stands in for the function that it is in."""
    thread = ThreadStack(MAIN_THREAD, (StackFrame("train.py", 1, worker.machine.state.name),))
    stack = WorkerStack((thread,)) if worker.frozen_at is None else WorkerStack(note="stopped")
    return m.EqualWorkers((worker.name,), (hash(stack), 0), stack)


class Line:
    """Messages wait while the two ends are apart, and then arrive in order."""

    def __init__(self, node, term):
        self.node = node
        self.term = term
        self.world = node.world
        self.up = deque()
        self.down = deque()
        self.is_open = True
        self.is_due = False
        self.has_answered = False

    @property
    def is_up(self):
        return self.is_open and self.term.is_on and bool(self.world.paths_between(self.node, self.term.node))

    def send(self, queue, message):
        queue.append(message)
        if not self.is_due:
            self.is_due = True
            self.world.after(self.world.delay(), self.deliver)

    def deliver(self):
        self.is_due = False
        if self.is_up:
            for _ in range(len(self.up)):
                if self.is_up:
                    self.term.decide(self.term.core.from_agent, self.node.id, self.up.popleft())
            for _ in range(len(self.down)):
                if self.node.line is self:
                    self.node.obey(self.down.popleft())


class Term:
    def __init__(self, node, leader, takeover):
        self.node = node
        self.world = node.world
        self.leader = leader
        settings = replace(self.world.settings, program=node.program)
        membership = Membership(settings, leader.term, node.id, 0, self.world.now)
        self.core = Coordinator(membership, self.world.history, takeover)
        self.lines = {}
        self.beat = 0
        self.renewed_at = 0.0
        self.is_on = True
        self.was_weak = False
        self.world.terms[leader.term] = self

    def decide(self, decision, *arguments):
        for effect in chain.from_iterable(map(spread, decision(*arguments, self.world.now))):
            self.world.observe(self, effect)
            if isinstance(effect, Send) and (line := self.lines.get(effect.node)):
                line.send(line.down, effect.message)
            elif isinstance(effect, Drop) and (line := self.lines.pop(effect.node, None)):
                line.is_open = False
            elif isinstance(effect, Persist):
                self.node.after(self.world.delay(), self.renew)

    def renew(self, is_leaving=False):
        if not (self.is_on and self.node.has_leases):
            return
        if self.world.lease.leader != self.leader:
            self.is_on = False
            return
        job = self.core.job
        self.beat = self.beat + 1
        self.renewed_at = self.world.now
        self.was_weak = self.core.is_weak()
        status = (job.ending.status if job.ending else 0) if job.ended else None
        self.world.lease = Lease(self.leader, self.beat, self.was_weak or is_leaving, self.core.job_record(), status)
        self.decide(self.core.on_persisted, job.membership.version)

    def tick(self):
        if self.world.now - self.renewed_at >= RENEW_S:
            self.renew()
        if self.is_on:
            self.decide(self.core.tick)


class Node:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.program = world.programs[name]
        self.id = f"{name}{len(world.nodes)}"
        self.is_alive = True
        self.is_frozen = False
        self.has_leases = True
        self.has_crashed = False
        self.side = 0
        self.paths = set(range(world.paths))
        self.layout = self.group = self.line = self.term = self.status = self.adoption = None
        self.workers = {}
        self.holders = {}
        self.snapshot_stores = {}
        self.backups = {}
        self.fence = self.signal = 0
        self.health = m.Health()
        self.is_released = False
        self.heard_at = self.first_path_at = world.now
        self.candidacy = Candidacy()
        world.nodes[self.id] = self
        self.after(world.chance.uniform(0, HEARTBEAT_S), self.heartbeat)

    def after(self, delay_s, action):
        def fire():
            if self.is_frozen:
                self.after(HEARTBEAT_S, action)
            elif self.is_alive:
                action()

        self.world.after(delay_s, fire)

    def hosts(self, paths):
        return tuple(self.id if path in paths else "" for path in range(self.world.paths))

    def report(self, message):
        if self.line and self.line.has_answered:
            self.line.send(self.line.up, message)

    def heartbeat(self):
        self.after(HEARTBEAT_S, self.heartbeat)
        world = self.world
        line = self.line
        if self.term and self.term.is_on:
            self.term.tick()
        self.suffer_refusals()
        if line and line.is_up:
            if not line.has_answered:
                self.greet()
            paths = world.paths_between(self, line.term.node)
            self.heard_at = world.now
            if 0 in paths:
                if world.now - self.first_path_at > world.pace.quiet_s:
                    self.report(m.Outage(world.now - self.first_path_at))
                self.first_path_at = world.now
            self.report(m.Heartbeat(tuple(worker.sign() for worker in self.workers.values()), self.hosts(paths)))
        elif line and not line.is_open and line.term.is_on and world.paths_between(self, line.term.node):
            self.line = Line(self, line.term)
        elif self.status is None:
            self.search()

    def suffer_refusals(self):
        """A link that refuses packets fails the collectives of the workers that have a peer at its other end."""
        peers = [peer for ends, refuses in self.world.broken_links.items() if refuses and self in ends for peer in ends]
        generations = {worker.generation for peer in peers if peer is not self for worker in peer.holders.values()}
        for worker in self.holders.values():
            if worker.generation in generations:
                worker.after(0, 0, worker.on_peer_gone)

    def search(self):
        world = self.world
        lease = self.world.lease
        orphaned_s = self.world.now - self.heard_at
        is_gone = bool(self.line and self.line.term.node.has_crashed)
        if self.line and orphaned_s < world.pace.quiet_s and self.line.term.is_on and not is_gone:
            return
        if self.term:
            self.candidacy.was_weak = self.term.was_weak
            self.term = None
        if not self.has_leases:
            return
        if lease and lease.status is not None:
            self.obey(m.Shutdown(lease.status, 0))
        elif lease and (self.line is None or lease.leader.term > self.line.term.leader.term):
            self.line = Line(self, world.terms[lease.leader.term])
        elif lease is None or self.candidacy.may_claim(lease, world.now, self.layout is not None, is_gone):
            leader = Leader("job", lease.leader.term + 1 if lease else 0, Endpoint((self.id,), 0), "")
            job_record = lease and lease.job_record
            world.lease = Lease(leader, job_record=job_record)
            self.term = Term(
                self, leader, job_record and Takeover(job_record, len(job_record.placement), orphaned_s, is_gone)
            )
            self.line = Line(self, self.term)
        elif orphaned_s > world.settings.spare_timeout_s + 2 * world.pace.silent_s:
            self.obey(m.Shutdown(75, 0))

    def greet(self):
        world = self.world
        line = self.line
        line.has_answered = True
        line.term.lines[self.id] = line
        self.adoption = None
        self.first_path_at = world.now
        self.candidacy.on_led(by_itself=line.term.node is self)
        worker_infos = {rank: worker for rank, worker in self.holders.items() if worker.worker_record.is_holder}
        leaving = [worker for worker in self.workers.values() if worker not in worker_infos.values()]
        rank_slots = []
        for rank in world.ranks_of(self.group):
            held = worker_infos.get(rank)
            worker_info = held and m.WorkerInfo(held.name, 1, held.start, held.worker_record.running_in)
            rank_slots.append(
                m.RankReport(self.holdings(rank), worker_info, tuple(w.name for w in leaving if w.rank == rank))
            )
        join = m.Join(self.id, self.name, world.settings.workers, Ports(0, 0, 0, 0), self.hosts(range(world.paths)))
        self.report(
            structs.replace(
                join,
                nodes=(world.settings.nodes,) * 2,
                spares=world.local_spares,
                program=self.program,
                is_strict=world.settings.is_strict,
                checkpoint_step=world.checkpoint,
                is_fresh=self.layout is None,
                group=self.group if self.layout and self.layout.is_placed else None,
                rank_slots=tuple(rank_slots),
                released=self.is_released,
                domain=world.domains.get(self.name, ""),
                stripe=self.layout.routes.stripe if self.layout and self.layout.routes else (),
            )
        )
        for worker in leaving:
            self.kill(worker)
        for worker in worker_infos.values():
            for report in worker.worker_record.reports_to_repeat.values():
                self.report(m.Relayed(worker.name, report))
            if worker.worker_record.exit:
                self.report(worker.worker_record.exit)
        self.offer_spare()
        if self.health.issues:
            self.report(self.health)
        if self.signal:
            self.report(m.Signalled(self.signal))

    def set_health(self, *issues):
        if issues != self.health.issues:
            self.health = m.Health(issues, fresh=tuple(issue.verdict for issue in issues))
            self.report(self.health)

    def offer_spare(self):
        if self.world.local_spares:
            self.report(m.SpareSeen(f"spare-{next(self.world.numbers)}", 1, ready=True))

    def holdings(self, rank, snapshot_store=None):
        return (snapshot_store or self.snapshot_stores[rank]).holdings(self.world.replicas_of(rank))

    def mates(self):
        return [self.world.nodes[host] for host, _ in self.layout.routes.mates]

    def reaches(self, other):
        """On the path that its workers use."""
        return int(self.layout.routes.is_failover) in self.world.paths_between(self, other)

    def keep_copy(self, worker):
        if not worker.node.reaches(self) or worker.generation < self.fence:
            return False
        self.fence = worker.generation
        version = worker.generation, next(self.world.numbers)
        self.backups[worker.rank] = version, worker.snapshot_store.copy_for_mates()
        return True

    def kill(self, worker):
        worker.frozen_at = self.world.now
        worker.worker_record.is_holder = False
        self.after(self.world.delay(), lambda: self.end_worker(worker, -9))

    def end_worker(self, worker, status):
        if worker.is_alive:
            del self.workers[worker.name]
            worker.worker_record.exit = m.Exited(worker.name, status, self.holdings(worker.rank, worker.snapshot_store))
            self.report(worker.worker_record.exit)

    def obey(self, order):
        if self.status is not None:
            return
        match order:
            case m.Layout():
                self.take_layout(order)
            case m.Adopt():
                self.adoption = {**(self.adoption or {}), order.group: order}
                self.after(self.world.chance.uniform(0.01, 0.5), lambda: self.adopt(order))
            case m.Forget():
                self.fence = max(self.fence, order.generation)
                self.backups = {}
            case m.Launch():
                self.group = self.layout.group
                worker = self.workers[order.worker] = Worker(
                    self, order.worker, order.rank, order.start, order.generation
                )
                if order.start == m.Start.FIRST:
                    self.holders[order.rank] = worker
                elif order.rank in self.holders and not self.holders[order.rank].is_alive:
                    del self.holders[order.rank]
                self.report(m.Started(order.worker, 1))
                self.offer_spare()
            case m.Kill() if order.worker in self.workers:
                self.kill(self.workers[order.worker])
            case m.Tell():
                self.is_released |= isinstance(order.order, m.Release)
                holders = [name for name, worker in self.workers.items() if worker.worker_record.is_holder]
                for worker in filter(None, map(self.workers.get, holders if order.workers is None else order.workers)):
                    worker.obey(order.order)
                    if worker.is_dismissed:
                        self.after(10, lambda worker=worker: self.kill(worker))
            case m.Save():
                self.world.oracle.on_save(order)
                self.after(0.2, lambda line=self.line: line is self.line and self.save(order))
            case m.Load():
                self.after(0.5, lambda line=self.line: line is self.line and self.load(order))
            case m.TakeStacks():
                self.report(m.StacksTaken(order.ticket, tuple(map(stack_of, self.workers.values()))))
            case m.ProbeLinks():
                self.probe(order, self.line, set(order.peers) - {self.id}, self.world.now + m.LINK_PATIENCE_S)
            case m.NewAttempt():
                self.workers = {}
                self.holders = {}
                self.backups = {}
                self.snapshot_stores = {rank: SnapshotStore() for rank in self.snapshot_stores}
                self.layout = self.layout and structs.replace(self.layout, attempt=order.attempt)
                self.report(m.Ready(order.attempt))
            case m.Shutdown():
                self.status = order.status
                self.after(0.3, self.leave)

    def probe(self, order, line, peers, deadline):
        """A frozen agent's kernel still answers, but that changes no decision: its own answer is missing."""
        peers = {peer for peer in peers if not self.world.paths_between(self, self.world.nodes[peer])}
        if peers and self.world.now < deadline:
            self.after(0.3, lambda: self.probe(order, line, peers, deadline))
        elif line is self.line:
            self.report(m.LinksProbed(order.ticket, dict.fromkeys(sorted(peers), "no answer")))

    def leave(self):
        if self.term:
            self.term.renew(is_leaving=True)
        self.crash()

    def crash(self):
        self.is_alive = False
        self.has_crashed = True
        if self.line and self.line.is_open and self.line.term.node.side == self.side and self.paths:
            self.line.term.core.on_closed(self.id, self.world.now)

    def take_layout(self, layout):
        before = self.layout
        self.layout = layout
        if before and before.group not in (None, layout.group):
            for worker in self.workers.values():
                self.kill(worker)
            self.group = None
            self.snapshot_stores = {}
            self.holders = {}
            self.backups = {}
            self.adoption = None
        for rank in self.world.ranks_of(layout.group):
            self.snapshot_stores.setdefault(rank, SnapshotStore())
        if before is None:
            self.group = layout.group

    def adopt(self, order):
        if (self.adoption or {}).get(order.group) is not order:
            return
        world = self.world
        store_addresses = {group: self.world.nodes[host] for group, (host, _) in order.store_addresses.items()}
        holdings = None
        if all(world.paths_between(self, site) for site in store_addresses.values()):
            for site in store_addresses.values():
                site.fence = max(site.fence, order.generation)
            for rank in world.ranks_of(order.group):
                found = (
                    store_addresses[order.group].snapshot_stores.get(rank, SnapshotStore()).copy_for_a_move()
                    if order.group in store_addresses
                    else self.rebuild(rank, store_addresses)
                )
                self.snapshot_stores.setdefault(rank, SnapshotStore()).replace_with(found)
            holdings = tuple(map(self.holdings, world.ranks_of(order.group)))
            self.group = order.group if self.layout and self.layout.group == order.group else self.group
        self.report(m.Adopted(order.generation, order.group, holdings))

    def rebuild(self, rank, store_addresses):
        """From the newest copy in the stripe. The chunks stay with the holder."""
        copies = [site.backups[rank] for site in store_addresses.values() if rank in site.backups]
        return max(copies, key=lambda copy: copy[0])[1].copy_for_mates() if copies else SnapshotStore()

    def save(self, order):
        """It needs every node, and the weights of its point from each donor and each backup."""
        world = self.world
        sites = [world.nodes[host] for host, _ in order.store_addresses]
        weights = [world.find_donor(self, donor) for donor in order.donors]
        is_last_place = order.place == 1
        if None in weights or not all(world.paths_between(self, site) for site in sites):
            self.report(m.Saved(order.ticket, None, "a node or a donor is gone", is_last_place=is_last_place))
            return
        assert all(order.committed in calls for calls in weights), "a donor's weights are of another step"
        stores = {
            rank: site.snapshot_stores.get(rank) for group, site in enumerate(sites) for rank in world.ranks_of(group)
        }
        live = {donor.rank for donor in order.donors if donor.is_live}
        for rank in stores.keys() - live:
            if not world.replicas_of(rank):
                assert stores[rank].backups_for(order.point) is not None, "a rank has no backup to save"
                needed = stores[rank].held_backups_for(order.point)
                holder = holder_of(rank, world.settings.workers, order.stripes[rank // world.settings.workers])
                assert not needed or stores[holder].held.issuperset(needed), "a holder lacks the backup"
        self.report(m.Saved(order.ticket, f"step-{order.steps}", is_last_place=is_last_place))

    def load(self, order):
        world = self.world
        step = self.world.checkpoint
        store_addresses = [world.nodes[host] for host, _ in order.store_addresses]
        ranks = [(site, rank) for group, site in enumerate(store_addresses) for rank in world.ranks_of(group)]
        if step is None:
            self.report(m.Loaded(order.generation, None, ()))
        elif all(
            world.paths_between(self, s) and rank in s.snapshot_stores and s.fence <= order.generation
            for s, rank in ranks
        ):
            for site, rank in ranks:
                loaded = SnapshotStore(step - 1, step, (), (step - 1,), {Point(step, Phase.ENTRY): None})
                site.snapshot_stores[rank].replace_with(loaded)
            self.report(
                m.Loaded(order.generation, tuple(site.holdings(rank) for site, rank in ranks), (), "checkpoint")
            )
        else:
            self.report(m.Loaded(order.generation, None, (), lost_a_node=True))
