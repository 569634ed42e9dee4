"""A worker in simulated time. It runs the real state machine; only the driver's I/O and the training are models.

Its weights are one number: how many steps they have had. The script's thread is a generator, which yields either a
range of seconds to spend or a condition to block on.
"""

from collections import deque
from functools import partial

from samestep._agent.worker_record import WorkerRecord
from samestep._protocol import messages as m
from samestep._protocol.cluster import holder_of
from samestep._protocol.points import START, Phase, Point, Policy, to_spans
from samestep._snapshots.replay_log import Counters
from samestep._worker.machine import effects as e
from samestep._worker.machine.machine import WorkerMachine
from samestep._worker.machine.progress import FIRST_CALLS, CallKind
from samestep._worker.machine.states import State
from samestep._worker.machine.votes import Vote
from tests.simulation.stores import SnapshotStore

STEP = CallKind("step", "step", is_step=True, counts_as_step=True)


def counters_after(steps):
    return Counters(calls=steps, committed=steps - 1, steps_done=steps, by_function={"step": FIRST_CALLS})


class Worker:
    def __init__(self, node, name, rank, start, generation):
        self.node = node
        self.world = node.world
        self.name = name
        self.rank = rank
        self.backup_holder = holder_of(rank, node.world.settings.workers, node.layout.routes.stripe)
        self.start = start
        self.generation = generation
        self.snapshot_store = node.snapshot_stores[rank]
        self.replicas = self.world.replicas_of(rank)
        self.backed_up_in = {}  # by point: the generation in which its backup arrived
        is_first = start == m.Start.FIRST
        self.worker_record = WorkerRecord(is_first, generation if is_first else None)
        self.machine = WorkerMachine(start, self.world.ranks)
        self.progress = self.machine.progress
        self.progress.adopt(counters_after(0))
        self.progress.learn(Policy.SETTLED)
        self.repeats_from = START
        self.frozen_at = None
        self.is_dismissed = False
        self.is_aborted = not is_first
        self.announced_generation = -1
        self.has_kernels = False  # its GPU may be waiting for a collective that only an abort can end
        self.is_waiting = False
        self.is_backup_blocked = False  # a real worker would sleep, and not try again
        self.work = m.Work.NONE  # what its agent sees of it
        self.vote = None  # while it waits for the sum
        self.total = None
        self.inbox = deque()
        self.blocked_on = None
        self.thread = self.script()
        self.resume()

    @property
    def is_alive(self):
        return self.node.workers.get(self.name) is self and self.node.is_alive

    @property
    def at(self):
        return self.progress.at

    @property
    def committed(self):
        return self.progress.committed

    @property
    def is_computing(self):
        """And trusts the results of its collectives."""
        return self.has_kernels and not self.is_aborted

    # Simulated time.

    def after(self, least_s, most_s, action):
        def fire():
            if self.is_alive and self.frozen_at is None:
                action()

        self.node.after(self.world.chance.uniform(least_s, most_s), fire)

    def resume(self):
        if not self.is_backup_blocked:
            self.progress.tick()
        self.blocked_on = None
        for wait in self.thread:
            if not callable(wait):
                self.after(*wait, self.resume)
                return
            if not wait():
                self.blocked_on = wait
                return
        self.after(0.05, 0.05, lambda: self.node.end_worker(self, 0))

    def wake(self):
        if self.blocked_on and self.blocked_on():
            self.resume()

    def spend_unless_aborted(self, least_s, most_s):
        is_over = []
        self.after(least_s, most_s, lambda: (is_over.append(True), self.wake()))
        yield lambda: is_over or self.is_aborted

    # What the node and the world do to it.

    def send(self, report):
        if isinstance(report, m.Activity):
            return  # the node's heartbeat asks for it
        self.worker_record.on_report(report)
        if isinstance(report, m.Restored):
            self.node.holders[self.rank] = self
        self.node.report(m.Relayed(self.name, report))

    def sign(self):
        silent_s = 0.0 if self.frozen_at is None else self.world.now - self.frozen_at
        activity = self.machine.activity(waiting=self.is_waiting)
        return m.WorkerActivity(self.name, activity, silent_s, self.frozen_at is not None, self.work)

    def obey(self, order):
        self.worker_record.on_order(order)
        self.is_dismissed |= isinstance(order, m.Terminate)
        if self.frozen_at is not None:
            return
        if isinstance(order, m.Terminate):
            self.node.after(0.05, lambda: self.node.end_worker(self, 0))
            return
        assert not list(self.perform(self.machine.on_order_arrived(order))), "the control thread must never block"
        self.inbox.append(order)
        self.wake()

    def on_vote_sum(self, vote, total):
        if self.vote is vote:
            self.total = total
            self.wake()

    def on_peer_gone(self):
        if self.is_waiting and self.machine.state in (State.COMPUTING, State.VOTING) and not self.has_kernels:
            self.is_aborted = True
            self.wake()

    # The script.

    def script(self):
        machine = self.machine
        yield 0.05, 0.6
        self.send(m.UsesSamestep())
        replica_sets = (to_spans(self.replicas),) if self.replicas else ()
        self.send(
            m.ProtectionReport(len(replica_sets), int(not self.replicas), 1, True, "", replica_sets, not self.replicas)
        )
        if self.start == m.Start.FROM_SNAPSHOT:
            yield from self.catch_up()
        else:
            if self.start == m.Start.FROM_TOP:
                self.snapshot_store.replace_with(SnapshotStore())
                yield from self.run(machine.join(m.Restored()))
            while self.is_aborted:
                yield from self.recover()
            yield from self.run(machine.end_setup())
        while self.committed + 1 < self.world.steps:
            yield from self.step()
        self.after(0, 0.05, self.send_to_mates)
        yield from self.run(machine.finish())
        while machine.state is not State.RELEASED:
            yield from self.recover() if self.is_aborted else self.follow_next_order()

    def step(self):
        machine = self.machine
        machine.enter_call(STEP)
        self.snapshot_store.entry = self.at.call
        while not machine.has_committed:
            self.after(0, 0.3, partial(self.back_up, self.at))
            while machine.must_hold and not self.is_aborted:
                yield from self.await_backup(self.at)
                yield from self.run(machine.hold())
            if self.is_aborted:
                yield from self.recover()
                continue
            machine.begin_body()
            yield from self.compute()
            if not self.is_aborted:
                yield from self.commit()
            if not machine.has_committed:
                machine.redo_call()
        self.return_from_step()

    def compute(self):
        self.has_kernels = True
        yield from self.spend_unless_aborted(0.1, 0.5)
        if self.is_aborted and self.world.uses_nccl:
            self.is_waiting = True
            yield lambda: not self.has_kernels
            self.is_waiting = False
        self.has_kernels = False

    def commit(self):
        store = self.snapshot_store
        store.commits = (*{self.committed, self.at.call} & set(store.commits), self.at.call)
        commit = Point(self.at.call, Phase.COMMIT)
        store.backups.pop(commit, None)  # of a try that did not commit
        self.backed_up_in.pop(commit, None)
        yield from self.await_backup(self.at)
        yield from self.await_backup(commit)
        if self.is_aborted:
            return
        self.is_waiting = True
        self.machine.begin_vote()
        vote = Vote(self.at.call, pause=m.StepRequest.PAUSE in self.machine.proposals)
        self.vote = vote
        self.total = None
        self.world.cast(self)
        yield lambda: self.total or self.is_aborted
        self.vote = None
        self.is_waiting = False
        yield from self.run(self.machine.on_vote_result(vote, self.total))

    def return_from_step(self):
        self.snapshot_store.committed = self.committed
        self.repeats_from = Point(self.committed, Phase.COMMIT)
        self.progress.return_from_call(counters_after(self.committed + 1))
        self.machine.leave_call()

    # Backups.

    def await_backup(self, point):
        self.is_waiting = True
        while not (self.is_aborted or self.back_up(point)):
            self.is_backup_blocked = True
            yield from self.spend_unless_aborted(0.2, 0.2)
        self.is_backup_blocked = False
        self.is_waiting = False

    def back_up(self, point):
        """An entry's backup has the units, and a commit's the gradients. Returns whether it has arrived."""
        store = self.snapshot_store
        if self.backed_up_in.get(point) == self.generation:
            return True
        if self.is_aborted or point.call != self.at.call or self.committed >= point.call:
            return False
        if not ((self.replicas or self.send_chunks(point)) and self.send_to_mates()):
            return False
        self.backed_up_in[point] = self.generation
        if point.phase == Phase.ENTRY:
            store.backups = {other: epoch for other, epoch in store.backups.items() if other >= point}
            store.spill = None
        return True

    def send_chunks(self, point):
        backups = self.snapshot_store.backups
        if self.backup_holder is None:
            backups[point] = None
            return True
        holder = self.find_holder()
        if holder is None:
            return False
        store = holder.snapshot_store
        if store.held_epoch is None:
            store.held_epoch = self.generation
        store.held = store.held.intersection(backups) | {point}  # what no slot needs is overwritten
        backups[point] = store.held_epoch
        return True

    def find_holder(self):
        """The worker that takes this one's chunks, if it has joined the same generation and can be reached."""
        for mate in self.node.mates():
            holder = mate.holders.get(self.backup_holder)
            is_running = holder and holder.is_alive and holder.frozen_at is None and not holder.is_aborted
            if is_running and holder.generation == self.generation and self.node.reaches(mate):
                return holder
        return None

    def send_to_mates(self):
        answers = [not self.is_aborted and mate.keep_copy(self) for mate in self.node.mates()]
        return all(answers)

    def spill(self, with_replicas):
        yield 0, 0.3
        if not self.replicas and not (with_replicas and self.at in self.backed_up_in):
            self.snapshot_store.spill = self.at
        if self.replicas and with_replicas:
            self.snapshot_store.whole_after = (self.committed,)

    # A replacement.

    def catch_up(self):
        machine = self.machine
        yield from self.run(machine.end_setup())
        yield from self.copy_state()
        plan = machine.resume
        self.snapshot_store.committed = plan.committed
        self.progress.adopt(counters_after(plan.point.call))
        self.progress.take_over(plan.point, Policy.SETTLED)
        self.repeats_from = plan.point
        if plan.point.phase == Phase.COMMIT:
            machine.take_over_commit(STEP)
        yield from self.run(machine.join(m.Restored()))
        if machine.has_committed:
            self.return_from_step()

    def copy_state(self):
        machine = self.machine
        yield 0.01, 0.3
        while None in (sources := self.find_sources(machine.resume)):
            if self.world.chance.random() < 0.1:
                yield from self.run(machine.on_copy_failed("no route"))
            yield 0.2, 0.2
        machine.on_copy_done()
        self.world.oracle.on_restored(self, machine.resume, *sources)

    def find_sources(self, resume):
        """What its donors have, and what its holder has. Each is None while that can't be reached."""
        weights = [self.world.find_donor(self.node, donor) for donor in resume.donors]
        store = self.snapshot_store
        needs_holder = not self.replicas and store.backups_for(resume.point) and store.held_backups_for(resume.point)
        return None if None in weights else weights, self.world.find_held(
            self.node, resume.holder
        ) if needs_holder else ()

    # The driver.

    def run(self, effects):
        yield from self.perform(effects)
        while self.machine.awaits_order:
            yield from self.follow_next_order()

    def follow_next_order(self):
        yield lambda: self.inbox
        yield from self.perform(self.machine.on_order(self.inbox.popleft()))

    def recover(self):
        yield from self.run(self.machine.on_collective_failed())

    def perform(self, effects):
        for effect in effects:
            match effect:
                case e.Report():
                    self.send(effect.message)
                case e.AbortCollectives():
                    self.is_aborted = True
                    self.announced_generation = max(self.announced_generation, effect.generation)
                case e.AcknowledgeHalt() if self.world.uses_nccl:
                    self.send(m.Halted(effect.generation))
                case e.AbortKernels() if self.has_kernels and self.is_aborted:
                    self.world.oracle.on_abort(self)
                    self.has_kernels = False
                case e.ReportFailure():
                    self.send(m.CollectiveFailed(self.generation, "connection reset"))
                case e.Drain():
                    yield 0, 0.1
                    yield from self.perform(self.machine.on_drained())
                case e.ReportPosition():
                    position = self.machine.position(self.repeats_from, 1, self.holdings())
                    self.send(m.Parked(effect.generation, position))
                case e.SpillWeights():
                    yield from self.spill(effect.order.with_replicas)
                    if effect.order.with_replicas:
                        self.send(m.Spilled(self.holdings()))
                case e.ConnectAhead():
                    self.world.oracle.on_connect(self, effect.generation)
                case e.Rejoin():
                    yield from self.rejoin(effect.order)
                case e.RepeatCollectives():
                    self.snapshot_store.whole_after = ()
                    self.after(0, 0.05, self.send_to_mates)

    def holdings(self):
        return self.node.holdings(self.rank, self.snapshot_store)

    def rejoin(self, go):
        self.world.oracle.on_go(self, go)
        if self.announced_generation > go.generation:
            self.machine.on_superseded()
            return
        self.world.oracle.on_rejoin(self)
        self.generation = go.generation
        self.is_aborted = False
        yield from self.spend_unless_aborted(0.01, 0.2)
        effects = self.machine.on_collective_failed() if self.is_aborted else self.machine.on_reconnected(go)
        yield from self.perform(effects)
