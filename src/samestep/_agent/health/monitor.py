"""The passive checks. Each source is read in a thread of its own, so one that hangs holds up nothing else."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from samestep._agent.health import commands, shared_verdicts
from samestep._agent.health.config import Check, Config
from samestep._agent.health.kernel_log import KernelLog
from samestep._agent.health.nvml import Nvml
from samestep._agent.health.nvml_events import XidEvents
from samestep._agent.health.ports import read_ports
from samestep._agent.health.readings import Gpu, SourceUnavailable, XidEntry
from samestep._agent.health.rules import Rules
from samestep._protocol.clock import Congestion
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import name_exit
from samestep._transport.threads import in_thread

T = TypeVar("T")


class Monitor:
    """Polls the GPUs, the kernel log, the network ports and the operator's checks, and passes readings to `Rules`.

    `on_verdict` is called once for each new verdict. A source that can't be read is noted, and never ends the job.
    """

    def __init__(
        self,
        node: str,
        config: Config,
        start: commands.StartProcess,
        on_verdict: Callable[[HealthVerdict], None],
        is_once: bool = False,
    ) -> None:
        self.node = node
        self.config = config
        self.start = start
        self._on_verdict = on_verdict
        self._is_once = is_once
        self._rules = Rules(node, config, is_once)
        self._nvml = Nvml()
        self._log = KernelLog(config.kernel_log, is_following=not is_once)
        self._xid_events = XidEvents()
        self._nvml_xids: list[XidEntry] = []  # they wait for the next read of the log
        self._read_reports: list[Callable[[], bytes]] = []
        self._hung: set[str] = set()
        self.gpus: list[Gpu] = []
        self.blind_spots: dict[str, str] = {}  # by source: why it can't be read
        self.has_polled = asyncio.Event()  # set once every source has been read

    def follow_monitor(self, read_report: Callable[[], bytes]) -> None:
        """Adopts the verdicts that the node's `samestep monitor` publishes there."""
        self._read_reports.append(read_report)

    def active_verdicts(self) -> list[HealthVerdict]:
        return self._rules.active_verdicts(time.monotonic())

    def verdicts_to_share(self) -> list[HealthVerdict]:
        return self._rules.verdicts_to_share(time.monotonic())

    def xid_pids(self, verdict: HealthVerdict) -> set[int] | None:
        return self._rules.xid_pids(verdict)

    def note_unavailable(self, source: str, why: str) -> None:
        self.blind_spots.setdefault(source, why)

    def update_verdicts(self, source: str, verdicts: list[HealthVerdict]) -> None:
        self._announce(self._rules.update_verdicts(source, verdicts))

    def on_congestion(self, congested_links: Sequence[Congestion]) -> None:
        self._announce(self._rules.on_congestion(congested_links, time.monotonic()))

    def _announce(self, verdicts: list[HealthVerdict]) -> None:
        for verdict in verdicts:
            if not self._rules.is_known_from_monitor(verdict):
                self._on_verdict(verdict)

    async def poll(self, with_commands: bool = True) -> None:
        checks = map(self._run_check, self.config.checks if with_commands else ())
        await self._poll_xid_events()
        await asyncio.gather(self._poll_gpus(), self._poll_log(), self._poll_ports(), *checks)

    async def run(self) -> None:
        sources = (self._poll_gpus, self._poll_xid_events, self._poll_log, self._poll_ports, self._poll_monitor)
        polls: list[tuple[Callable[[], Awaitable[None]], float]] = [(poll, self.config.every_s) for poll in sources]
        polls += [(partial(self._run_check, check), check.every_s) for check in self.config.checks]
        unread = len(polls)

        async def keep_polling(poll: Callable[[], Awaitable[None]], every_s: float) -> None:
            nonlocal unread
            await poll()
            unread -= 1
            if not unread:
                self.has_polled.set()
            while True:
                await asyncio.sleep(every_s)
                await poll()

        await asyncio.gather(*(keep_polling(*pair) for pair in polls))

    async def _read(self, source: str, read: Callable[[], T]) -> T | None:
        if source in self._hung:
            return None
        reading = in_thread(read)
        limit_s = self.config.limits.probe_timeout_s
        if not await commands.ends_within(reading, limit_s):
            self._hung.add(source)
            evidence = (f"a read began {limit_s:g} s ago, and has not returned",)
            reason = f"reading {source} hangs"
            self.update_verdicts(
                source, [HealthVerdict(self.node, Action.MOVE, "hung probe", reason, evidence, source)]
            )
            reading.add_done_callback(lambda _: self._hung.remove(source))
            return None
        self.update_verdicts(source, [])
        try:
            return reading.result()
        except Exception as error:  # a probe's own fault must not end a job
            self.note_unavailable(
                source, str(error) if isinstance(error, SourceUnavailable) else f"{source} ({error!r})"
            )
            return None

    async def _poll_gpus(self) -> None:
        gpus = await self._read("NVML", self._nvml.read)
        if gpus:
            self.gpus = gpus
            unread = dict.fromkeys(name for gpu in gpus for name in gpu.unread)
            if unread:
                self.note_unavailable(f"NVML {list(unread)}", f"the GPUs' {', '.join(unread)} (NVML gives none)")
            self._announce(self._rules.on_gpus(gpus, time.monotonic()))

    async def _poll_xid_events(self) -> None:
        entries = await self._read("NVML's events", self._xid_events.read)
        self._nvml_xids += entries or []
        if self._xid_events.unwatched:
            self.note_unavailable("NVML's events", self._xid_events.unwatched)

    async def _poll_monitor(self) -> None:
        def read() -> list[HealthVerdict]:
            return [verdict for report in self._read_reports for verdict in shared_verdicts.parse(report(), self.node)]

        if self._read_reports:
            verdicts = await self._read("the monitor's verdicts", read)
            for verdict in self._rules.on_monitor(verdicts or [], time.monotonic()):
                self._on_verdict(verdict)

    async def _poll_log(self) -> None:
        """An Xid from both sources counts once, with the log's line, which says more."""
        from_nvml = self._nvml_xids
        self._nvml_xids = []
        entries = [*(await self._read("the kernel log", self._log.read) or []), *from_nvml]
        if entries:
            self._announce(self._rules.on_log(entries, time.monotonic()))

    async def _poll_ports(self) -> None:
        ports = await self._read("sysfs", partial(read_ports, self.config.sysfs))
        if ports is not None:
            self._announce(self._rules.on_ports(ports, time.monotonic()))

    async def _run_check(self, check: Check) -> None:
        source = f"check {check.name}"
        limit_s = self.config.limits.probe_timeout_s
        try:
            done = await commands.run(self.start, check.command, limit_s, {})
        except (OSError, UnicodeError) as error:
            self.note_unavailable(source, f"the check {check.name!r} ({error})")
            return
        what = f"gave no answer in {limit_s:g} s" if done.status is None else name_exit(done.status)
        reason = f"the check {check.name!r} failed: {what}"
        verdict = HealthVerdict(self.node, check.action, source, reason, (what, *done.last_lines), check.name)
        self.update_verdicts(source, [] if done.status == 0 else [verdict])
