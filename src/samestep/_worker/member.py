"""A worker's side of the recovery protocol: it stops when told to, says where it stands, and goes on."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from samestep._groups import group
from samestep._groups.fabric import Fabric
from samestep._groups.lanes import Lane
from samestep._groups.traffic import Mode, Traffic
from samestep._protocol import messages as m
from samestep._protocol.phrases import name_error
from samestep._protocol.points import START, Policy, Standing
from samestep._vault.trail import Replied, read_prologue
from samestep._vault.vault import Vault
from samestep._worker.control import flush_files, leave
from samestep._worker.mirror import Mirror
from samestep._worker.progress import Progress
from samestep._worker.replies import Answers, Recorder
from samestep._worker.runtime import Runtime

if TYPE_CHECKING:
    from samestep._worker.session import Session


class Member:
    def __init__(self, runtime: Runtime) -> None:
        seating = self.seating = runtime.seating
        self.runtime, self.control = runtime, runtime.control
        self.progress = Progress()
        self.vault = Vault.open(seating.vault)
        self.fabric = Fabric(seating, runtime.secret, lambda: self.control.routes)
        self.traffic = Traffic(self.fabric, Mode.LOGGED, self.recover)
        self.mirror = Mirror(self.vault, self.traffic, runtime)
        self.recorder = Recorder()
        self.session: Session | None = None
        self.vote_lane: Lane | None = None
        self.has_arrived = seating.start != m.Start.FROM_VAULT
        self._halt: int | None = None  # the generation that we have been halted for
        self._broken_generation: int | None = None  # the last that we have reported as broken
        self._connecting = self._released = False
        self.traffic.listener = self.recorder.listen
        self.control.vitals = self.vitals
        self.control.on_halt = self._hear_halt
        self.control.on_abort = self.fabric.abort
        self.control.on_heartbeat = self._watch_nccl
        if self.control.halted_by >= 0:
            self.fabric.cut(self.control.halted_by)

    def join(self) -> None:
        if self.seating.start == m.Start.FROM_VAULT:
            replies = [record for record in read_prologue(self.vault) if isinstance(record, Replied)]
            self.traffic.mode, self.traffic.answer = Mode.ALONE, Answers(replies, self.remark_inexact)
            return
        self.vault.clear()
        if self.seating.start == m.Start.FROM_TOP:
            self.arrive(m.Restored())

    def install_groups(self, native_helper: Callable[..., Any]) -> Callable[..., Any]:
        return group.install(self.traffic, native_helper)

    def add_vote_lane(self) -> Lane:
        """A group of our own, so that the commit never mixes with the script's collectives."""
        lane = Lane("vote", tuple(range(self.seating.world_size)), self.seating.rank, {})
        self.fabric.add(lane)
        self.vote_lane = lane
        return lane

    def remark_inexact(self, text: str) -> None:
        self.control.send(m.Remark(text, inexact=True))

    def vitals(self) -> m.Vitals:
        progress = self.progress
        is_connecting = self._connecting or self.fabric.is_connecting_nccl()
        return m.Vitals(
            region=progress.region,
            calls=progress.at.call if progress.function else progress.counters.calls,
            steps=progress.counters.steps_done,
            function=progress.function,
            ticks=progress.ticks + self.traffic.ticks,
            waiting=is_connecting or self.traffic.is_waiting(),
            connecting=is_connecting,
            ran_out=progress.ran_out,
            longest_step_s=progress.longest_step_s,
        )

    def _hear_halt(self, generation: int) -> None:
        self.fabric.cut(generation)
        if self.fabric.has_nccl():
            self.control.send(m.Halted(generation))

    def _watch_nccl(self) -> None:
        """In the control thread, since the script's may be waiting for a kernel that only an abort can end."""
        if self.fabric.has_nccl_error():
            self.traffic.error = "NCCL reported a failed connection"
            self.fabric.cut()
        is_known = self.fabric.generation == self._broken_generation or self.fabric.generation < self.control.halted_by
        if self.fabric.awaits_abort() and not is_known:
            self._report_broken()

    def _report_broken(self) -> None:
        self._broken_generation = self.fabric.generation
        error = self.traffic.error or "its peer was gone"
        self.control.send(m.Broken(self.fabric.generation, error, self.traffic.failed_ns))

    def await_device(self) -> None:
        try:
            self.traffic.await_device()
        except RuntimeError as error:
            if not self.fabric.is_cut:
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
        self.fabric.cut()
        if self._halt is None:
            self._report_broken()
        self.await_device()  # other threads are about to read our tensors, on other streams
        self.traffic.drain()

    def _park(self) -> bool:
        self._report_standing()
        while True:
            match order := self.control.next_order():
                case m.Halt():
                    self._halt = order.generation
                    self._report_standing()
                case m.Verdict() if self.progress.undecided:
                    return order.committed
                case m.Mend() if self.session:
                    self.session.audit.mend(order)
                    self._report_standing()
                case m.Spill():
                    self.spill()
                    self.control.send(m.Spilled(self.vault.holdings()))
                case m.Release():
                    self._released = True
                    return False
                case m.Go():
                    if self._go_on(order):
                        return False

    def _report_standing(self) -> None:
        if self._halt is None:
            return
        progress, session = self.progress, self.session
        if session:
            session.keeper.finish_shadow()
        standing = Standing(
            at=progress.at,
            function=progress.function,
            committed=progress.committed,
            steps=progress.committed_steps,
            policy=progress.policy,
            undecided=progress.undecided,
            repeats_from=self.traffic.repeats_from(),
            donor_port=session.donor.port if session and not progress.dirty else None,
            holdings=self.vault.holdings(),
        )
        self.control.send(m.Parked(self._halt, standing, session.audit.checksums() if session else None))

    def _go_on(self, go: m.Go) -> bool:
        if not self.fabric.rejoin(go.generation):
            return False
        progress, self._halt, self.traffic.error = self.progress, None, ""
        progress.policy |= Policy(go.policy)
        progress.errands.clear()
        progress.survey_due = True
        if go.point != START and self.vote_lane:
            # A survivor may have groups that the replacement will never make, so it insists only on ours.
            is_new = not self.session or self.session.is_newcomer
            groups = [lane for lane in self.fabric.lanes if not (lane.closed or lane.is_pair)]
            self._connecting = True
            error = self.fabric.await_links(groups if is_new else [self.vote_lane])
            self._connecting = False
            self.traffic.error = str(error or "").partition("\n")[0]
            if error or self.fabric.is_cut:
                self._stop()
                return False
        self.mirror.renew(progress.committed)
        self.control.send(m.Running(go.generation))
        if self.session:
            self.session.keeper.drop_spill()
        self.traffic.repeat(go.point)
        return True

    def hold_at_edge(self) -> None:
        """Waits before a step while a move or a gate asks for that, or until the groups are cut."""
        progress, region = self.progress, self.progress.region
        while not self.fabric.is_cut:
            paused, gate = m.Errand.PAUSE in progress.errands, self.control.gate
            if not paused and (gate is None or progress.counters.steps_done < gate):
                break
            progress.region = m.Region.HELD
            self.control.send(self.vitals())
            self.control.send(m.AtEdge(progress.at.call, paused))
            order = self.control.next_order()
            if isinstance(order, m.Halt):
                self._halt = order.generation
            elif isinstance(order, m.Unpause):
                progress.errands.discard(m.Errand.PAUSE)
        progress.region = region
        progress.ticks += 1

    def await_halt(self) -> None:
        """For a rank that can't go on and must let the coordinator say why."""
        self.traffic.waits += 1
        while not isinstance(order := self.control.next_order(), m.Halt):
            pass
        self._halt = order.generation
        self.traffic.waits -= 1

    def spill(self) -> None:
        if self.session and self.has_arrived and not self.progress.dirty:
            self.session.keeper.spill()

    def spill_before_leaving(self) -> None:
        if self.session and self.has_arrived:
            self.fabric.cut()  # a copy from the GPU would wait for collectives that peers have yet to join
            self.session.keeper.finish_shadow()
            with suppress(RuntimeError):  # the GPU itself may be what has failed
                self.traffic.await_device()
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
        self.traffic.settle()
        progress = self.progress
        progress.region = m.Region.FINISHED
        flush_files()  # a death from here on needs no replacement
        self.runtime.console.unmute()
        self.control.send(self.vitals())
        self.control.send(m.Finished(progress.counters.calls, progress.counters.steps_done))
        while not self._released:
            if self.fabric.is_cut:
                self.recover()
                self.traffic.settle()
            elif isinstance(order := self.control.next_order(), m.Halt):
                self._halt = order.generation
            else:
                self._released = isinstance(order, m.Release)
        self.fabric.close()
        self.traffic.mode, self.traffic.answer = Mode.ALONE, _refuse_after_the_end


def _refuse_after_the_end(op: Any) -> None:
    if op.outputs:
        raise RuntimeError("a collective was called after the script had ended; call it before the script returns")
