"""Takes the collectives of the script's other threads through a recovery. `sequences.py` has the rules.

Such a thread waits while the job recovers, and then gets the true result. If no peer will ever make the collective,
because it was in the lost worker's backlog, it gets a placeholder, and the incident's record says so.

Only the script's thread can recover. If that is itself waiting for the other thread, a signal makes it do so.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import torch

from samestep import _accelerator as accelerator
from samestep._compat.handoffs import Way
from samestep._compat.internals import count_bytes
from samestep._worker.collectives.dispatcher import Dispatcher, Mode, await_stream
from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.notes import PeerNotes
from samestep._worker.collectives.ops import Op
from samestep._worker.collectives.origins import Handoff, OriginTracker
from samestep._worker.collectives.owner import OwnerWatch
from samestep._worker.collectives.sequences import SETUP, Origin, RankOffer, Tag, Terms, ThreadSequence, Turn
from samestep._worker.collectives.specs import GroupSpec

MOST_SAVED_BYTES = 64 << 20  # of one collective's inputs
UNMATCHED_AFTER_S = 20.0
_HOLDS_UP_RECOVERY_AFTER_S = 1.0
_POLL_S = 0.02
_MOST_PENDING = 256
_UNTAGGED_BEFORE_WARNING = 3  # the first may be a late part of the set-up
_OFFERS = "offers"
_UNTAGGED = (
    "a background thread makes collectives, but does not get its work from the script's thread, so a replacement's "
    "thread can't be lined up with its peers; give it its work through a queue.Queue or a ThreadPoolExecutor"
)


class Notices(Protocol):
    def warn(self, text: str) -> None: ...
    def report_inexact(self, text: str) -> None: ...
    def report_uncarried(self, text: str) -> None: ...


class Records(Protocol):
    def keep(self, op: Op, turn: str) -> None: ...
    def recall(self, op: Op, turn: str) -> bool: ...


@dataclass(eq=False)
class SequenceState:
    """A sequence, and how far it has got since the last recovery. Each number is a generation."""

    sequence: ThreadSequence
    spec: GroupSpec
    terms: Terms
    agreed_in: int | None = None
    asked_in: int | None = None
    matched_in: int | None = None  # a tagged turn has found its peers
    given_up_at: tuple[int, int] | None = None  # the progress of the script's thread
    starting: threading.Lock = field(default_factory=threading.Lock)


class ThreadCollectives:
    def __init__(
        self,
        dispatcher: Dispatcher,
        notes: PeerNotes,
        origins: OriginTracker,
        notices: Notices,
        records: Records,
        count_progress: Callable[[], int],
    ) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._notes = notes
        self._origins = origins
        self._notices = notices
        self._records = records
        self._owner = OwnerWatch(dispatcher, count_progress, self._recover_if_possible)
        self._changed = threading.Condition()
        self._states: dict[str, SequenceState] = {}
        self._turns: dict[Op, tuple[SequenceState, Turn, Handoff | None]] = {}
        self._resumed_in = self._pool.first_generation
        self._since: Origin | None = None if self._resumed_in is None else SETUP
        self._untagged_count = 0
        self._reported_in: int | None = None
        self._is_closed = False
        self._whole = threading.local()  # `generation`, in a thread whose collectives are all one turn

    def install(self) -> None:
        self._origins.install()
        self._owner.install()

    @property
    def _generation(self) -> int | None:
        """None while other threads must wait."""
        generation = self._resumed_in
        return generation if not self._pool.is_aborted and generation == self._pool.generation else None

    # In the other threads.

    def issue(self, op: Op) -> None:
        if self.is_in_whole_turn:
            self._run(op, self._whole.generation)
            return
        handoff = self._origins.of_this_thread()
        if handoff is None:
            self._note_untagged()
        size = count_bytes(op.inputs)
        op.mark_logged()
        op.save_inputs(as_copies=size <= MOST_SAVED_BYTES)
        with self._changed:
            state = self._state_of(op.spec, op.peer)
            origin = handoff.origin if handoff and (op.peer is not None or not op.is_p2p) else None
            turn = state.sequence.add(origin, op, size, is_repeatable=size <= MOST_SAVED_BYTES)
            self._turns[op] = state, turn, handoff
        try:
            self._await_start(state, turn)
        except BaseException:
            self._forget(op)
            raise
        oldest = state.sequence.pending[0].op if len(state.sequence.pending) > _MOST_PENDING else None
        if oldest and oldest.has_completed():  # a thread need not wait for what it issues
            self.wait(oldest)

    def has(self, op: Op) -> bool:
        return op in self._turns or self.is_in_whole_turn

    def wait(self, op: Op) -> None:
        if self.is_in_whole_turn:
            if not self._succeeds(op):
                raise Aborted
            op.finish()
            return
        state, turn, handoff = self._turns[op]
        try:
            while not (turn.is_lost or (self._succeeds(op) and self._finish(state, turn))):
                self._await_start(state, turn)
            if turn.is_lost:
                self._stand_in(op, turn, handoff)
            elif turn.tag and turn.tag.origin == self._origins.here():  # the script's thread may be waiting for it
                self._records.keep(op, _name_of(turn.tag))
        finally:
            self._forget(op)

    def _forget(self, op: Op) -> None:
        with self._changed:
            state, turn, _ = self._turns.pop(op)
            if turn in state.sequence.pending:
                state.sequence.withdraw(turn)
        op.finish()

    @property
    def is_in_whole_turn(self) -> bool:
        return getattr(self._whole, "generation", None) is not None

    def run_whole(self, spec: GroupSpec, work: Callable[[], None]) -> bool:
        """Runs many collectives as one turn, which begins again after a failure if every member can do that.

        Returns False if it is void, or if some member has finished it. Raises Aborted if it is left unfinished.
        """
        handoff = self._origins.of_this_thread()
        with self._changed:
            state = self._state_of(spec, "whole")
            turn = state.sequence.add(handoff.origin if handoff else None, None)
        has_ended = False
        try:
            while self._await_start(state, turn):
                self._whole.generation = turn.started_in
                with suppress(Aborted):
                    work()
                    has_ended = True
                    if self._finish(state, turn):
                        return True
        finally:
            self._whole.generation = None
            with self._changed:
                if turn in state.sequence.pending:
                    state.sequence.lose(turn)
        was_replayed = turn.tag and (self._since is None or turn.tag.origin < self._since)
        if has_ended or was_replayed or self._is_void(turn) or (turn.tag and state.terms.was_finished(turn.tag)):
            return False
        raise Aborted

    def ask_peers(self, spec: GroupSpec, ask: Callable[[], None]) -> None:
        with self._changed:
            state = self._state_of(spec, "question")
            turn = state.sequence.add(None, None)
        while self._await_start(state, turn):
            with suppress(Aborted):
                ask()
                self._finish(state, turn)
            if turn not in state.sequence.pending:
                return

    def _state_of(self, spec: GroupSpec, part: int | str | None) -> SequenceState:
        """`part` is a peer for sends and receives, which have a sequence for each pair of ranks."""
        ranks = spec.ranks
        if isinstance(part, int):
            ranks = tuple(sorted({ranks[spec.rank], ranks[part]}))
        name = f"{spec.identity} {ranks if isinstance(part, int) else part or ''}"
        if name not in self._states:
            self._states = {
                name: state
                for name, state in self._states.items()
                if state.sequence.pending or self._pool.holds(state.spec)
            }
            self._states[name] = SequenceState(
                ThreadSequence(name, ranks), spec, Terms(name), agreed_in=self._pool.first_generation
            )
        return self._states[name]

    def _is_void(self, turn: Turn) -> bool:
        return turn.tag is not None and self._origins.is_void(turn.tag.origin)

    def _await_start(self, state: SequenceState, turn: Turn) -> bool:
        """Returns whether the turn is under way in the present generation. If not, it is lost."""
        while True:
            with self._changed:
                generation = self._generation
                if self._is_closed:
                    raise RuntimeError("a thread made a collective after the script had ended; join the thread first")
                if not turn.is_lost and self._is_void(turn):
                    state.sequence.withdraw(turn)
                if not turn.is_lost and state.given_up_at == self._owner.progress:
                    state.sequence.lose(turn)
                if turn.is_lost or (generation is not None and turn.started_in == generation):
                    return not turn.is_lost
                is_agreed = generation is not None and self._is_agreed(state, generation)
                must_recover = threading.current_thread() is self._dispatcher.owner and generation is None
                if not (is_agreed or must_recover):
                    self._changed.wait(_POLL_S)
            if is_agreed:
                self._start_pending(state, generation or 0)
            elif must_recover and not self._recover_if_possible():  # it was given the other thread's Work
                self._give_up([state])

    def _start_pending(self, state: SequenceState, generation: int) -> None:
        with state.starting:
            for turn in list(state.sequence.pending):
                with self._changed:
                    if turn.is_lost or turn.started_in == generation or self._generation != generation:
                        continue
                    if self._is_void(turn):
                        state.sequence.withdraw(turn)
                    elif turn.tag and not (state.spec.identity and state.terms.allow(turn.tag, turn.op is not None)):
                        state.sequence.lose(turn)
                    was_started = turn.started_in is not None
                    turn.started_in = generation
                if turn.op and not turn.is_lost:
                    if was_started:
                        self._succeeds(turn.op)  # so that it writes no more
                        turn.op.restore_inputs()
                    with suppress(Aborted):
                        self._run(turn.op, generation)

    def _run(self, op: Op, generation: int) -> None:
        op.invalidate()
        try:
            if self._generation != generation:
                raise Aborted
            if op.is_nccl:
                op.send_through(self._pool.nccl_carrier(op.spec, op.device, op.peer))
            link = self._pool.link_for(op)
            if link.generation != generation:
                raise Aborted
            op.run(link)
        except RuntimeError as error:
            if self._generation == generation and not self._dispatcher.is_link_failure(error):
                raise
            raise Aborted from None

    def _succeeds(self, op: Op) -> bool:
        try:
            op.wait_native()
            if op.is_nccl and op.is_valid:
                await_stream(op)
        except RuntimeError as error:
            op.invalidate()
            if not (op.link.aborted.is_set() or self._dispatcher.is_link_failure(error)):
                raise
        return op.is_valid and not op.link.aborted.is_set()

    def _finish(self, state: SequenceState, turn: Turn) -> bool:
        """A result that comes after an abort does not count: the rank's offer may have said that it lacks it."""
        with self._changed:
            if turn.is_lost or turn.started_in != self._generation:
                return False
            state.sequence.finish(turn)
            if turn.tag:
                state.matched_in = turn.started_in
            return True

    def _stand_in(self, op: Op, turn: Turn, handoff: Handoff | None) -> None:
        self._succeeds(op)
        op.undo()
        if turn.tag and self._records.recall(op, "" if self._is_void(turn) else _name_of(turn.tag)):
            return
        op.fill_placeholders()
        if self._is_void(turn):
            if handoff and handoff.is_in_protected and handoff.way is Way.TASK:  # which may write files with it
                raise RuntimeError("samestep is replacing a rank, and will run this protected function again")
        elif op.outputs and self._reported_in != self._pool.newest_generation:
            self._reported_in = self._pool.newest_generation
            self._notices.report_inexact(
                f"the thread {threading.current_thread().name!r} got a placeholder as the result of {op.name}, "
                "which not all ranks' threads could make after the failure; that matters only if training uses it"
            )

    def _note_untagged(self) -> None:
        self._untagged_count += 1
        if self._pool.first_generation is None:
            if self._untagged_count == 1:
                self._notices.report_inexact(_UNTAGGED)
        elif self._untagged_count == _UNTAGGED_BEFORE_WARNING:
            self._notices.report_uncarried(_UNTAGGED)

    # Agreeing with the peers after a recovery.

    def _is_agreed(self, state: SequenceState, generation: int) -> bool:
        if generation not in (state.agreed_in, state.asked_in):
            state.asked_in = generation
            _in_background(lambda: self._agree(state, generation))
        return state.agreed_in == generation

    def read_offers(self, generation: int, ranks: Iterable[int]) -> tuple[RankOffer, ...]:
        notes = self._notes.read(generation, _OFFERS, list(ranks))
        return tuple(msgspec.msgpack.decode(note, type=RankOffer) for note in dict.fromkeys(notes))

    def _agree(self, state: SequenceState, generation: int) -> None:
        """What has already finished here runs again on scratch tensors, for the peers' sake."""
        terms = Terms(state.sequence.name, self.read_offers(generation, state.sequence.ranks))
        with self._changed:
            turns = [turn for turn in state.sequence.to_repeat(terms) if not self._is_void(turn)]
        ops = [turn.op for turn in turns if turn.op]
        if any(op.is_cuda for op in ops):
            # On the script's stream they could be behind a later collective, which peers join only after these.
            accelerator.use_in_this_thread(torch.Stream(accelerator.device()))
        copies = [op.on_scratch_tensors() for op in ops]
        with state.starting:
            for copy in copies:
                self._run(copy, generation)
        with self._changed:
            if self._generation == generation:
                state.terms = terms
                state.agreed_in = generation
                self._changed.notify_all()
        for copy in copies:
            self._succeeds(copy)

    # In the script's thread.

    def resume(self, repeated: Iterable[Op]) -> None:
        """At the end of a recovery. `repeated` has what the script's thread has issued again."""
        generation = self._pool.generation
        shared = {op.spec for op in repeated}
        with self._changed:
            self._origins.note_recovery(generation)
            is_survivor = self._since is not None
            self._since = self._since or self._origins.here()
            for state in self._states.values():
                if state.spec in shared:  # the two threads' repeats would come in no certain order
                    state.sequence.forget_log()
            sequences = {name: state.sequence.offer() for name, state in self._states.items()}
            note = msgspec.msgpack.encode(RankOffer(is_survivor, self._since, self._origins.replayed, sequences))
            _in_background(lambda: self._notes.post(generation, {_OFFERS: note}))
            self._resumed_in = generation
            for state in self._states.values():
                self._is_agreed(state, generation)

    def close(self) -> None:
        self._is_closed = True

    def _can_recover(self) -> bool:
        return self._dispatcher.mode is Mode.LOGGED and self._pool.is_aborted and self._since is not None

    def _recover_if_possible(self) -> bool:
        can_recover = self._can_recover() and not self._is_closed
        if can_recover:
            self._dispatcher.recover()
        return can_recover

    # In the control thread.

    def on_heartbeat(self) -> None:
        """Ends a wait of the script's thread for a thread that is waiting too."""
        states = [state for state in list(self._states.values()) if state.sequence.pending]
        generation = self._generation
        if generation is not None:
            is_in_line = generation == self._pool.first_generation
            states = [state for state in states if not is_in_line and _may_be_unmatched(state, generation)]
        if not states:
            self._owner.reset()
        elif (blocked_s := self._owner.blocked_s()) is None:
            pass
        elif generation is not None:
            if blocked_s > UNMATCHED_AFTER_S:
                self._give_up(states)
                self._dispatcher.fail("the script waits for a thread whose collective no peer makes")
        elif self._can_recover() and self._owner.can_interrupt:
            self._owner.interrupt()
        elif blocked_s > _HOLDS_UP_RECOVERY_AFTER_S:
            self._give_up(states)

    def _give_up(self, states: list[SequenceState]) -> None:
        """Also on what those threads issue next, for as long as the script's thread waits."""
        with self._changed:
            for state in states:
                state.given_up_at = self._owner.progress
                for turn in list(state.sequence.pending):
                    state.sequence.lose(turn)


def _name_of(tag: Tag) -> str:
    """Checkpoints hold it."""
    return f"{tag.origin.calls}.{tag.origin.part}.{tag.number}"


def _may_be_unmatched(state: SequenceState, generation: int) -> bool:
    """A save is left alone, since it may be slow."""
    return state.matched_in != generation and any(turn.op for turn in state.sequence.pending.copy())


def _in_background(work: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(Aborted):  # the next recovery does it again
            work()

    threading.Thread(target=run, name="samestep-offers", daemon=True).start()
