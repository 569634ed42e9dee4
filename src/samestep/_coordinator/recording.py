"""What the coordinator tells people: a line on the console, an event in the log."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from samestep._protocol.events import AnyEvent
from samestep._rundir.event_log import EventWriter


def say(text: str) -> None:
    with suppress(OSError):
        sys.stderr.write(f"samestep: {text}\n")
        sys.stderr.flush()


class EventRecorder:
    """Stamps events and writes them, but only while this node is sure to be the coordinator."""

    def __init__(self, log: EventWriter) -> None:
        self._log = log
        self._held: list[AnyEvent] = []
        self._has_failed = False
        self._now: Callable[[], float] = time.time
        self.sure_until = float("inf")  # after that, another node may be the coordinator, so events are held back

    def use_clock(self, now: Callable[[], float]) -> None:
        self._now = now

    def now(self) -> float:
        return self._now()

    def on_lease_renewed(self, sure_until: float) -> None:
        self.sure_until = sure_until
        self.flush()

    def record(self, event: AnyEvent) -> None:
        self._held.append(structs.replace(event, time=self._now()))
        if time.monotonic() < self.sure_until:
            self.flush()

    def flush(self) -> None:
        held = self._held
        self._held = []
        try:
            for event in held:
                self._log.append(event)
        except OSError as error:
            if not self._has_failed:
                say(f"warning: the event log can't be written ({error.strerror}), so reports will have gaps")
            self._has_failed = True

    def close(self) -> None:
        self._log.close()
