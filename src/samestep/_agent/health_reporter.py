"""An agent's health checks: whom each verdict concerns, and whether the node's spares may count as ready."""

import asyncio
import re
import time
from collections.abc import Callable

from msgspec import structs

from samestep._agent.children import Children
from samestep._agent.devices import Devices
from samestep._agent.health import active
from samestep._agent.health.monitor import Monitor
from samestep._agent.health.readings import Gpu
from samestep._agent.launch import AgentSettings
from samestep._agent.pool import Pool
from samestep._protocol import messages as m
from samestep._protocol.clock import Jam
from samestep._protocol.health import Action, HealthIssue, HealthVerdict

_LOOK_EVERY_S = 0.2
_MEMORY_MARGIN = 1.1


class NodeHealth:
    def __init__(
        self,
        settings: AgentSettings,
        children: Children,
        devices: Devices,
        pool: Pool,
        on_verdict: Callable[[HealthVerdict], None],
    ) -> None:
        self._settings, self._devices, self._pool, self._on_verdict = settings, devices, pool, on_verdict
        self._monitor = Monitor(settings.node, settings.health, children.start, self._hear)
        self._fresh: list[HealthVerdict] = []
        self._found: dict[tuple[str, str], tuple[str, ...] | None] = {}  # whom each verdict concerned at first
        self._told: m.Health | None = None  # None until there is a coordinator
        self._tried: tuple[float, list[Gpu]] | None = None
        self._trying: asyncio.Task[object] | None = None

    async def run(self) -> None:
        await asyncio.gather(self._monitor.run(), self._keep_trying_spares())

    def _hear(self, verdict: HealthVerdict) -> None:
        self._fresh.append(verdict)
        device = self._device(verdict)
        is_by_device = device is not None and verdict.action == Action.RESTART
        self._found[verdict.key] = self._devices.holders(device or "") if is_by_device else self._suspects(verdict)
        self._on_verdict(verdict)

    def on_jams(self, jams: tuple[Jam, ...]) -> None:
        self._monitor.on_jams(jams)

    def greet(self) -> None:
        self._told = m.Health()
        self._fresh = list(dict.fromkeys([*self._monitor.position(), *self._fresh]))

    def news(self) -> m.Health | None:
        issues = self._issues()
        is_unfit = any(issue.verdict.action == Action.LEAVE for issue in issues) and not self._pool.assigned()
        is_sound = not (is_unfit or any(issue.workers is None for issue in issues))
        self._pool.vouch_for_spares(is_sound and self._tried is not None)
        blind_spots = tuple(sorted(self._monitor.blind_spots.values())) if self._monitor.has_looked.is_set() else ()
        health = m.Health(issues, self._devices.count_free(), (), blind_spots, self._crowded())
        if self._told is None or (health == self._told and not self._fresh):
            return None
        news = structs.replace(
            health,
            fresh=tuple(self._fresh),
            blind_spots=tuple(s for s in blind_spots if s not in self._told.blind_spots),
        )
        self._told, self._fresh = health, []
        return news

    def _crowded(self) -> tuple[str, ...]:
        """With no GPU free, a move's new worker would start beside the old one."""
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
        """As CUDA_VISIBLE_DEVICES has it."""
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
        if verdict.sign.startswith("Xid"):
            pids = {int(pid) for line in verdict.evidence for pid in re.findall(r"\bpid=(\d{1,9})\b", line)}
            return tuple(process.name for process in assigned if process.pid in pids) or None
        return tuple(process.name for process in assigned) if verdict.action == Action.RESTART else None

    def _issues(self) -> tuple[HealthIssue, ...]:
        position = [(verdict, self._device(verdict)) for verdict in self._monitor.position()]
        bad = {device for verdict, device in position if device and verdict.action != Action.RESTART}
        self._devices.shunned |= bad  # for good: idle, a GPU soon looks well
        has_too_few = len(self._devices.gpus) - len(bad) < self._settings.workers
        issues = []
        for verdict, device in position:
            if verdict.action == Action.RESTART:  # only those that were there then
                issues.append(HealthIssue(verdict, self._found[verdict.key] or ()))
            elif device is None:
                issues.append(HealthIssue(verdict, self._found[verdict.key]))
            elif device:
                issues.append(HealthIssue(verdict, None if has_too_few else self._devices.holders(device)))
        return tuple(issues)

    def make_way(self) -> None:
        """A worker is about to start, perhaps on a GPU that is being tried."""
        if self._trying and self._devices.gpus:
            self._trying.cancel()

    async def _keep_trying_spares(self) -> None:
        await self._monitor.has_looked.wait()
        while True:
            names = self._devices.idle() if "active" not in self._monitor.blind_spots else []
            idle = [gpu for gpu in self._monitor.gpus if not gpu.lost and set(self._names(gpu)) & set(names)]
            tried_at, tried = self._tried or (float("-inf"), [])
            is_due = time.monotonic() - tried_at > self._settings.health.spare_every_s
            if self._pool.has_spares and (is_due or {gpu.index for gpu in idle} - {gpu.index for gpu in tried}):
                self._trying = asyncio.create_task(active.try_devices(self._monitor, idle, is_quick=True))
                await asyncio.wait([self._trying])
                if not self._trying.cancelled():
                    self._trying.result()
                    self._tried = time.monotonic(), idle
            elif self._tried:
                self._tried = tried_at, idle  # a GPU that is used and comes free again is tried again
            await asyncio.sleep(_LOOK_EVERY_S)
