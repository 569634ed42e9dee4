"""The passive checks. Each source is read in a thread of its own, so one that hangs holds up nothing else."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from samestep._agent.health import commands
from samestep._agent.health.config import Check, Config
from samestep._agent.health.kernel_log import KernelLog
from samestep._agent.health.nvml import Nvml
from samestep._agent.health.ports import read_ports
from samestep._agent.health.readings import Gpu, Unreadable
from samestep._agent.health.rules import Rules
from samestep._protocol.clock import Jam
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import name_exit
from samestep._transport.threads import in_thread

T = TypeVar("T")


class Monitor:
    def __init__(
        self,
        node: str,
        config: Config,
        start: commands.Start,
        on_verdict: Callable[[HealthVerdict], None],
        is_once: bool = False,
    ) -> None:
        self.node, self.config, self.start = node, config, start
        self._on_verdict, self._is_once = on_verdict, is_once
        self._rules, self._nvml = Rules(node, config, is_once), Nvml()
        self._log = KernelLog(config.kernel_log, is_following=not is_once)
        self._hung: set[str] = set()
        self.gpus: list[Gpu] = []
        self.blind_spots: dict[str, str] = {}  # by source: why it can't be read
        self.has_looked = asyncio.Event()  # at every source once

    def position(self) -> list[HealthVerdict]:
        return self._rules.position(time.monotonic())

    def hold(self, source: str, verdicts: list[HealthVerdict]) -> None:
        self._announce(self._rules.hold(source, verdicts))

    def on_jams(self, jams: Sequence[Jam]) -> None:
        self._announce(self._rules.on_jams(jams, time.monotonic()))

    def _announce(self, verdicts: list[HealthVerdict]) -> None:
        for verdict in verdicts:
            self._on_verdict(verdict)

    async def look(self, with_commands: bool = True) -> None:
        checks = map(self._run_check, self.config.checks if with_commands else ())
        await asyncio.gather(self._look_at_gpus(), self._look_at_log(), self._look_at_ports(), *checks)

    async def run(self) -> None:
        looks: list[tuple[Callable[[], Awaitable[None]], float]] = [
            (look, self.config.every_s) for look in (self._look_at_gpus, self._look_at_log, self._look_at_ports)
        ]
        looks += [(partial(self._run_check, check), check.every_s) for check in self.config.checks]
        unread = len(looks)

        async def keep(look: Callable[[], Awaitable[None]], every_s: float) -> None:
            nonlocal unread
            await look()
            if not (unread := unread - 1):
                self.has_looked.set()
            while True:
                await asyncio.sleep(every_s)
                await look()

        await asyncio.gather(*(keep(*pair) for pair in looks))

    async def _read(self, source: str, read: Callable[[], T]) -> T | None:
        if source in self._hung:
            return None
        reading, limit_s = in_thread(read), self.config.limits.probe_timeout_s
        if not await commands.ends_within(reading, limit_s):
            self._hung.add(source)
            evidence = (f"a read began {limit_s:g} s ago, and has not returned",)
            reason = f"reading {source} hangs"
            self.hold(source, [HealthVerdict(self.node, Action.MOVE, "hung probe", reason, evidence, source)])
            reading.add_done_callback(partial(self._on_late, source))
            return None
        self.hold(source, [])
        try:
            return reading.result()
        except Exception as error:  # a probe's own fault must not end a job
            self.blind_spots.setdefault(
                source, str(error) if isinstance(error, Unreadable) else f"{source} ({error!r})"
            )
            return None

    def _on_late(self, source: str, reading: "asyncio.Future[T]") -> None:
        reading.exception()  # or asyncio would log it
        self._hung.remove(source)

    async def _look_at_gpus(self) -> None:
        if gpus := await self._read("NVML", self._nvml.read):
            self.gpus = gpus
            self._announce(self._rules.on_gpus(gpus, time.monotonic()))

    async def _look_at_log(self) -> None:
        if entries := await self._read("the kernel log", self._log.read):
            self._announce(self._rules.on_log(entries, time.monotonic()))

    async def _look_at_ports(self) -> None:
        if (ports := await self._read("sysfs", partial(read_ports, self.config.sysfs))) is not None:
            self._announce(self._rules.on_ports(ports, time.monotonic()))

    async def _run_check(self, check: Check) -> None:
        source, limit_s = f"check {check.name}", self.config.limits.probe_timeout_s
        try:
            done = await commands.run(self.start, check.command, limit_s, {})
        except (OSError, UnicodeError) as error:
            self.blind_spots.setdefault(source, f"the check {check.name!r} ({error})")
            return
        what = f"gave no answer in {limit_s:g} s" if done.status is None else name_exit(done.status)
        reason = f"the check {check.name!r} failed: {what}"
        verdict = HealthVerdict(self.node, check.action, source, reason, (what, *done.last_lines), check.name)
        self.hold(source, [] if done.status == 0 else [verdict])
