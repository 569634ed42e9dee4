"""What must hold whatever happens."""

from samestep._coordinator.core.effects import Record, Send
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.points import Phase


class Oracle:
    def __init__(self, world):
        self.world = world
        self.last_vote = (-1, -1)  # its generation and call
        self.may_go_back = False
        self.terms = {}  # by generation
        self.holders = {}  # by generation and rank
        self.exchanges = {}  # by generation
        self.incidents = []
        self.endings = []
        self.went_to_disk = self.stopped_first = False

    def on_effect(self, term, effect):
        self.stopped_first |= bool(term.core.job.recovery and term.core.job.recovery.stops_first)
        if isinstance(effect, Record) and isinstance(effect.event, events.Incident):
            self.incidents.append(effect.event)
            assert "stuck" not in effect.event.cause, "a healthy worker was replaced: none is ever stuck here"
        elif isinstance(effect, Record) and isinstance(effect.event, events.RunEnded):
            self.endings.append(effect.event)
            assert effect.event.state == "failed" or self.last_vote[1] == self.world.steps - 1, "it finished early"
        elif isinstance(effect, Record) and isinstance(effect.event, events.RunStarted):
            self.may_go_back = True
        elif isinstance(effect, Send) and isinstance(effect.message, m.Load | m.NewAttempt):
            self.may_go_back = self.went_to_disk = True
        elif isinstance(effect, Send) and isinstance(order := getattr(effect.message, "order", None), m.Halt | m.Go):
            first_user = self.terms.setdefault(order.generation, term.leader.term)
            assert first_user == term.leader.term, "two coordinators used one generation"

    def on_connect(self, worker, generation):
        """A group takes the first addresses that are posted for a rank."""
        assert worker.is_aborted
        assert self.holders.setdefault((generation, worker.rank), worker) is worker, "two workers hold one rank"
        exchange = worker.node.layout.routes.exchange
        assert self.exchanges.setdefault(generation, exchange) == exchange, "the members of a group never meet"

    def on_go(self, worker, go):
        self.on_connect(worker, go.generation)
        assert not worker.machine.is_undecided
        assert worker.repeats_from <= go.point <= worker.at, "a worker can't repeat its collectives from there"

    def on_rejoin(self, worker):
        """A worker whose holder is new must have copied its state, or its own death would now lose steps."""
        store = worker.snapshot_store
        rank = worker.backup_holder
        holders = [mate.snapshot_stores[rank] for mate in worker.node.mates() if rank in mate.snapshot_stores]
        if worker.replicas or worker.committed < 0 or not holders:
            return
        points = [one.point for one in worker.holdings().points if one.point.call >= worker.committed]
        is_safe = any(holders[0].held.issuperset(store.held_backups_for(point)) for point in points)
        assert is_safe, "a rank goes on with its state in its worker alone"

    def placed_nodes(self):
        return {node.id for node in self.world.terms[max(self.world.terms)].core.job.membership.groups}

    def on_abort(self, worker):
        """Ranks of a node that has been given up are left out: they can't be told, and train no further."""
        placed = self.placed_nodes()
        peers = [peer for node in self.world.living() if node.id in placed for peer in node.holders.values()]
        unaware = [peer for peer in peers if peer.is_alive and peer.frozen_at is None and peer.is_computing]
        assert not [peer for peer in unaware if peer.generation == worker.generation], "a rank may trust garbage"

    def on_restored(self, worker, resume, sources, held):
        snapshot_store = worker.snapshot_store
        point = resume.point
        assert (
            point.call in snapshot_store.commits if point.phase == Phase.COMMIT else point.call == snapshot_store.entry
        )
        assert bool(sources) == bool(self.world.replicas_of(worker.rank)), "it has no donor"
        assert all(resume.committed in calls for calls in sources), "a donor's weights are of another step"
        # A node that has been given up may read chunks that were overwritten. A real worker's checksums refuse those.
        if not worker.replicas and worker.node.id in self.placed_nodes():
            assert snapshot_store.backups_for(point) is not None, "it has no backup"
            assert set(snapshot_store.held_backups_for(point)) <= set(held), "its holder lacks the backup"

    def on_vote(self, generation, call, voters):
        last_generation, last_call = self.last_vote
        assert generation >= last_generation, "two halves both train"
        assert {voter.committed for voter in voters} == {call - 1}, "the ranks' weights differ"
        if not (self.may_go_back and generation != last_generation):
            # The last may be done again, if no survivor heard that it had committed.
            assert call == last_call + 1 or (call == last_call and generation > last_generation), "a step was lost"
        self.may_go_back &= generation == last_generation
        self.last_vote = generation, call

    def on_save(self, save):
        assert self.may_go_back or save.steps >= self.last_vote[1], "an old step was saved"
