"""How a pod exits after an error of its own. Status 1 or 2 would fail the whole Job."""

import time
import traceback
from contextlib import suppress

from samestep._agent.cluster.leases import ServerLeases
from samestep._agent.schedulers.kubernetes.api import Api
from samestep._agent.schedulers.kubernetes.lease import LeaseAnnotation
from samestep._coordinator.core.endings import EXIT_NO_SPARE
from samestep._coordinator.recording import say
from samestep._protocol.cluster import Lease
from samestep._protocol.errors import SamestepError

_WAIT_FOR_OTHERS_S = 10.0  # at a job's start, the pod that fails may be the fastest
_POLL_S = 1.0


def status_after(error: Exception, job: str) -> int | None:
    """None if no pod has got as far as the lease. The error is then probably every pod's, and should fail the Job."""
    lease = _await_lease(job)
    if lease is None:
        return None
    if not isinstance(error, SamestepError):
        traceback.print_exception(error)
    say(str(error))
    if lease.status == 0:
        return 0
    say("other pods have started with the same command, so only this one exits; check its node")
    return EXIT_NO_SPARE


def _await_lease(job: str) -> Lease | None:
    try:
        leases = ServerLeases(LeaseAnnotation(Api(), job, pod=""))
    except SamestepError:
        return None
    deadline = time.monotonic() + _WAIT_FOR_OTHERS_S
    while True:
        with suppress(OSError):
            lease = leases.read()
            if lease:
                return lease
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_S)
