"""A model of a worker and its snapshot store. Its weights are one number: how many steps they have had."""

from dataclasses import dataclass, field

from samestep._agent.worker_record import WorkerRecord
from samestep._protocol import messages as m
from samestep._protocol.points import START, Holdings, Phase, Point, Policy, Position, Resumable, to_spans


@dataclass
class SnapshotStore:
    committed: int = -1
    entry: int | None = None
    commits: tuple = ()
    whole_after: tuple = ()

    def holdings(self, replicas):
        points = [Point(call, Phase.COMMIT) for call in self.commits]
        points += [] if self.entry is None else [Point(self.entry, Phase.ENTRY)]
        sets = (to_spans(replicas),) if replicas else ()
        marks = tuple(Resumable(point, point.call, "step", sets) for point in points)
        return Holdings(self.committed, self.committed + 1, Policy.SETTLED, marks, self.whole_after)


@dataclass(eq=False)
class Worker:
    node: object
    name: str
    rank: int
    start: m.Start
    generation: int
    state: str = "set-up"
    committed: int = -1
    at: Point = START
    repeats_from: Point = START
    halt: int | None = None
    epoch: int = 0  # a timer of an earlier epoch is void
    ticks: int = 0
    is_undecided: bool = False
    wants_pause: bool = False
    must_pause: bool = False
    frozen_at: float | None = None
    is_dismissed: bool = False
    awaits_abort: bool = False  # its GPU waits for a kernel, so it can't park
    worker_record: WorkerRecord = field(init=False)

    def __post_init__(self):
        self.world, self.snapshot_store = self.node.world, self.node.snapshot_stores[self.rank]
        is_first = self.start == m.Start.FIRST
        self.worker_record = WorkerRecord(is_first, self.generation if is_first else None)
        self.after(0.05, 0.6, self.end_setup)

    @property
    def is_alive(self):
        return self.node.workers.get(self.name) is self and self.node.is_alive

    def after(self, least_s, most_s, action):
        def fire(epoch=self.epoch):
            if self.is_alive and self.epoch == epoch and self.frozen_at is None:
                self.ticks += 1
                action()

        self.node.after(self.world.chance.uniform(least_s, most_s), fire)

    def send(self, report):
        self.worker_record.on_report(report)
        if isinstance(report, m.Restored):
            self.node.holders[self.rank] = self
        self.node.report(m.Relayed(self.name, report))

    def sign(self):
        region = {"set-up": m.Region.SETUP, "held": m.Region.HELD, "finished": m.Region.FINISHED}
        waiting, done = self.state in ("mirroring", "voting", "parked"), self.committed + 1
        activity = m.Activity(region.get(self.state, m.Region.STEP), done, done, "", self.ticks, waiting)
        silent_s = 0.0 if self.frozen_at is None else self.world.now - self.frozen_at
        return m.WorkerActivity(self.name, activity, silent_s, self.frozen_at is not None)

    def end_setup(self):
        self.send(m.UsesSamestep())
        self.send(m.Protection(1, 1, 1, settled=True))
        if self.start == m.Start.FROM_SNAPSHOT:
            self.state = "prepared"
            self.send(m.Prepared())
        elif self.start == m.Start.FROM_TOP:
            vars(self.snapshot_store).update(vars(SnapshotStore()))
            self.state = "parked"
            self.send(m.Restored())
        elif self.halt is None:
            self.enter()
        else:
            self.park()

    def reach_next_call(self):
        if self.committed + 1 < self.world.steps:
            self.at, self.snapshot_store.entry = Point(self.committed + 1, Phase.ENTRY), self.committed + 1

    def enter(self):
        self.reach_next_call()
        self.after(0, 0.05, self.mirror)
        if self.committed + 1 == self.world.steps:
            self.state = "finished"
            self.send(m.Finished(self.world.steps, self.world.steps))
        elif self.must_pause:
            self.state = "held"
            self.send(m.AtBoundary(self.at.call, paused=True))
        else:
            self.state = "computing"
            self.after(0.1, 0.5, self.commit)

    def mirror(self):
        answers = [holder.hold(self) for holder in self.node.backup_holders()]
        return all(answers)

    def commit(self):
        self.state, self.snapshot_store.commits = (
            "mirroring",
            (*{self.committed, self.at.call} & set(self.snapshot_store.commits), self.at.call),
        )
        if self.mirror():
            self.state = "voting"
            self.world.cast(self)
        else:
            self.after(0.2, 0.2, self.commit)

    def pass_commit(self):
        self.committed = self.snapshot_store.committed = self.committed + 1
        self.at = self.repeats_from = Point(self.committed, Phase.COMMIT)

    def on_tally(self, pause):
        self.pass_commit()
        self.must_pause, self.wants_pause = pause, self.wants_pause and not pause
        self.enter()

    def cut(self):
        self.epoch += 1
        self.is_undecided |= self.state == "voting"
        self.state = "parked"

    def on_peer_gone(self):
        if self.state in ("mirroring", "voting"):
            self.cut()
            self.send(m.CollectiveFailed(self.generation, "connection reset"))

    def park(self):
        self.state, done = "parked", self.committed + 1
        holdings = self.node.holdings(self.rank, self.snapshot_store)
        position = Position(
            self.at, "step", self.committed, done, Policy.SETTLED, self.is_undecided, self.repeats_from, 1, holdings
        )
        self.send(m.Parked(self.halt, position))

    def obey(self, order):
        self.worker_record.on_order(order)
        self.is_dismissed |= isinstance(order, m.Terminate)
        if self.frozen_at is not None:
            return
        match order:
            case m.Halt():
                self.halt, self.wants_pause = order.generation, False
                if self.world.uses_nccl:
                    self.awaits_abort |= self.state == "computing"
                    self.send(m.Halted(order.generation))
                if self.state not in ("set-up", "prepared", "copying"):
                    self.cut()
                    if not self.awaits_abort:
                        self.after(0, 0.1, self.park)
            case m.Abort() if self.awaits_abort:
                self.world.oracle.on_abort(self)
                self.awaits_abort = False
                self.after(0, 0.1, self.park)
            case m.CommitDecision() if self.is_undecided:
                self.is_undecided = False
                if order.committed:
                    self.pass_commit()
                    self.reach_next_call()
                self.after(0, 0.05, self.park)
            case m.Spill():
                self.snapshot_store.whole_after = (self.committed,)
                self.send(m.Spilled(self.node.holdings(self.rank, self.snapshot_store)))
            case m.Resume() if self.state in ("prepared", "copying"):
                self.epoch += 1
                self.state = "copying"
                self.after(0.01, 0.3, lambda: self.copy(order))
            case m.Go():
                self.world.oracle.on_go(self, order)
                self.generation, self.halt, self.must_pause = order.generation, None, False
                self.after(0.01, 0.2, self.go_on)
            case m.Propose():
                self.wants_pause = True
            case m.Unpause() if self.state == "held":
                self.must_pause = False
                self.enter()
            case m.Release() | m.Terminate():
                self.node.after(0.05, lambda: self.node.end_worker(self, 0))

    def copy(self, resume):
        sources = [self.world.find_donor(self, donor) for donor in resume.donors]
        if None in sources:
            if self.world.chance.random() < 0.1:
                self.send(m.CollectiveFailed(resume.generation, "no route to the donor"))
            else:
                self.after(0.2, 0.2, lambda: self.copy(resume))
            return
        self.world.oracle.on_restored(self, resume, sources)
        self.committed = self.snapshot_store.committed = resume.committed
        self.at = self.repeats_from = resume.point
        self.state = "parked"
        self.send(m.Restored())

    def go_on(self):
        self.send(m.Running(self.generation))
        self.snapshot_store.whole_after = ()
        self.enter()
