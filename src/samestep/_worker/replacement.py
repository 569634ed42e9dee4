"""Takes a new process from the script's first loop to the place where the lost worker was."""

import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import Phase
from samestep._snapshots import digests, replay_log, tensors
from samestep._snapshots.replay_log import Advanced, Called, Ended, Entered, Event, RecordedResult, Returned
from samestep._snapshots.serialization import deserialize
from samestep._snapshots.slots import Corrupt, SlotReader
from samestep._worker.attached import Attached
from samestep._worker.marked import Marked
from samestep._worker.recorded_results import GAP_BYTES, ResultPlayer
from samestep._worker.restoring import Restorer
from samestep._worker.state import iterators
from samestep._worker.state.arguments import Arguments
from samestep._worker.state.bulk import Unit, comparable
from samestep._worker.state.unattached.changes import Purpose
from samestep._worker.warm_up import WarmUp

NEW_STATE = "_attach_again"  # the call that follows a change of what is attached; checkpoints store it
_PAUSE_AFTER_FAILURE_S = 0.1
_UNITS_AT_ONCE = 16  # so that weights which the script has moved off the GPU don't all come back together
_CHANGED_AGAIN = "the script changed weights after the last update, perhaps a second time"

_log = logging.getLogger(__name__)


class Replacement:
    """It warms up, learns the point to resume from, and copies the weights. Then the script runs on along the lost
    worker's replay log: loops jump to their current iteration, and marked calls and collectives give what they gave
    before. At the log's end it takes over the exact state, and joins the job.

    Until it joins it reaches no other rank, except to copy from donors.
    """

    def __init__(self, attached: Attached, warm_up: WarmUp) -> None:
        self._attached = attached
        self._warm_up = warm_up
        self._driver = attached.driver
        self._machine = attached.driver.machine
        self._registry = attached.registry
        self._ahead: deque[Event] = deque()
        self.next_results: list[RecordedResult] = []  # of the collectives before the next event
        self._at_takeover: _UnitChecksums | None = None
        self._has_warned = False

    @property
    def _plan(self) -> m.Resume:
        assert self._machine.resume
        return self._machine.resume

    def prepare(self) -> None:
        """At the end of the script's set-up."""
        store = self._driver.snapshot_store
        self._warm_up.run_early(store.holdings().committed)
        self._driver.run(self._machine.end_setup())
        self._warm_up.run_early(self._plan.committed)
        found = store.find_snapshot(self._plan.point)
        assert found, "the coordinator chose a point that the snapshot store does not hold"
        snapshot, label = found
        events = replay_log.read_snapshot(snapshot.body())
        self._last = events[-1]
        self._state = replay_log.last_moment(events)
        self._ahead = deque(events)
        self._attached.replay_log.extend(events if isinstance(self._last, Returned | Advanced) else events[:-1])
        self._restorer = Restorer(self._driver, self._attached.writer.slots, label)
        self._copy_if_attached()
        self._play_next_results()

    def _copy_if_attached(self) -> None:
        """As soon as the lost worker's objects are attached, since the loops' heads may read the state or save it."""
        if any(isinstance(event, Called) and event.function == NEW_STATE for event in self._ahead):
            return
        here, _ = self._attached.capture()
        self._until_it_works(lambda reader: self._registry.restore(self._state.own, reader.refill, Purpose.PREPARE))
        self._copy_weights()
        self._attached.restore(here)

    def _until_it_works(self, copy: Callable[[SlotReader], None]) -> None:
        while True:
            try:
                copy(self._restorer.reader(self._plan))
                break
            except Corrupt as error:
                self._driver.give_up(str(error))
            except OSError as error:
                self._restorer.close()
                time.sleep(_PAUSE_AFTER_FAILURE_S)
                self._driver.run(self._machine.on_copy_failed(str(error)))
        self._machine.on_copy_done()

    def _copy_weights(self) -> None:
        restorer = self._restorer
        self._until_it_works(lambda _: restorer.install(self._registry.units, self._plan))
        _log.debug("has copied %d bytes in %.3f s", restorer.copied_bytes, restorer.copy_s)
        entries = self._registry.entries(self._registry.units.values())
        self._devices = {entry.name: entry.tensor.device for entry in entries}
        self._copied = self._checksums()
        expected = restorer.label.replica_checksum
        from_replicas = self._registry.entries(comparable(restorer.replica_held(self._registry.units)))
        if expected is not None and expected != digests.digest(entry.tensor for entry in from_replicas):
            self._driver.control.report_inexact("its weights came from a replica that turned out to hold other ones")

    def updated_units(self) -> list[Unit]:
        """In a step that has committed: those that came with its update applied."""
        return self._restorer.replica_held(self._registry.units) + self._own_updated_units()

    def _own_updated_units(self) -> list[Unit]:
        names = self._restorer.updated_names()
        replica_sets = self._restorer.label.replica_sets
        units = comparable(self._registry.units.values())
        return [unit for unit in units if unit.name in names and unit.replicas not in replica_sets]

    # The replay.

    def _play_next_results(self) -> None:
        results: list[Any] = list(takewhile(lambda event: isinstance(event, RecordedResult), self._ahead))
        for _ in results:
            self._ahead.popleft()
        self.next_results = results
        self._driver.dispatcher.go_offline(ResultPlayer(results, self._driver.control.report_inexact))

    def _next_event(self) -> Event:
        event = self._ahead.popleft()
        self._play_next_results()
        self._attached.progress.tick()
        return event

    def next_loop_event(self, site: str, line: str) -> Advanced | Ended:
        event = self._next_event()
        if not isinstance(event, Advanced | Ended) or event.site != site:
            raise _mismatch(f"reached the loop at {line}", event)
        return event

    def next_call_event(self, marked: Marked, arguments: Arguments) -> Called:
        event = self._next_event()
        if not isinstance(event, Called) or event.function != marked.name:
            raise _mismatch(f"called {marked.name}()", event)
        if event.function == NEW_STATE:
            self._warm_up.run_early(self._plan.committed)
            self._copy_if_attached()
        # Large variables are kept only as they were last, so with those an earlier call may well get other values.
        unattached = self._registry.unattached
        is_comparable = isinstance(event, Entered) or not (unattached and unattached.has_large_tensors)
        if is_comparable and event.fingerprint < 0 and event.fingerprint != arguments.fingerprint:
            self.report_other_data(f"{event.function}() got other arguments than the lost worker did")
        return event

    def report_other_data(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._driver.control.report_inexact(
                f"{what}: the data depends on something that samestep can't see, such as a clock, a file or the state "
                "of a library; attach an object whose state_dict() has it"
            )

    def result_of(self, event: Returned) -> Any:
        if event.result is None or not event.is_exact:
            self._driver.control.report_inexact(
                f"the result of {event.function}() is a placeholder: it was too large, or could not be pickled"
            )
        result = deserialize(event.result, self._attached.resolve) if event.result else None
        if event.raised:
            raise result or RuntimeError(f"{event.function}() raised here in the lost worker")
        return result

    # Joining the job.

    def join_if_last(self, event: Advanced | Called) -> bool:
        if event is self._last:
            self.take_over()
            self._driver.dispatcher.use_logged_mode()
            self.join()
        return event is self._last

    def take_over(self) -> None:
        """Makes the state exactly the lost worker's, whatever the replay did to it."""
        label = self._restorer.label
        self._registry.wrappers.reshard()
        if self._checksums() != self._copied:
            self._copy_weights()
        self._until_it_works(lambda reader: self._registry.restore_all(self._state.own, reader, {}))
        self._restorer.close()
        iterators.catch_up()
        self._attached.adopt_counters(self._state)
        self._attached.progress.take_over(label.points[-1], label.policy)
        self._driver.dispatcher.log.clear()
        for point in label.points:
            self._driver.dispatcher.log.reach(point)
        if self._plan.point.phase != Phase.ENTRY:
            self._at_takeover = self._copied

    def join(self) -> None:
        """Returns when the job goes on."""
        self._driver.recorder.restart(GAP_BYTES)
        self._driver.console.unmute()
        self._driver.run(self._machine.join(m.Restored(self._restorer.copied_bytes, self._restorer.copy_s)))
        self._attached.writer.report()

    # Checks after it has joined.

    def _checksum(self, units: list[Unit]) -> int:
        """On the devices that the weights were copied to. A script may move them afterwards, as Lightning does."""
        total = 0
        for first in range(0, len(units), _UNITS_AT_ONCE):
            entries = self._registry.entries(units[first : first + _UNITS_AT_ONCE])
            moved = (tensors.local(e.tensor).detach().to(self._devices.get(e.name, e.tensor.device)) for e in entries)
            total = hash((total, digests.digest(moved)))
        return total

    def _shared_units(self) -> list[Unit]:
        held = self._restorer.replica_held(self._registry.units)
        return [unit for unit in held if not (unit.is_zero or unit.is_gathered)]

    def _checksums(self) -> "_UnitChecksums":
        shared = self._shared_units()
        updated = self._own_updated_units()
        names = {unit.name for unit in shared + updated}
        others = [unit for name, unit in self._registry.units.items() if name not in names]
        return _UnitChecksums(self._checksum(shared), self._checksum(updated), self._checksum(others))

    def forget_takeover(self) -> None:
        """Its checksums are of units that are no longer attached."""
        self._at_takeover = None

    def check_before_entry(self) -> None:
        """The script may change weights after the update, and the backup may have given them to us changed."""
        if self._at_takeover is None or self._at_takeover.updated == self._checksum(self._own_updated_units()):
            return
        newer = self._restorer.newer
        if newer and newer.point.phase == Phase.ENTRY and not newer.is_partial:
            self._attached.progress.begin_weight_change()
            self._driver.give_up("changed its weights after a replayed update, and takes them from its backup again")
        self._driver.control.report_inexact(_CHANGED_AGAIN)

    def _has_changed_shared_weights(self) -> bool:
        before = self._at_takeover
        self._at_takeover = None
        return before is not None and before.shared != self._checksum(self._shared_units())

    def check_at_entry(self) -> None:
        """The same for the replicas' weights. This entry's snapshot is written first, for the next replacement."""
        if self._has_changed_shared_weights():
            self._attached.progress.begin_weight_change()
            self._driver.give_up("changed its weights after a replayed update, and takes them from its replicas again")

    def check_at_end(self) -> None:
        if self._machine.is_catching_up:
            raise _mismatch("reached the end", self._last)
        self.check_before_entry()
        if self._has_changed_shared_weights():
            self._driver.control.report_inexact(_CHANGED_AGAIN)


class _UnitChecksums(NamedTuple):
    """Of the units, by where they came from."""

    shared: int
    updated: int
    others: int


def _mismatch(here: str, event: Event) -> SamestepError:
    there = f"called {event.function}()" if isinstance(event, Called) else "was in another loop"
    return SamestepError(
        f"the script no longer matches the job: its replacement {here} where the lost worker {there}. "
        "Make its loops and branches depend only on attached state and on what job.iterate() yields."
    )
