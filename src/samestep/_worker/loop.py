"""The iterator that `job.iterate` returns."""

import dis
import gc
import inspect
import sys
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, Self

import torch
from msgspec import structs

from samestep._protocol.errors import SamestepError
from samestep._snapshots.device_reads import DeviceReads
from samestep._snapshots.replay_log import Advanced, Ended, Fetched, RankState, RecordedResult, decode_advanced, encode
from samestep._snapshots.serialization import deserialize, serialize_if_plain, try_serialize_later
from samestep._worker.collectives.ops import Op
from samestep._worker.recorded_results import GAP_BYTES, ResultPlayer
from samestep._worker.replacement import Replacement
from samestep._worker.session import Session
from samestep._worker.state import items, iterators, rng, variables
from samestep._worker.state.sources import Source, describe_item, length_of
from samestep._worker.state.unattached import bytecode, changes
from samestep._worker.state.unattached.scopes import OpenLoop, Scopes
from samestep._worker.while_loops import CallSite, find_call_site

_VARIABLE_BYTES = 1 << 20
_GET_ITER = dis.opmap["GET_ITER"]
_FOLLOWED_NEXT = iterators.Followed.__next__.__code__
_checked_sites: set[str] = set()


class Loop:
    """Notes each iteration in the replay log. In a replacement it jumps to the lost worker's iteration instead.

    The log keeps only the current iteration, so its size does not grow with the job. What the skipped iterations did
    comes back with the rank's state. Of the variables that only the code after the loop reads, the small ones do.
    """

    def __init__(self, session: Session, iterable: Iterable[Any], caller: FrameType, site: str = "") -> None:
        self._session = session
        self._attached = session.attached
        self._driver = session.driver
        self._iterable = iterable
        self._code: CodeType = caller.f_code
        self._site = site or caller.f_code.co_name  # not the line: a run may resume after its script has been edited
        self._line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self._source = Source(iterable, self._line)
        self._plain: Iterator[Any] | None = None
        self._followed: iterators.Followed | None = None
        self._number: int | None = None
        self._is_in_for = False
        self._is_from_a_call = session.passes_through
        self._has_ended = False
        self._has_large = False
        self._is_counting = isinstance(iterable, range)
        self._variables_before: dict[str, Any] = {}
        self._fetched: list[Fetched] = []
        self._last_event: Advanced | None = None
        self._scope: tuple[Scopes, OpenLoop] | None = None
        self._call_site = CallSite((), [])  # for the `while` loops around this one
        changes.in_loops.add(id(iterable))

    def __len__(self) -> int:
        length = length_of(self._iterable)
        if length is None:
            raise TypeError("the iterable given to job.iterate() has no length")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        caller = sys._getframe(1)
        self._is_in_for = caller.f_code.co_code[caller.f_lasti] == _GET_ITER
        return self

    def follow_for_steps(self) -> iterators.Followed:
        """At the end of set-up. If a marked function takes the first item, this is an iterator like any other."""
        self._followed = self._followed or iterators.follow(self._plain or iterators.lazily(self._iterable))
        self._plain = self._plain and self._followed
        return self._followed

    def __next__(self) -> Any:
        session = self._session
        if self._has_ended:
            raise StopIteration
        if self._number is None:
            has_been_followed = self._followed is not None and self._followed.has_begun
            if self._plain is None and (session.passes_through or has_been_followed):
                self._plain = self._followed or iter(self._iterable)
                self._name_if_unfollowed()
            if self._plain is not None:
                return next(self._plain)
            self._refuse_enumerate()
            session.leave_setup()
            self._open_scope()
            # The objects and not their ids, which are used again; but no large one, which this would keep alive.
            self._variables_before = {name: value for name, value in self._locals() if variables.is_small(value)}
        elif session.passes_through:
            raise SamestepError(
                f"the loop from job.iterate() at {self._line} was advanced inside a marked function or another "
                "thread, where a redo would lose items; take them out first, and pass them as arguments"
            )
        self._note_enclosing_iterators()
        self._driver.on_loop_head()
        if session.replacement and self._driver.machine.is_catching_up:
            return self._replay(session.replacement)
        return self._advance()

    def __del__(self) -> None:
        # A `break` drops the last reference at once.
        if sys.is_finalizing():
            return
        is_open = self._number is not None and not self._has_ended
        if is_open and not (self._session.passes_through or self._driver.machine.is_catching_up):
            self._source.leave_unfinished()
            self._end()
        self._close_scope()
        changes.in_loops.discard(id(self._iterable))

    def _name_if_unfollowed(self) -> None:
        if self._session.running_call and not (self._followed or self._is_from_a_call):
            self._driver.control.report_uncarried(
                f"the loop from job.iterate() at {self._line} is advanced inside a marked function, where its place "
                "is not kept; take the items out first, and pass them as arguments"
            )

    def _open_scope(self) -> None:
        unattached = self._attached.registry.unattached
        assert unattached
        frame = self._frame()
        head = self._code, frame.f_lasti if frame else 0
        if self._is_in_for and not self._code.co_flags & inspect.CO_GENERATOR:
            outer = unattached.scopes.innermost_loop
            self._call_site = find_call_site(outer.head if outer else None, own_head=head)
        self._scope = unattached.scopes, unattached.scopes.open_loop(head)

    def _note_exit(self) -> None:
        assert self._scope
        self._scope[0].note_exit(self._scope[1])

    def _close_scope(self) -> None:
        if self._scope:
            self._scope[0].close_loop(self._scope[1])

    def _note_enclosing_iterators(self) -> None:
        unattached = self._attached.registry.unattached
        frame: FrameType | None = sys._getframe(1)
        while frame and unattached:
            if frame.f_code is _FOLLOWED_NEXT:
                unattached.leave_alone(frame.f_locals["self"])
            frame = frame.f_back

    def _advance(self) -> Any:
        attached = self._attached
        source = self._source
        attached.log_results()
        if self._number is None:
            self._number = attached.progress.begin_loop()
            self._start, _ = attached.capture()
            self._opened = source.open()
        if attached.replay_log.begin_iteration(self._number):
            event = self._describe_iteration(self._number)
        else:
            event = Advanced(self._number, self._site, source.index)
        attached.replay_log.append(event)
        # A snapshot at a loop's head has no large tensors.
        is_whole = event.moment and not self._has_large and not self._ends_with_large_variables()
        if is_whole and self._driver.dispatcher.log.is_empty_since(attached.progress.at):
            event.previous = self._previous_of(event)
            attached.writer.save_loop_head(event)
            event.previous = None
        return self._fetch(event)

    def _ends_with_large_variables(self) -> bool:
        """If the code after the loop reads any, a replacement must repeat the last iteration to have them."""
        if not self._scope or self._source.index != length_of(self._iterable):
            return False
        read = bytecode.live_after_loop(*self._scope[1].head)
        unattached = self._attached.registry.unattached
        found = [value for name, value in self._locals() if name in read and isinstance(value, torch.Tensor)]
        return any(not (variables.is_small(value) or (unattached and value in unattached.baseline)) for value in found)

    def _previous_of(self, event: Advanced) -> bytes | None:
        last = self._last_event
        if last and last.moment and last.index == event.index - 1 and last.item_fingerprint is not None:
            return encode(structs.replace(last, start=None, source=b"", variables=None))
        return None

    def _describe_iteration(self, number: int) -> Advanced:
        """With all that a replacement needs to begin here."""
        # The loop may end here, and the code after it may use its last loss.
        moment, stored_variables = self._capture(with_variables=self._source.index > 0)
        return Advanced(
            number,
            self._site,
            self._source.index,
            moment=moment,
            start=self._start,
            source=self._opened,
            place=self._source.place(),
            variables=stored_variables,
            fetched=self._fetched,
        )

    def _fetch(self, event: Advanced) -> Any:
        recorder = self._driver.recorder
        random_states = self._random_states()
        recorded_before = recorder.count()
        try:
            item = self._source.take()
        except StopIteration:
            self._attached.progress.run_out()
            self._end()
            raise
        self._note_fetch(random_states, recorder.since(recorded_before))
        self._attached.replay_log.note_item(
            event, describe_item(item), None if self._is_counting else items.fingerprint(item)
        )
        self._last_event = event
        return item

    def _random_states(self) -> bytes:
        return (serialize_if_plain(rng.capture()) or b"") if self._source.may_look_ahead else b""

    def _note_fetch(self, random_states: bytes, results: list[RecordedResult]) -> None:
        if random_states:  # those of the first fetch are in the loop's start
            first = self._fetched[0] if self._fetched else Fetched(b"", results)
            self._fetched = [first, Fetched(random_states, results)]

    def _end(self) -> None:
        """A replacement skips a loop that has ended, so it is given the small variables that the loop set."""
        assert self._number is not None
        self._has_ended = True
        self._driver.recorder.restart(GAP_BYTES)
        self._note_exit()
        replay_log = self._attached.replay_log
        if replay_log.forget(self._number):  # if not, it went with another loop, as the second in a zip() does
            event = Ended(self._site, *self._capture(with_variables=True))
            replay_log.append(event)
            self._session.while_loops.note_loop_end(event, self._call_site)
            self._session.while_loops.shorten_log_to(event)
        self._close_scope()

    def _frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not self._code:
            frame = frame.f_back
        return frame

    def _locals(self) -> Iterable[tuple[str, Any]]:
        frame = self._frame()
        return frame.f_locals.items() if frame else ()

    def _capture(self, with_variables: bool) -> tuple[RankState, bytes | None]:
        """The rank's state, and the small variables that the loop has bound."""
        reads = DeviceReads()
        stored = None
        if with_variables:
            before = self._variables_before
            rebound = {name: value for name, value in self._locals() if before.get(name, self) is not value}
            stored = try_serialize_later(variables.take_whole(rebound).as_stored(), reads, _VARIABLE_BYTES)
        moment, small = self._attached.capture(reads)
        self._has_large = bool(small.large)
        return moment, stored() if stored else None

    def _put_variables(self, stored: bytes | None, kept: Container[str] = ()) -> None:
        frame = self._frame()
        if stored and frame:
            variables.put([frame], variables.Carried.from_stored(stored), kept)

    def _replay(self, replacement: Replacement) -> Any:
        event = replacement.next_loop_event(self._site, self._line)
        if isinstance(event, Ended):
            self._has_ended = True
            self._session.while_loops.note_loop_end(event, self._call_site)
            self._put_variables(event.variables)
            self._attached.restore(event.moment)
            self._note_exit()
            self._close_scope()
            raise StopIteration
        assert self._scope
        self._number = event.loop
        self._put_variables(event.variables, kept=self._scope[0].needed_in(self._code))
        if event.start and event.moment:
            if event.previous:
                self._compare_previous(replacement, event, decode_advanced(event.previous))
            else:
                self._seek(event, event.start)
            self._attached.restore(event.moment)
        if replacement.join_if_last(event):
            return self._fetch(event)
        while self._source.index < event.index:
            self._source.take_again("")
        self._note_fetch(self._random_states(), replacement.next_results)
        self._last_event = event
        return self._take_again(replacement, event)

    def _take_again(self, replacement: Replacement, event: Advanced) -> Any:
        item = self._source.take_again(event.item)
        if event.item_fingerprint not in (None, items.fingerprint(item)):
            replacement.report_other_data(f"the loop at {self._line} gave another item than it gave the lost worker")
        return item

    def _compare_previous(self, replacement: Replacement, event: Advanced, previous: Advanced) -> None:
        """The worker died before it had this iteration's item, so the one before stands in for it."""
        assert event.start and previous.moment
        self._seek(structs.replace(previous, source=event.source), event.start)
        self._attached.restore(previous.moment)
        with self._driver.dispatcher.offline(ResultPlayer(event.fetched[-1].replies if event.fetched else [])):
            self._take_again(replacement, previous)
        self._fetched = event.fetched
        event.previous = None

    def _seek(self, event: Advanced, start: RankState) -> None:
        dispatcher = self._driver.dispatcher
        self._start = start
        self._opened = event.source
        self._fetched = event.fetched
        self._attached.restore(start)  # iter(loader) draws its seeds from the generators as they stood then

        def prepare_fetch(left: int) -> None:
            # The collectives of the fetches in between were not kept. The first one's have the right form.
            first, last = event.fetched
            dispatcher.go_offline(ResultPlayer((last if left == 1 else first).replies))
            if left == 1:
                rng.restore(deserialize(last.random_states))

        with dispatcher.offline(Op.fill_placeholders):
            self._source.seek(event.source, event.index, event.place, prepare_fetch if event.fetched else None)

    def _refuse_enumerate(self) -> None:
        if self._is_in_for or self._line in _checked_sites:
            return
        _checked_sites.add(self._line)
        if any(type(holder) is enumerate for holder in gc.get_referrers(self)):
            raise SamestepError(
                f"enumerate(job.iterate(...)) at {self._line} would count from 0 again on a replacement; write "
                "job.iterate(enumerate(...)) instead"
            )
