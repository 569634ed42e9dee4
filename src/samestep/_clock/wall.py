"""The system clock, which is read and never set."""

import math
import os
import secrets
import time
from dataclasses import dataclass

from samestep._protocol.errors import UsageError

SKEW_VARIABLE = "SAMESTEP_CLOCK_SKEW"


@dataclass
class Skew:
    """Added to every stamp, so that test hosts with one oscillator have different clocks and a known truth."""

    offset_ns: int = 0
    drift: float = 0.0
    since_ns: int = 0

    @classmethod
    def from_environment(cls) -> "Skew":
        text = os.environ.get(SKEW_VARIABLE)
        if not text:
            return cls()
        try:
            offset_ns, drift_ppm, since_ns = text.split(",")
            if math.isfinite(float(drift_ppm)):
                return cls(int(offset_ns), float(drift_ppm) / 1e6, int(since_ns))
        except ValueError:
            pass
        raise UsageError(f"{SKEW_VARIABLE} is {text!r}; give OFFSET_NS,DRIFT_PPM,SINCE_UNIX_NS, or unset it")

    def apply(self, real_ns: int) -> int:
        return real_ns + self.offset_ns + round(self.drift * (real_ns - self.since_ns))


class SystemClock:
    """Reads the system clock, and begins a new era whenever it finds that the clock was stepped."""

    def __init__(self, skew: Skew) -> None:
        self.skew = skew
        # Bounds on the system time minus the monotonic time, which narrow within an era.
        self._least_gap_ns = 0
        self._most_gap_ns = 0
        self._begin_era()

    def now_ns(self) -> int:
        return self.skew.apply(time.time_ns())

    def at(self, monotonic_ns: int) -> int:
        """What the clock showed then, had it never been stepped."""
        return self.skew.apply(monotonic_ns + (self._least_gap_ns + self._most_gap_ns) // 2 - self.skew.offset_ns)

    @property
    def slack_ns(self) -> int:
        """How far off `at` can be."""
        return (self._most_gap_ns - self._least_gap_ns + 1) // 2

    def check_era(self) -> int:
        """The monotonic clock is slewed along with the system clock, so the gap between them changes only in a step."""
        least, most = self._gap()
        self._least_gap_ns = max(self._least_gap_ns, least)
        self._most_gap_ns = min(self._most_gap_ns, most)
        if self._least_gap_ns > self._most_gap_ns:
            self._begin_era()
        return self.era

    def _begin_era(self) -> None:
        self.era = 1 + secrets.randbits(62)
        self._least_gap_ns, self._most_gap_ns = self._gap()

    def _gap(self) -> tuple[int, int]:
        readings = [(time.monotonic_ns(), time.time_ns(), time.monotonic_ns()) for _ in range(3)]
        before, real, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return real + self.skew.offset_ns - after - 1, real + self.skew.offset_ns - before + 1
