"""A cluster in simulated time, and the faults that can strike it."""

import heapq
import itertools
import random
import signal
import string
from collections import defaultdict
from dataclasses import replace
from functools import partial

from samestep._protocol import messages as m
from samestep._protocol.cluster import Pace
from samestep._protocol.health import Action, HealthIssue, HealthPolicySettings, HealthVerdict
from samestep._protocol.program import Program
from samestep._protocol.settings import History, JobSettings
from samestep._worker.machine.votes import Vote
from tests.simulation.invariants import Oracle
from tests.simulation.nodes import Node

CHECKPOINT_STEP = 4


class World:
    def __init__(
        self, seed=0, nodes=3, spares=1, workers=1, layout="backups", paths=1, local_spares=0, steps=40, **health_policy
    ):
        self.chance = random.Random(seed)
        self.layout = layout
        self.paths = paths
        self.local_spares = local_spares
        self.steps = steps
        self.settings = JobSettings(
            workers,
            nodes,
            nodes,
            max_restarts=100,
            spare_timeout_s=90,
            join_timeout_s=90,
            health_policy=HealthPolicySettings(**health_policy),
        )
        self.history = History()
        self.programs = defaultdict(Program)  # by the name of a node that has yet to start
        self.pace = Pace(nodes)
        self.ranks = nodes * workers
        self.now = 0.0
        self.slowest_s = 0.02
        self.numbers = itertools.count()
        self.lease = self.checkpoint = None
        self.domains = {}  # by node name
        self.keeps_checkpoint = self.uses_nccl = False
        self.nodes = {}
        self.terms = {}
        self.votes = defaultdict(dict)
        self.broken_links = {}  # by their two nodes: whether it refuses packets, or only drops them
        self.oracle = Oracle(self)
        self.listeners = [self.oracle.on_effect]
        self._timers = []
        for index, name in enumerate(string.ascii_lowercase[: nodes + spares]):
            self.after(0.25 * index, lambda name=name: Node(self, name))

    def configure(self, **settings):
        """Before it runs."""
        self.settings = replace(self.settings, **settings)

    def after(self, delay_s, action):
        heapq.heappush(self._timers, (self.now + delay_s, next(self.numbers), action))

    def delay(self):
        return self.slowest_s * self.chance.random() ** 3

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._timers and self._timers[0][0] <= end and not until():
            self.now, _, action = heapq.heappop(self._timers)
            action()
        self.now = self.now if until() else end

    def observe(self, term, effect):
        for listener in self.listeners:
            listener(term, effect)

    def living(self):
        return [node for node in self.nodes.values() if node.is_alive]

    def named(self, name):
        return next(node for node in self.living() if node.name == name)

    def ranks_of(self, group):
        return [] if group is None else range(group * self.settings.workers, (group + 1) * self.settings.workers)

    def replicas_of(self, rank):
        stride = {"backups": self.ranks, "replicas": 1, "hybrid": 2}[self.layout]
        replicas = tuple(range(rank % stride, self.ranks, stride))
        return replicas if len({replica // self.settings.workers for replica in replicas}) > 1 else ()

    def paths_between(self, one, other):
        if not (one.is_alive and other.is_alive) or one.is_frozen or other.is_frozen:
            return set()
        if self.broken_links and frozenset((one, other)) in self.broken_links:
            return set()
        return set(range(self.paths)) if one is other else one.paths & other.paths if one.side == other.side else set()

    def find_donor(self, reader, donor):
        """After which calls it has the weights, or None if it can't be reached."""
        node = self.nodes[donor.address[0]]
        holder = node.holders.get(donor.rank)
        if not self.paths_between(reader, node):
            return None
        if not donor.is_live:
            return node.snapshot_stores[donor.rank].whole_after if donor.rank in node.snapshot_stores else None
        return (holder.committed,) if holder and holder.is_alive and holder.frozen_at is None else None

    def find_held(self, reader, holder):
        """The points whose chunks it keeps, or None if it can't be reached."""
        node = self.nodes[holder.address[0]]
        if self.find_donor(reader, holder) is None or holder.rank not in node.snapshot_stores:
            return None
        return node.snapshot_stores[holder.rank].held

    def cast(self, worker):
        key = worker.generation, worker.at.call
        self.votes[key][worker.rank] = worker, worker.vote
        if len(self.votes[key]) == self.ranks:
            self._count_votes(key)

    def _count_votes(self, key):
        voters = [voter for voter, vote in self.votes[key].values() if voter.vote is vote and voter.is_alive]
        if len(voters) < self.ranks:
            return
        path = int(voters[0].node.layout.routes.is_failover)
        is_cut = any(ends <= {voter.node for voter in voters} for ends in self.broken_links)
        is_cut |= any(path not in self.paths_between(voters[0].node, voter.node) for voter in voters)
        if is_cut or any(voter.frozen_at is not None for voter in voters):
            self.after(0.2, lambda: self._count_votes(key))
            return
        self.oracle.on_vote(*key, voters)
        if self.keeps_checkpoint and key[1] == CHECKPOINT_STEP:
            self.checkpoint = CHECKPOINT_STEP
        total = Vote(*map(sum, zip(*(voter.vote for voter in voters), strict=True)))
        for voter in voters:
            voter.after(0, 0.1, partial(voter.on_vote_sum, voter.vote, total))

    # Faults. Each takes the nodes that it strikes.

    def kill(self, node):
        for worker in self.chance.sample(list(node.workers.values()), min(1, len(node.workers))):
            node.end_worker(worker, -signal.SIGKILL)
            for peer in [
                peer for other in self.living() for peer in other.workers.values() if worker.worker_record.is_holder
            ]:
                if peer.generation == worker.generation and self.chance.random() < 0.3:
                    peer.after(0, 0.01, peer.on_peer_gone)

    def freeze_worker(self, node):
        if (
            sum(worker.frozen_at is not None for other in self.living() for worker in other.workers.values())
            > self.ranks - 2
        ):
            return  # a job that is stopped as a whole has been suspended, and rightly waits for ever
        for worker in self.chance.sample(list(node.workers.values()), min(1, len(node.workers))):
            worker.frozen_at = self.now

    def cut_power(self, node):
        node.is_alive = False

    def kill_agent(self, node):
        node.crash()

    def terminate(self, node):
        node.signal = signal.SIGTERM
        node.report(m.Signalled(signal.SIGTERM))

    def freeze(self, node):
        node.is_frozen = True

    def lose_first_path(self, node):
        node.paths.discard(0)

    def lose_leases(self, node):
        node.has_leases = False

    def isolate(self, *nodes):
        side = next(self.numbers)
        for node in nodes:
            node.side = side

    def drop_packets(self, node, *peers):
        self.broken_links |= {frozenset((node, peer)): False for peer in peers}

    def refuse_packets(self, node, *peers):
        self.broken_links |= {frozenset((node, peer)): True for peer in peers}

    def warn(self, *nodes, action=Action.MOVE):
        for node in nodes:
            node.set_health(HealthIssue(HealthVerdict(node.name, action, f"a sign to {action}", "it ails"), None))

    def condemn(self, *nodes):
        self.warn(*nodes, action=Action.LEAVE)

    def heal(self, *nodes):
        for node in nodes or self.living():
            self.broken_links = {ends: kind for ends, kind in self.broken_links.items() if node not in ends}
            node.side = 0
            node.paths = set(range(self.paths))
            node.is_frozen = False
            node.has_leases = True
            node.set_health()

    def migrate(self, node, by_rank=False):
        term = self.terms[self.lease.leader.term] if self.lease else None
        if term and term.is_on and self.paths_between(term.node, term.node):
            rank = next(iter(self.ranks_of(node.group)), 0)
            term.decide(term.core.from_client, 0, m.AskMove(rank) if by_rank else m.AskMove(node=node.name))

    def migrate_rank(self, node):
        if self.uses_nccl:  # with no room on any GPU, so that the old worker must stop first
            node.report(m.Health(node.health.issues, crowded=tuple(node.workers)))
            self.after(0.4, lambda: self.migrate(node, by_rank=True))
        else:
            self.migrate(node, by_rank=True)

    def add(self, name):
        Node(self, name)
