"""One term as the coordinator: runs the server, and renews the lease until another node has taken it."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from samestep._agent.cluster.checkpoint_probe import CheckpointProbe
from samestep._agent.cluster.leases import Leases
from samestep._agent.cluster.status_port import StatusPort
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.election import RENEW_S, STALE_S
from samestep._coordinator.recording import EventRecorder, say
from samestep._coordinator.server import CoordinatorServer
from samestep._protocol.cluster import Leader, Lease
from samestep._protocol.events import RunEnded
from samestep._rundir.compact_writer import CompactEventWriter
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots.checkpoints.places import list_places
from samestep._transport.threads import in_thread

_log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 3.0


class Term:
    """Each renewal writes the job's record to the lease, and only then may the core act on that version of it.

    The term ends at the first renewal that finds another node's claim. With no lease, it lasts as long as the node.
    """

    def __init__(self, leader: Leader, core: Coordinator, run: RunDirectory, leases: Leases | None) -> None:
        self.leader = leader
        self._core = core
        self._run = run
        self._leases = leases
        self._recorder = EventRecorder(CompactEventWriter(run.log, core.job.history))
        self._is_due = asyncio.Event()
        self._beat = 0
        self._is_leaving = False
        self.is_over = False
        self.was_weak = False  # at the last renewal, it heard less than half of the job
        self.status_port = StatusPort(core.job.membership.settings.page, run)
        self.server = CoordinatorServer(core, self._recorder, self._is_due.set, self.status_port.url)
        places = list_places(core.job.membership.settings.checkpoint_dir, run.checkpoints)
        self._probing = asyncio.create_task(CheckpointProbe(places, leader.term, self.server.on_probed).run())
        self._renewing = asyncio.create_task(self._renew())

    def _lease(self) -> Lease:
        job = self._core.job
        self._beat += 1
        self.was_weak = self._core.is_weak()
        status = None
        if job.ended:
            status = job.ending.status if job.ending else 0
        return Lease(self.leader, self._beat, self.was_weak or self._is_leaving, self._core.job_record(), status)

    async def _renew(self) -> None:
        has_warned = False
        while True:
            self._is_due.clear()
            version = self._core.job.membership.version
            asked_at = time.monotonic()
            is_last = self._is_leaving
            try:
                if self._leases and not await in_thread(partial(self._leases.renew, self._lease())):
                    _log.info("term %d is over: another node has claimed the lease", self.leader.term)
                    self._end()
                    return
            except OSError as error:
                if not has_warned and self._leases:
                    say(f"warning: {self._leases.name} can't be written ({error}); until it can, no node is replaced")
                has_warned = True
            else:
                has_warned = False
                self._recorder.on_lease_renewed(asked_at + STALE_S if self._leases else float("inf"))
                self.server.on_persisted(version)
            if is_last:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_S if self._leases else None):
                    await self._is_due.wait()

    def record_failure(self, error: Exception) -> None:
        if not self._leases:  # else another node goes on with the job
            self._recorder.record(RunEnded("failed", 1, self._core.job.membership.step, str(error), "failed"))

    async def close(self) -> None:
        """Leaves the job's end in the lease, or invites another node to take over."""
        self._is_leaving = True
        self._is_due.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._renewing
                while not (self.is_over or self.server.is_flushed):
                    await asyncio.sleep(0.02)
        if not self.is_over:
            self._recorder.flush()
            if self._core.job.ended or not self._leases:
                self._run.withdraw()
            self._end()

    def _end(self) -> None:
        self.is_over = True
        self.server.close()
        self.status_port.close()
        self._recorder.close()
        self._probing.cancel()
