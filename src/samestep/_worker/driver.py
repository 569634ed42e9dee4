"""Performs the state machine's effects with real groups, tensors and connections."""

import logging
from contextlib import suppress
from typing import NoReturn, Protocol, assert_never

import msgspec

from samestep import _accelerator as accelerator
from samestep._protocol import messages as m
from samestep._protocol.cluster import Address
from samestep._protocol.phrases import name_error
from samestep._protocol.points import START
from samestep._snapshots.replay_log import RecordedResult, read_setup_log
from samestep._snapshots.store import SnapshotStore
from samestep._transport.stack_file import RegionMark
from samestep._worker.collectives import group, nccl
from samestep._worker.collectives.dispatcher import Dispatcher, Mode
from samestep._worker.collectives.identities import Identities
from samestep._worker.collectives.job_store import JobStore
from samestep._worker.collectives.notes import PeerNotes
from samestep._worker.collectives.ops import Op
from samestep._worker.collectives.origins import OriginTracker
from samestep._worker.collectives.places import ScriptPlace, Stretch
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.saves import BackgroundSaves
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.collectives.threads import ThreadCollectives
from samestep._worker.console import Console
from samestep._worker.control import Control, flush_files
from samestep._worker.machine import effects as e
from samestep._worker.machine.machine import Effects, WorkerMachine
from samestep._worker.machine.states import TRAINING, State
from samestep._worker.machine.votes import Vote
from samestep._worker.recorded_results import ResultPlayer, ResultRecorder, ThreadResults
from samestep._worker.replicator import Replicator
from samestep._worker.transfers.channel import Context
from samestep._worker.transfers.slow import SlowTransfers

_log = logging.getLogger(__name__)
_STRETCHES = {
    State.SETUP: Stretch.SETUP,
    State.PREPARING: Stretch.SETUP,
    State.AT_ENTRY: Stretch.BEFORE_VOTE,
    State.COMPUTING: Stretch.BEFORE_VOTE,
    State.VOTING: Stretch.VOTING,
    State.COMMITTED: Stretch.AFTER_COMMIT,
}


class _Comms(msgspec.Struct, omit_defaults=True):
    """Checkpoints hold it, so add only fields that have defaults."""

    groups: dict[str, int] = {}
    loop_heads: tuple[int, int] = (0, 0)
    saves: list[str] = []
    store_writes: bytes = b""


class ProtectedState(Protocol):
    """What a recovery needs from the state that the script has attached."""

    @property
    def donor_port(self) -> int: ...
    def listeners(self) -> set[Address]: ...
    def finish_backup(self) -> None: ...
    def end_transfers(self) -> None: ...
    def checksums(self) -> m.Checksums | None: ...
    def repair(self, order: m.Repair) -> None: ...
    def spill(self, order: m.Spill) -> None: ...
    def drop_spill(self) -> None: ...


class Driver:
    """One for each worker, from its first process group or `attach` on.

    It decides nothing: it tells the machine what happened, does what the machine answers, and feeds it orders for as
    long as it waits for one. So each method here returns only when the script may go on.
    """

    def __init__(self, assignment: m.Assignment, control: Control, console: Console, secret: str) -> None:
        self.assignment = assignment
        self.control = control
        self.console = console
        self.secret = secret
        self.machine = WorkerMachine(assignment.start, assignment.world_size)
        self.machine.tell_regions_to(RegionMark(assignment.stack_file).set)
        self.progress = self.machine.progress
        self.snapshot_store = SnapshotStore.open(assignment.snapshot_store)
        self.pool = CommunicatorPool(assignment, secret, lambda: control.routes)
        self.recorder = ResultRecorder()
        self.dispatcher = Dispatcher(self.pool, self.recover, self.recorder.listen)
        notes = PeerNotes(self.pool, secret, lambda: control.routes, assignment.rank)
        self._identities = Identities(self.pool, notes, self._locate, lambda: self.dispatcher.try_count)
        self._origins = OriginTracker(self.dispatcher, self._locate)
        records = ThreadResults(self.recorder, self.dispatcher)
        self._threads = ThreadCollectives(
            self.dispatcher, notes, self._origins, control, records, lambda: self.progress.ticks
        )
        self._saves = BackgroundSaves(self.dispatcher, self._threads, control, assignment.world_size)
        self.dispatcher.serve_other_threads(self._threads)
        self.job_store = JobStore(lambda: control.routes.store, assignment.rank, self._locate, self._pass_failure)
        is_one_node = assignment.node_size == assignment.world_size
        self.transfer_context = Context(
            secret, lambda: control.routes, is_one_node, self._uses_nccl, self.progress.tick
        )
        self.replicator = Replicator(self.snapshot_store, self.dispatcher, assignment, control, self.transfer_context)
        self.attached: ProtectedState | None = None
        self._vote_group: GroupSpec | None = None
        self._reported_generation: int | None = None  # the last whose failure it has reported
        self._is_connecting = False
        self._slow_transfers = SlowTransfers()
        control.subscribe(self)

    def _uses_nccl(self) -> bool:
        return accelerator.is_in_use() and self.pool.has_nccl() and nccl.runs_communicators_side_by_side()

    def _locate(self) -> ScriptPlace:
        machine = self.machine
        stretch = Stretch.WARM_UP if machine.is_warming_up else _STRETCHES.get(machine.base_state)
        return ScriptPlace(self.progress.counters.calls, stretch or Stretch.BETWEEN_CALLS, machine.is_catching_up)

    def start(self) -> None:
        if self.assignment.start == m.Start.FROM_SNAPSHOT:
            results = [entry for entry in read_setup_log(self.snapshot_store) if isinstance(entry, RecordedResult)]
            self.dispatcher.go_offline(ResultPlayer(results, self.control.report_inexact))
            return
        self.snapshot_store.clear()
        if self.assignment.start == m.Start.FROM_TOP:
            self.run(self.machine.join(m.Restored()))

    def install_groups(self) -> None:
        group.install(self.dispatcher, self._identities)
        self._threads.install()
        self._saves.install()

    def stop_recording(self) -> None:
        """For training that we can't protect, which no replacement will repeat."""
        self.recorder.restart(None)
        self.dispatcher.log.clear()

    def attach(self, state: ProtectedState) -> None:
        # A group of our own, so that the commit vote never mixes with the script's collectives.
        ranks = tuple(range(self.assignment.world_size))
        self._vote_group = GroupSpec("vote", ranks, self.assignment.rank, backends={})
        self.pool.add(self._vote_group)
        self.attached = state
        self.replicator.announce_server(state.donor_port)

    # What snapshots carry of the script's communication.

    def capture_comms(self) -> bytes:
        comms = _Comms(
            self._identities.latest, self._origins.loop_heads, self._saves.under_way, self.job_store.capture()
        )
        return msgspec.msgpack.encode(comms)

    def adopt_comms(self, stored: bytes) -> None:
        comms = msgspec.msgpack.decode(stored, type=_Comms) if stored else _Comms()
        self._identities.adopt(comms.groups)
        self._origins.adopt(comms.loop_heads)
        if self.machine.is_catching_up:
            self._saves.adopt(comms.saves)
            self.job_store.adopt(comms.store_writes)

    def on_loop_head(self) -> None:
        """Before each item of `job.iterate`, also in a replay."""
        self._origins.on_loop_head()

    # The script's thread.

    def run(self, effects: Effects) -> None:
        """Performs the effects, and follows orders until the machine lets the script go on."""
        try:
            self._perform(effects)
            while self.machine.awaits_order:
                self._follow_next_order()
        except BaseException:
            self.machine.end_interruption()
            raise

    def _follow_next_order(self) -> None:
        self._perform(self.machine.on_order(self.control.next_order()))

    def recover(self) -> None:
        """Returns once the job goes on, with the logged collectives issued again."""
        self.run(self.machine.on_collective_failed())

    def _pass_failure(self) -> None:
        """For a wait on the store, which may be for a key that only a replacement will set."""
        if not self.pool.is_aborted or self.dispatcher.is_in_other_thread() or self.machine.state not in TRAINING:
            return
        if self.dispatcher.mode is Mode.DROPPABLE:
            raise RuntimeError("samestep is replacing a rank, and will run this function again")
        self.recover()

    def hold_if_asked(self) -> None:
        """Waits before a step while a planned move or a drill asks for that, or until the groups are aborted."""
        while self.machine.must_hold and not self.pool.is_aborted:
            assert self.attached
            with self.dispatcher.waiting():
                self.attached.finish_backup()  # a halt would cut it off
            self.run(self.machine.hold())

    def vote(self, own: Vote) -> None:
        """Afterwards the call has committed, or else the groups are aborted."""
        self.machine.begin_vote()
        self.run(self.machine.on_vote_result(own, self.sum_votes(own)))

    def sum_votes(self, own: Vote) -> Vote | None:
        assert self._vote_group
        total = self.dispatcher.sum_over_ranks(self._vote_group, own)
        return None if total is None else Vote(*total)

    def await_device(self) -> None:
        try:
            self.dispatcher.await_device()
        except RuntimeError as error:
            if not self.pool.is_aborted:
                raise
            # An aborted kernel's garbage has tripped a device-side assert. That is no bug of the script.
            self.progress.begin_weight_change()
            self.give_up(f"lost its GPU in a step that was being dropped ({name_error(error)})"[:300])

    def give_up(self, reason: str) -> NoReturn:
        """This process can't go on, through no fault of the script's. The rank gets a replacement."""
        self.spill_before_exit()
        self.control.report_and_exit(m.Raised("unfit", reason, self.progress.committed))

    def spill_before_exit(self) -> None:
        if self.attached and not self.machine.is_catching_up:
            self.pool.abort()  # a copy from the GPU would wait for collectives that peers have yet to join
            self.attached.finish_backup()
            with suppress(RuntimeError):  # the GPU itself may be what has failed
                self.dispatcher.await_device()
                self._spill(m.Spill())

    def finish(self) -> None:
        """Stays, as a donor and for the last collectives, until every rank has finished the script."""
        self.dispatcher.wait_for_all()
        self._saves.await_all()
        flush_files()  # a death from here on needs no replacement
        self.console.unmute()
        self.run(self.machine.finish())
        while self.machine.state is not State.RELEASED:
            if self.pool.is_aborted:
                self.recover()
                self.dispatcher.wait_for_all()
            else:
                self._follow_next_order()
        self._end_transfers()
        self._threads.close()
        self.pool.close()
        self.dispatcher.go_offline(_refuse_after_the_end)

    # The control thread.

    def on_order_arrived(self, order: m.Order) -> None:
        self._perform(self.machine.on_order_arrived(order))

    def on_heartbeat(self) -> m.Activity:
        self._watch_nccl()
        self._threads.on_heartbeat()
        if explanation := self._identities.explain_wait():
            self.control.warn(explanation)
        self.job_store.on_heartbeat(self.pool.is_aborted and not self.machine.is_catching_up)
        activity = self.activity()
        if self._slow_transfers.have_moved(activity, self._listeners):
            self.progress.tick()
        return activity

    def _listeners(self) -> set[Address]:
        served = self.attached.listeners() if self.attached else set()
        return self.pool.listeners() | self.replicator.listeners() | served

    def activity(self) -> m.Activity:
        is_connecting = self._is_connecting or self.pool.is_connecting_nccl()
        is_waiting = is_connecting or self.dispatcher.is_waiting()
        return self.machine.activity(self.dispatcher.ticks, is_waiting, is_connecting)

    def _watch_nccl(self) -> None:
        """The script's thread can't do this: it may be waiting for a kernel that only an abort can end."""
        if self.pool.has_nccl_error():
            self.dispatcher.fail("NCCL reported a failed connection")
        is_known = self.pool.generation == self._reported_generation or self.pool.is_superseded
        if self.pool.has_running_kernels() and not is_known:
            self._report_failure()

    # The effects.

    def _perform(self, effects: Effects) -> None:
        for effect in effects:
            _log.debug("performing %s", effect)
            match effect:
                case e.Report():
                    self.control.send(effect.message)
                case e.AbortCollectives():
                    self.pool.abort(effect.generation)
                case e.AcknowledgeHalt():
                    if self.pool.has_nccl():
                        self.control.send(m.Halted(effect.generation))
                case e.AbortKernels():
                    self.pool.abort_kernels()
                case e.ReportFailure():
                    self._report_failure()
                case e.Drain():
                    self._drain()
                case e.ReportPosition():
                    self._report_position(effect.generation)
                case e.RepairWeights():
                    assert self.attached  # the coordinator repairs only ranks that have sent checksums
                    self.attached.repair(effect.order)
                case e.SpillWeights():
                    self._spill(effect.order)
                    if effect.order.with_replicas:
                        self.control.send(m.Spilled(self.snapshot_store.holdings()))
                case e.ConnectAhead():
                    self.pool.connect_ahead(effect.generation)
                case e.Rejoin():
                    self._rejoin(effect.order)
                case e.RepeatCollectives():
                    if self.attached:
                        self.attached.drop_spill()
                    self.dispatcher.repeat_from(effect.point)
                    self._threads.resume(self.dispatcher.log.since(effect.point))
                    self._saves.name_inherited()
                case _:
                    assert_never(effect)

    def _report_failure(self) -> None:
        self._reported_generation = self.pool.generation
        error = self.dispatcher.error or "its peer was gone"
        self.control.send(m.CollectiveFailed(self.pool.generation, error, self.dispatcher.failed_ns))

    def _drain(self) -> None:
        self.await_device()  # other threads are about to read our tensors, on other streams
        self.dispatcher.drain()
        self._perform(self.machine.on_drained())

    def _report_position(self, generation: int) -> None:
        donor_port = None
        checksums = None
        if self.attached:
            self.attached.finish_backup()
            donor_port = self.attached.donor_port
            checksums = self.attached.checksums()
        position = self.machine.position(self.dispatcher.log.earliest_point, donor_port, self.snapshot_store.holdings())
        self.control.send(m.Parked(generation, position, checksums))

    def _spill(self, order: m.Spill) -> None:
        if self.attached and not self.progress.are_weights_in_flux:
            self.attached.spill(order)

    def _end_transfers(self) -> None:
        if self.attached:
            self.attached.end_transfers()
        self.replicator.close()

    def _rejoin(self, go: m.Go) -> None:
        self._end_transfers()
        self._identities.bind_replayed()
        self.job_store.rejoin()
        if not self.pool.reconnect(go.generation):
            self.machine.on_superseded()
            return
        self.dispatcher.clear_error()
        if self.attached:
            self.replicator.announce_server(self.attached.donor_port)
        if go.point != START and not self._await_connections():
            self._perform(self.machine.on_collective_failed())
            return
        self.replicator.resend(self.progress.committed)
        self._perform(self.machine.on_reconnected(go))

    def _await_connections(self) -> bool:
        if self._vote_group is None:
            return True
        # A survivor may have groups that the replacement will never make, so it insists only on ours.
        needed = self.pool.groups_of_setup() if self.machine.is_new_to_job else [self._vote_group]
        self._is_connecting = True
        error = self.pool.await_links(needed)
        self._is_connecting = False
        if error:
            self.dispatcher.fail(str(error).partition("\n")[0])
        return not self.pool.is_aborted


def _refuse_after_the_end(op: Op) -> None:
    if op.outputs:
        raise RuntimeError("a collective was called after the script had ended; call it before the script returns")
