import subprocess
import sys
import time
from pathlib import Path

from samestep._transport.liveness_lock import LivenessLock
from tests.harness import wait_until

HOLDER = "from samestep._transport import liveness_lock; kept = liveness_lock.hold(); print(flush=True); input()"


def test_a_death_is_timed_from_its_start():
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        liveness_lock = LivenessLock(holder.pid)
        wait_until(lambda: "samestep-liveness-lock" in Path("/proc/self/maps").read_text(), "the watch to begin")
        assert liveness_lock.dying_s(heard_at=0) == 0
        killed_at = time.monotonic()
        holder.kill()
        assert (
            wait_until(lambda: liveness_lock.released_at, "the release") >= killed_at
        )  # it has not been waited for yet
    assert 0 < liveness_lock.dying_s(heard_at=0) <= time.monotonic() - killed_at
    later = time.monotonic()
    assert liveness_lock.dying_s(heard_at=later) <= time.monotonic() - later
