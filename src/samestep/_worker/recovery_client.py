"""A worker's side of the recovery protocol: it stops when told to, says where it stands, and goes on."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from samestep._protocol import messages as m
from samestep._protocol.phrases import name_error
from samestep._protocol.points import START, Policy, Position
from samestep._snapshots.replay_log import RecordedResult, read_setup_log
from samestep._snapshots.store import SnapshotStore
from samestep._worker.collectives import group
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.control import flush_files, leave
from samestep._worker.progress import RankProgress
from samestep._worker.recorded_results import Answers, ResultRecorder
from samestep._worker.replicator import Replicator
from samestep._worker.runtime import Runtime

if TYPE_CHECKING:
    from samestep._worker.session import Session


class RecoveryClient:
    def __init__(self, runtime: Runtime) -> None:
        assignment = self.assignment = runtime.assignment
        self.runtime, self.control = runtime, runtime.control
        self.progress = RankProgress()
        self.snapshot_store = SnapshotStore.open(assignment.snapshot_store)
        self.pool = CommunicatorPool(assignment, runtime.secret, lambda: self.control.routes)
        self.dispatcher = Dispatcher(self.pool, Mode.LOGGED, self.recover)
        self.replicator = Replicator(self.snapshot_store, self.dispatcher, runtime)
        self.recorder = ResultRecorder()
        self.session: Session | None = None
        self.vote_spec: GroupSpec | None = None
        self.has_arrived = assignment.start != m.Start.FROM_SNAPSHOT
        self._halt: int | None = None  # the generation that we have been halted for
        self._broken_generation: int | None = None  # the last that we have reported as broken
        self._connecting = self._released = False
        self.dispatcher.listener = self.recorder.listen
        self.control.activity = self.activity
        self.control.on_halt = self._hear_halt
        self.control.on_abort = self.pool.abort
        self.control.on_heartbeat = self._watch_nccl
        if self.control.halted_by >= 0:
            self.pool.cut(self.control.halted_by)

    def join(self) -> None:
        if self.assignment.start == m.Start.FROM_SNAPSHOT:
            replies = [record for record in read_setup_log(self.snapshot_store) if isinstance(record, RecordedResult)]
            self.dispatcher.mode, self.dispatcher.answer = Mode.ALONE, Answers(replies, self.remark_inexact)
            return
        self.snapshot_store.clear()
        if self.assignment.start == m.Start.FROM_TOP:
            self.arrive(m.Restored())

    def install_groups(self, native_helper: Callable[..., Any]) -> Callable[..., Any]:
        return group.install(self.dispatcher, native_helper)

    def add_vote_spec(self) -> GroupSpec:
        """A group of our own, so that the commit never mixes with the script's collectives."""
        spec = GroupSpec("vote", tuple(range(self.assignment.world_size)), self.assignment.rank, {})
        self.pool.add(spec)
        self.vote_spec = spec
        return spec

    def remark_inexact(self, text: str) -> None:
        self.control.send(m.WorkerNotice(text, inexact=True))

    def activity(self) -> m.Activity:
        progress = self.progress
        is_connecting = self._connecting or self.pool.is_connecting_nccl()
        return m.Activity(
            region=progress.region,
            calls=progress.at.call if progress.function else progress.counters.calls,
            steps=progress.counters.steps_done,
            function=progress.function,
            ticks=progress.ticks + self.dispatcher.ticks,
            waiting=is_connecting or self.dispatcher.is_waiting(),
            connecting=is_connecting,
            ran_out=progress.ran_out,
            longest_step_s=progress.longest_step_s,
        )

    def _hear_halt(self, generation: int) -> None:
        self.pool.cut(generation)
        if self.pool.has_nccl():
            self.control.send(m.Halted(generation))

    def _watch_nccl(self) -> None:
        """In the control thread, since the script's may be waiting for a kernel that only an abort can end."""
        if self.pool.has_nccl_error():
            self.dispatcher.error = "NCCL reported a failed connection"
            self.pool.cut()
        is_known = self.pool.generation == self._broken_generation or self.pool.generation < self.control.halted_by
        if self.pool.awaits_abort() and not is_known:
            self._report_broken()

    def _report_broken(self) -> None:
        self._broken_generation = self.pool.generation
        error = self.dispatcher.error or "its peer was gone"
        self.control.send(m.CollectiveFailed(self.pool.generation, error, self.dispatcher.failed_ns))

    def await_device(self) -> None:
        try:
            self.dispatcher.await_device()
        except RuntimeError as error:
            if not self.pool.is_cut:
                raise
            # Garbage has tripped a device-side assert, so no tensor can be read any more. That is no bug of the script.
            self.progress.dirty = True
            self.resign(f"lost its GPU in a step that was being dropped ({name_error(error)})"[:300])

    def arrive(self, report: m.Restored) -> None:
        """A replacement has the lost rank's state, and from here on is a worker like any other."""
        self.has_arrived = True
        self.control.send(report)
        self._park()

    def recover(self) -> None:
        """Returns once the job goes on, with the logged collectives issued again."""
        self._stop()
        self._park()

    def await_verdict(self) -> bool:
        """After a vote that failed: whether any rank got through it."""
        self.progress.undecided = True
        self._stop()
        verdict = self._park()
        self.progress.undecided = False
        return verdict

    def _stop(self) -> None:
        self.pool.cut()
        if self._halt is None:
            self._report_broken()
        self.await_device()  # other threads are about to read our tensors, on other streams
        self.dispatcher.drain()

    def _park(self) -> bool:
        self._report_position()
        while True:
            match order := self.control.next_order():
                case m.Halt():
                    self._halt = order.generation
                    self._report_position()
                case m.CommitDecision() if self.progress.undecided:
                    return order.committed
                case m.Repair() if self.session:
                    self.session.audit.repair(order)
                    self._report_position()
                case m.Spill():
                    self.spill()
                    self.control.send(m.Spilled(self.snapshot_store.holdings()))
                case m.Release():
                    self._released = True
                    return False
                case m.Go():
                    if self._go_on(order):
                        return False

    def _report_position(self) -> None:
        if self._halt is None:
            return
        progress, session = self.progress, self.session
        if session:
            session.writer.finish_backup()
        position = Position(
            at=progress.at,
            function=progress.function,
            committed=progress.committed,
            steps=progress.committed_steps,
            policy=progress.policy,
            undecided=progress.undecided,
            repeats_from=self.dispatcher.repeats_from(),
            donor_port=session.donor.port if session and not progress.dirty else None,
            holdings=self.snapshot_store.holdings(),
        )
        self.control.send(m.Parked(self._halt, position, session.audit.checksums() if session else None))

    def _go_on(self, go: m.Go) -> bool:
        if not self.pool.rejoin(go.generation):
            return False
        progress, self._halt, self.dispatcher.error = self.progress, None, ""
        progress.policy |= Policy(go.policy)
        progress.step_requests.clear()
        progress.survey_due = True
        if go.point != START and self.vote_spec:
            # A survivor may have groups that the replacement will never make, so it insists only on ours.
            is_new = not self.session or self.session.is_replacement
            groups = [spec for spec in self.pool.specs if not (spec.closed or spec.is_pair)]
            self._connecting = True
            error = self.pool.await_links(groups if is_new else [self.vote_spec])
            self._connecting = False
            self.dispatcher.error = str(error or "").partition("\n")[0]
            if error or self.pool.is_cut:
                self._stop()
                return False
        self.replicator.renew(progress.committed)
        self.control.send(m.Running(go.generation))
        if self.session:
            self.session.writer.drop_spill()
        self.dispatcher.repeat(go.point)
        return True

    def hold_at_boundary(self) -> None:
        """Waits before a step while a move or a gate asks for that, or until the groups are cut."""
        progress, region = self.progress, self.progress.region
        while not self.pool.is_cut:
            paused, gate = m.StepRequest.PAUSE in progress.step_requests, self.control.gate
            if not paused and (gate is None or progress.counters.steps_done < gate):
                break
            progress.region = m.Region.HELD
            self.control.send(self.activity())
            self.control.send(m.AtBoundary(progress.at.call, paused))
            order = self.control.next_order()
            if isinstance(order, m.Halt):
                self._halt = order.generation
            elif isinstance(order, m.Unpause):
                progress.step_requests.discard(m.StepRequest.PAUSE)
        progress.region = region
        progress.ticks += 1

    def await_halt(self) -> None:
        """For a rank that can't go on and must let the coordinator say why."""
        self.dispatcher.waits += 1
        while not isinstance(order := self.control.next_order(), m.Halt):
            pass
        self._halt = order.generation
        self.dispatcher.waits -= 1

    def spill(self) -> None:
        if self.session and self.has_arrived and not self.progress.dirty:
            self.session.writer.spill()

    def spill_before_leaving(self) -> None:
        if self.session and self.has_arrived:
            self.pool.cut()  # a copy from the GPU would wait for collectives that peers have yet to join
            self.session.writer.finish_backup()
            with suppress(RuntimeError):  # the GPU itself may be what has failed
                self.dispatcher.await_device()
                self.spill()

    def resign(self, reason: str) -> NoReturn:
        """This process can't go on, through no fault of the script's."""
        self.spill_before_leaving()
        flush_files()
        self.control.send(m.Raised("unfit", reason, self.progress.committed))
        threading.Event().wait(60)
        leave(1)

    def finish(self) -> None:
        """Stays, as a donor and for the last collectives, until every rank has finished the script."""
        if self.session:
            self.session.check_at_end()
        self.dispatcher.settle()
        progress = self.progress
        progress.region = m.Region.FINISHED
        flush_files()  # a death from here on needs no replacement
        self.runtime.console.unmute()
        self.control.send(self.activity())
        self.control.send(m.Finished(progress.counters.calls, progress.counters.steps_done))
        while not self._released:
            if self.pool.is_cut:
                self.recover()
                self.dispatcher.settle()
            elif isinstance(order := self.control.next_order(), m.Halt):
                self._halt = order.generation
            else:
                self._released = isinstance(order, m.Release)
        self.pool.close()
        self.dispatcher.mode, self.dispatcher.answer = Mode.ALONE, _refuse_after_the_end


def _refuse_after_the_end(op: Any) -> None:
    if op.outputs:
        raise RuntimeError("a collective was called after the script had ended; call it before the script returns")
