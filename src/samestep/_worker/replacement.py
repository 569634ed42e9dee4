"""Takes a new process from the script's first loop to the place where the lost rank was.

It rehearses, learns the point to go on from, and copies the weights. Then it walks the lost rank's replay log: loops jump to
their current iteration, and marked calls and collectives give what they gave before. At the replay log's end it joins.
"""

import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import Phase, Policy
from samestep._snapshots import replay_log, tensors
from samestep._snapshots.replay_log import Advanced, Called, Committing, Ended, Entered, Event, RecordedResult, Returned
from samestep._snapshots.serialization import deserialize
from samestep._snapshots.slots import Corrupt, Shelf
from samestep._worker.call import Call
from samestep._worker.collectives.dispatcher import Mode
from samestep._worker.collectives.ops import Op
from samestep._worker.recorded_results import GAP_BYTES, Answers
from samestep._worker.restoring import Restorer
from samestep._worker.state.bulk import Unit
from samestep._worker.tail import Tail

if TYPE_CHECKING:
    from samestep._worker.session import Session

_PAUSE_AFTER_FAILURE_S = 0.1


class Replacement:
    def __init__(self, session: "Session") -> None:
        self.session, self.client, self.registry = session, session.client, session.registry
        self._ahead: deque[Event] = deque()
        self._shared_at_takeover: dict[str, int] | None = None
        self._has_warned = False

    def prepare(self) -> None:
        session, snapshot_store = self.session, self.client.snapshot_store
        session.warm_up.run_early(snapshot_store.holdings().committed)
        session.control.send(m.Prepared())
        self._resume = self._await_resume()
        session.warm_up.run_early(self._resume.committed)
        found = snapshot_store.find_snapshot(self._resume.point)
        assert found, "the coordinator chose a point that the snapshot store does not hold"
        snapshot, label = found
        events = replay_log.read_snapshot(snapshot.body())
        self._last = events[-1]
        self._moment = replay_log.last_moment(events)
        self._ahead = deque(events)
        session.replay_log.events = events if isinstance(self._last, Returned | Advanced) else events[:-1]
        needed = [snapshot_store.slots[index] for index, _ in label.slots]
        shelf = Shelf((slot, filled) for slot in needed if (filled := slot.label()))
        self.restorer = Restorer(self.client.runtime.secret, label, shelf)
        # Already now, since the loops' heads may read the state or save it.
        here, _ = session.capture()
        self.registry.restore(self._moment.own, shelf.refill)
        self._install()
        session.restore(here)
        self._answer_next_gap()

    def _await_resume(self) -> m.Resume:
        while not isinstance(order := self.session.control.next_order(), m.Resume):
            pass
        return order

    def _install(self) -> None:
        while True:
            try:
                self._installed = self.restorer.install(self.registry.units, self._resume)
                break
            except Corrupt as error:
                self.client.resign(str(error))
            except OSError as error:
                # If the donor has died, the coordinator names others. If its link was down, the same again.
                time.sleep(_PAUSE_AFTER_FAILURE_S)
                self.session.control.send(m.CollectiveFailed(self._resume.generation, f"a donor failed: {error}"))
                self._resume = self._await_resume()

    def _checksums(self, units: Iterable[Unit]) -> dict[str, int]:
        return {entry.name: tensors.digest([entry.tensor]) for entry in self.registry.entries(units)}

    def _answer_next_gap(self) -> None:
        replies: list[RecordedResult] = []
        while self._ahead and isinstance(event := self._ahead[0], RecordedResult):
            replies.append(event)
            self._ahead.popleft()
        self.replies_of_gap = replies
        self.session.dispatcher.answer = Answers(replies, self.client.remark_inexact)

    def _next_event(self) -> Event:
        event = self._ahead.popleft()
        self._answer_next_gap()
        self.session.progress.ticks += 1
        return event

    def _astray(self, here: str, event: Event) -> SamestepError:
        there = f"called {event.function}()" if isinstance(event, Called) else "was in another loop"
        return SamestepError(
            f"the script no longer matches the job: its replacement {here} where the lost worker {there}. "
            "Make its loops and branches depend only on attached state and on what job.iterate() yields."
        )

    def replay_loop(self, site: str, line: str) -> Advanced | Ended:
        event = self._next_event()
        if not isinstance(event, Advanced | Ended) or event.site != site:
            raise self._astray(f"reached the loop at {line}", event)
        return event

    def replay_call(self, call: Call) -> Any:
        session, event = self.session, self._next_event()
        if not isinstance(event, Called) or event.function != call.marked.name:
            raise self._astray(f"called {call.marked.name}()", event)
        if event.fingerprint != call.arguments.fingerprint and not self._has_warned:
            self._has_warned = True
            self.client.remark_inexact(
                f"{event.function}() got other arguments than the lost worker did: they depend on something that is "
                "neither attached nor yielded by job.iterate()"
            )
        if isinstance(event, Entered):
            session.adopt(event.moment)
            session.warm_up.catch_up(call)
            self.take_over()
            self.join()
            return call.run(is_resumed=True)
        if isinstance(event, Committing):
            session.adopt(event.moment)
            session.warm_up.catch_up(call)
            return Tail(self, call, event).run()
        assert isinstance(event, Returned)
        if not self.join_if_last(event):
            session.restore(event.moment)
        return self.result_of(event)

    def join_if_last(self, event: Event) -> bool:
        if event is self._last:
            self.take_over()
            self.join()
        return event is self._last

    def result_of(self, event: Returned) -> Any:
        if event.result is None or not event.is_exact:
            self.client.remark_inexact(
                f"the result of {event.function}() was too large to keep, or could not be pickled, so it is made up"
            )
        result = deserialize(event.result, self.session.warm_up.resolve) if event.result else None
        if event.raised:
            raise result or RuntimeError(f"{event.function}() raised here in the lost worker")
        return result

    def take_over(self) -> None:
        """Makes the state exactly the lost rank's, whatever the walk did to it."""
        session, progress, point = self.session, self.session.progress, self._resume.point
        self.registry.wrappers.reshard()
        if self._checksums(self.registry.units.values()) != self._installed:
            self._install()
        self.registry.restore_all(self._moment.own, self.restorer.shelf, {})
        session.adopt(self._moment)
        progress.policy = Policy(self.restorer.label.policy)
        session.dispatcher.forget()
        for reached in self.restorer.label.points:
            progress.at = reached
            session.dispatcher.reach(reached)
        if point.phase != Phase.ENTRY and self._shared():
            self._shared_at_takeover = {e.name: self._installed[e.name] for e in self.registry.entries(self._shared())}

    def _shared(self) -> list[Unit]:
        return [unit for unit in self.restorer.replica_held(self.registry.units) if not unit.is_zero]

    def join(self) -> None:
        session, restorer = self.session, self.restorer
        session.dispatcher.mode, session.dispatcher.answer = Mode.LOGGED, Op.fake
        session.progress.region = m.Region.BETWEEN
        self.client.recorder.restart(GAP_BYTES)
        self.client.runtime.console.unmute()
        self.client.arrive(m.Restored(restorer.copied_bytes, restorer.copy_s))
        session.writer.report()

    def _changed_shared_weights(self) -> bool:
        before, self._shared_at_takeover = self._shared_at_takeover, None
        return before is not None and before != self._checksums(self._shared())

    def check_replica_state(self) -> None:
        """The script may change weights after the update, and our replicas may have given them to us already changed."""
        if self._changed_shared_weights():
            self.session.progress.dirty = True
            self.client.resign("changed its weights after a replayed update, and takes them from its replicas again")

    def check_at_end(self) -> None:
        if not self.client.has_arrived:
            self.session.leave_setup()
            raise self._astray("reached the end", self._last)
        if self._changed_shared_weights():
            self.client.remark_inexact("the script changed weights after the last update, perhaps a second time")
