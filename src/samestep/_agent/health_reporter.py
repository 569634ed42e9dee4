"""An agent's health checks: whom each verdict concerns, and whether the node's spares may count as ready."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from msgspec import structs

from samestep._agent.children import Children
from samestep._agent.devices import Devices
from samestep._agent.health import active, shared_verdicts
from samestep._agent.health.monitor import Monitor
from samestep._agent.health.readings import Gpu
from samestep._agent.pool import Pool
from samestep._agent.settings import AgentSettings
from samestep._protocol import messages as m
from samestep._protocol.clock import Congestion
from samestep._protocol.health import Action, HealthIssue, HealthVerdict

_log = logging.getLogger(__name__)

_POLL_S = 0.2
_MEMORY_MARGIN = 1.1


class NodeHealth:
    """Runs the health monitor in an agent, and works out which workers and GPUs each verdict concerns.

    Spares count as ready only after the idle devices have been tested, and while no verdict concerns the whole node.
    """

    def __init__(
        self,
        settings: AgentSettings,
        children: Children,
        devices: Devices,
        pool: Pool,
        on_verdict: Callable[[HealthVerdict], None],
    ) -> None:
        self._settings = settings
        self._devices = devices
        self._pool = pool
        self._on_verdict = on_verdict
        self._monitor = Monitor(settings.node, settings.health, children.start, self._on_new_verdict)
        self.follow_monitor(partial(shared_verdicts.read_file, settings.health.verdict_file))
        self._unreported: list[HealthVerdict] = []
        # By verdict: the workers that it concerned when it was new, or None for the whole node.
        self._concerned: dict[tuple[str, str], tuple[str, ...] | None] = {}
        self._reported: m.Health | None = None  # None until there is a coordinator
        self._tested_at: float | None = None
        self._tested_gpus: set[int] = set()  # indices of those that have stayed idle since
        self._testing: asyncio.Task[object] | None = None

    def follow_monitor(self, read_report: Callable[[], bytes]) -> None:
        self._monitor.follow_monitor(read_report)

    async def run(self) -> None:
        await asyncio.gather(self._monitor.run(), self._keep_testing_spares())

    def _on_new_verdict(self, verdict: HealthVerdict) -> None:
        _log.debug("verdict %s: %s", verdict.action, verdict.reason)
        self._unreported.append(verdict)
        device = self._device(verdict)
        if device is not None and verdict.action == Action.RESTART:
            self._concerned[verdict.key] = self._devices.holders(device)
        else:
            self._concerned[verdict.key] = self._suspects(verdict)
        self._on_verdict(verdict)

    def on_congestion(self, congested_links: tuple[Congestion, ...]) -> None:
        self._monitor.on_congestion(congested_links)

    def on_new_coordinator(self) -> None:
        self._reported = m.Health()
        self._unreported = list(dict.fromkeys([*self._monitor.active_verdicts(), *self._unreported]))

    def take_update(self) -> m.Health | None:
        """Updates whether spares may be used, and returns the message for the coordinator if anything has changed."""
        issues = self._issues()
        is_unfit = any(issue.verdict.action == Action.LEAVE for issue in issues) and not self._pool.assigned()
        is_healthy = not (is_unfit or any(issue.workers is None for issue in issues))
        self._pool.on_health(is_healthy and self._tested_at is not None)
        blind_spots = tuple(sorted(self._monitor.blind_spots.values())) if self._monitor.has_polled.is_set() else ()
        health = m.Health(issues, self._devices.count_free(), (), blind_spots, self._workers_without_room())
        if self._reported is None or (health == self._reported and not self._unreported):
            return None
        update = structs.replace(
            health,
            fresh=tuple(self._unreported),
            blind_spots=tuple(text for text in blind_spots if text not in self._reported.blind_spots),
        )
        self._reported = health
        self._unreported = []
        return update

    def _workers_without_room(self) -> tuple[str, ...]:
        """With no GPU free, a move's new worker starts beside the old one. These workers leave too little memory."""
        if not self._devices.gpus or self._devices.has_free() or not self._pool.uses_gpu:
            return ()
        roomy = {name for gpu in self._monitor.gpus if self._has_room(gpu) for name in self._names(gpu)}
        workers = [process.name for process in self._pool.assigned()]
        return tuple(worker for worker in workers if not roomy.issuperset(self._devices.usable_by(worker)))

    def _has_room(self, gpu: Gpu) -> bool:
        if gpu.used_bytes is None or gpu.free_bytes is None or gpu.is_exclusive:
            return False
        sharers = max(1, self._settings.workers // len(self._devices.gpus))
        return gpu.free_bytes >= _MEMORY_MARGIN * gpu.used_bytes / sharers

    def _names(self, gpu: Gpu) -> list[str]:
        """The GPU's names in CUDA_VISIBLE_DEVICES."""
        return [name for name in self._devices.gpus if name == str(gpu.index) or gpu.uuid.startswith(name)]

    def _device(self, verdict: HealthVerdict) -> str | None:
        """The job's name for the verdict's GPU, "" for a GPU that is not the job's, or None if we can't tell."""
        gpus = self._monitor.gpus
        if not (verdict.gpu and all(gpu.address for gpu in gpus) and any(map(self._names, gpus))):
            return None
        return next((name for gpu in gpus if gpu.address == verdict.gpu for name in self._names(gpu)), "")

    def _suspects(self, verdict: HealthVerdict) -> tuple[str, ...] | None:
        """The workers that a new verdict points at, if it names no GPU of the job's."""
        assigned = self._pool.assigned()
        pids = self._monitor.xid_pids(verdict)
        if pids is not None:
            return tuple(process.name for process in assigned if process.pid in pids) or None
        return tuple(process.name for process in assigned) if verdict.action == Action.RESTART else None

    def _issues(self) -> tuple[HealthIssue, ...]:
        active_verdicts = [(verdict, self._device(verdict)) for verdict in self._monitor.active_verdicts()]
        bad = {device for verdict, device in active_verdicts if device and verdict.action != Action.RESTART}
        self._devices.avoid(bad)  # permanently, because a bad GPU soon looks healthy once it is idle
        has_too_few = len(self._devices.gpus) - len(bad) < self._settings.workers
        issues = []
        for verdict, device in active_verdicts:
            if verdict.action == Action.RESTART:  # concerns only the workers that ran when it was new
                issues.append(HealthIssue(verdict, self._concerned[verdict.key] or ()))
            elif device is None:
                issues.append(HealthIssue(verdict, self._concerned[verdict.key]))
            elif device:
                issues.append(HealthIssue(verdict, None if has_too_few else self._devices.holders(device)))
        return tuple(issues)

    def cancel_gpu_test(self) -> None:
        """A worker is about to start, perhaps on a GPU that is being tested."""
        if self._testing and self._devices.gpus:
            self._testing.cancel()

    async def _keep_testing_spares(self) -> None:
        await self._monitor.has_polled.wait()
        every_s = self._settings.health.spare_every_s
        while True:
            names = self._devices.idle() if active.SOURCE not in self._monitor.blind_spots else []
            idle = [gpu for gpu in self._monitor.gpus if not gpu.lost and set(self._names(gpu)) & set(names)]
            indices = {gpu.index for gpu in idle}
            is_due = self._tested_at is None or time.monotonic() - self._tested_at > every_s
            if self._pool.has_spares and (is_due or indices - self._tested_gpus):
                self._testing = asyncio.create_task(active.check_devices(self._monitor, idle, is_quick=True))
                await asyncio.wait([self._testing])
                if not self._testing.cancelled():
                    self._testing.result()
                    self._tested_at = time.monotonic()
                    self._tested_gpus = indices
            elif self._tested_at is not None:
                self._tested_gpus = indices  # so a GPU that is used and comes free again is tested again
            await asyncio.sleep(_POLL_S)
