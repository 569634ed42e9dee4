"""The iterator that `job.iterate` returns."""

import dis
import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, Self

from samestep._protocol.errors import SamestepError
from samestep._snapshots.replay_log import Advanced, Ended, Fetched, Moment, RecordedResult
from samestep._snapshots.serialization import deserialize, serialize, try_serialize
from samestep._worker.collectives.ops import Op
from samestep._worker.recorded_results import GAP_BYTES, Answers
from samestep._worker.session import Session
from samestep._worker.state import rng, variables
from samestep._worker.state.sources import Source, describe_item, length_of

_VARIABLE_BYTES = 1 << 20
_GET_ITER = dis.opmap["GET_ITER"]
_checked_sites: set[str] = set()


class Loop:
    def __init__(self, session: Session, iterable: Iterable[Any], caller: FrameType) -> None:
        self._session, self._iterable = session, iterable
        self._code: CodeType = caller.f_code
        self._site = caller.f_code.co_name  # not the line: a run may resume after its script has been repaired
        self._line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self._source = Source(iterable, self._line)
        self._plain: Iterator[Any] | None = None
        self._number: int | None = None
        self._is_in_for = self._has_ended = False
        self._variables_before: dict[str, Any] = {}
        self._fetched: list[Fetched] = []

    def __len__(self) -> int:
        if (length := length_of(self._iterable)) is None:
            raise TypeError("the iterable given to job.iterate() has no length")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        caller = sys._getframe(1)
        self._is_in_for = caller.f_code.co_code[caller.f_lasti] == _GET_ITER
        return self

    def __next__(self) -> Any:
        session = self._session
        if self._has_ended:
            raise StopIteration
        if self._number is None:
            if self._plain is None and session.passes_through:
                self._plain = iter(self._iterable)
            if self._plain is not None:
                return next(self._plain)
            self._refuse_enumerate()
            session.leave_setup()
            if frame := self._frame():
                # The objects and not their ids, which are used again; but no large one, which this would keep alive.
                self._variables_before = {n: v for n, v in frame.f_locals.items() if variables.Carried().take_whole(v)}
        elif session.passes_through:
            raise SamestepError(
                f"the loop from job.iterate() at {self._line} was advanced inside a marked function or another "
                "thread, where a redo would lose items; take them out first, and pass them as arguments"
            )
        return self._replay() if session.is_replaying else self._advance()

    def __del__(self) -> None:
        # A `break` drops the last reference at once.
        if self._number is not None and not self._has_ended and not sys.is_finalizing():
            session = self._session
            if not (session.passes_through or session.is_replaying):
                self._source.leave_unfinished()
                self._end()

    def _advance(self) -> Any:
        session, source = self._session, self._source
        session.close_gap()
        if self._number is None:
            self._number = session.progress.counters.loops = session.progress.counters.loops + 1
            self._start, _ = session.capture()
            self._opened = source.open()
        event = Advanced(self._number, self._site, source.index)
        if session.replay_log.begin_iteration(self._number):
            event.moment, _ = session.capture()
            event.start, event.source, event.place = self._start, self._opened, source.place()
            event.fetched = self._fetched
            if source.index:  # the loop may end here, and the code after it may use its last loss
                event.variables = self._take_variables()
        session.replay_log.events.append(event)
        if event.moment and session.dispatcher.is_quiet_since(session.progress.at):
            session.writer.pass_loop_head(event)
        return self._fetch(event)

    def _fetch(self, event: Advanced) -> Any:
        recorder = self._session.client.recorder
        random_states, recorded = self._random_states(), recorder.count()
        try:
            item = self._source.take()
        except StopIteration:
            self._session.progress.ran_out = True
            self._end()
            raise
        self._note_fetch(random_states, recorder.since(recorded))
        event.item = describe_item(item)
        self._session.replay_log.amend(event)
        return item

    def _random_states(self) -> bytes:
        return serialize(rng.capture()) if self._source.may_look_ahead else b""

    def _note_fetch(self, random_states: bytes, replies: list[RecordedResult]) -> None:
        if random_states:  # those of the first fetch are in the loop's start
            first = self._fetched[0] if self._fetched else Fetched(b"", replies)
            self._fetched = [first, Fetched(random_states, replies)]

    def _end(self) -> None:
        """A replacement skips a loop that has ended, so it is given the small variables that the loop set."""
        assert self._number is not None
        session, self._has_ended = self._session, True
        session.client.recorder.restart(GAP_BYTES)
        if session.replay_log.forget(self._number):  # if not, it went with another loop, as the second in a zip() does
            session.replay_log.events.append(Ended(self._site, session.capture()[0], self._take_variables()))

    def _take_variables(self) -> bytes | None:
        carried = variables.Carried()
        if frame := self._frame():
            rebound = {n: v for n, v in frame.f_locals.items() if self._variables_before.get(n, self) is not v}
            carried.frames = [{name: tree for name, value in rebound.items() if (tree := carried.take_whole(value))}]
        return try_serialize(vars(carried), _VARIABLE_BYTES)

    def _put_variables(self, frozen: bytes | None, only_unbound: bool) -> None:
        if frozen and (frame := self._frame()):
            carried, bound = variables.Carried(**deserialize(frozen)), frame.f_locals if only_unbound else {}
            carried.frames = [{name: trees[name] for name in trees.keys() - bound.keys()} for trees in carried.frames]
            variables.put([frame], carried)

    def _replay(self) -> Any:
        session = self._session
        assert session.replacement
        event = session.replacement.replay_loop(self._site, self._line)
        if isinstance(event, Ended):
            self._has_ended = True
            session.restore(event.moment)
            self._put_variables(event.variables, only_unbound=False)
            raise StopIteration
        self._number = event.loop
        self._put_variables(event.variables, only_unbound=True)
        if event.start and event.moment:
            self._seek(event, event.start)
            session.restore(event.moment)
        if session.replacement.join_if_last(event):
            return self._fetch(event)
        while self._source.index < event.index:
            self._source.take_again("")
        self._note_fetch(self._random_states(), session.replacement.replies_of_gap)
        return self._source.take_again(event.item)

    def _seek(self, event: Advanced, start: Moment) -> None:
        dispatcher = self._session.dispatcher
        self._start, self._opened = start, event.source
        self._session.restore(start)  # iter(loader) draws its seeds from the generators as they stood then
        answer, dispatcher.answer = dispatcher.answer, Op.fake
        self._fetched = event.fetched

        def prepare_fetch(left: int) -> None:
            # The collectives of the fetches in between were not kept. The first one's have the right form.
            dispatcher.answer = Answers(event.fetched[left == 1].replies)
            if left == 1:
                rng.restore(deserialize(event.fetched[1].random_states))

        self._source.seek(event.source, event.index, event.place, prepare_fetch if event.fetched else None)
        dispatcher.answer = answer

    def _frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._code:
            frame = frame.f_back
        return frame

    def _refuse_enumerate(self) -> None:
        if self._is_in_for or self._line in _checked_sites:
            return
        _checked_sites.add(self._line)
        if any(type(holder) is enumerate for holder in gc.get_referrers(self)):
            raise SamestepError(
                f"enumerate(job.iterate(...)) at {self._line} would count from 0 again on a replacement; write "
                "job.iterate(enumerate(...)) instead"
            )
