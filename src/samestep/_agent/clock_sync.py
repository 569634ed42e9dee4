"""An agent's part in the job's time base: it probes its peers, and puts its workers' faults and lines on that base."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from contextlib import closing

from samestep._agent.agent import Agent
from samestep._agent.worker_output import OutputCollector
from samestep._clock.prober import Prober, ProbeTiming
from samestep._clock.stamping import StampedSocket
from samestep._clock.wall import Skew, SystemClock
from samestep._protocol import messages as m
from samestep._protocol.clock import ClockCorrection, ClockMoment, FaultSeen, FromClock, Peers, ToClock
from samestep._protocol.cluster import Pace
from samestep._protocol.phrases import name_exit

_PROBE_S = 1 / 3
_WINDOW_S = 8.0
_UNSETTLED_REPORT_S = 0.5
_HEARD_LATE_NS = 250_000_000  # the agent may have read a worker's last message only after the worker died


class Timekeeper:
    """Measures this node's clock against its peers', and converts local times with the coordinator's estimate."""

    def __init__(self, agent: Agent, pace: Pace, send: Callable[[FromClock], None]) -> None:
        self._pool = agent.pool
        self._logs = agent.logs
        self._health = agent.health
        self._tempo = ProbeTiming(_PROBE_S, pace.clock_round_s, _WINDOW_S)
        self._is_alone = pace.nodes == 1
        self._send = send
        self._wall = SystemClock(Skew.from_environment())
        self._prober: Prober | None = None
        self._estimate: ClockCorrection | None = None
        self._estimated_at = float("-inf")
        self._reported_at = float("-inf")
        self._reported_era = 0

    def moment_at(self, monotonic_ns: int) -> ClockMoment:
        era = self._wall.check_era()
        own_ns = self._wall.at(monotonic_ns)
        estimate = self._estimate
        if estimate is None or estimate.era != era:
            return ClockMoment(own_ns, 0 if self._is_alone else None, era)
        if estimate.line is None:
            return ClockMoment(own_ns, self._wall.slack_ns, estimate.base)
        time_ns = estimate.line.other_time(own_ns)
        return ClockMoment(time_ns, math.ceil(estimate.line.bound_at(time_ns)) + self._wall.slack_ns, estimate.base)

    def on_new_coordinator(self) -> None:
        self._reported_era = 0

    def obey(self, order: ToClock) -> None:
        if isinstance(order, Peers):
            if self._prober:
                self._prober.meet(order.addresses)
        else:
            self._estimate = order
            self._estimated_at = time.monotonic()
            self._health.on_congestion(order.congested_links)

    def timestamp_fault(self, message: m.FromAgent) -> None:
        """Sees each report on its way to the coordinator. Only the fault of a rank's holder makes an incident."""
        if not isinstance(message, m.Exited | m.Relayed):
            return
        report = message.report if isinstance(message, m.Relayed) else message
        if not isinstance(report, m.Exited | m.Raised | m.CollectiveFailed) or self._pool.is_closing:
            return
        for rank, process in self._pool.holders.items():
            if process.name != message.worker or process.is_killed or process.is_dismissed:
                continue
            at_ns = time.monotonic_ns()
            lag_ns = 0
            if isinstance(report, m.Exited):
                if not report.status:
                    return
                # A killed process records no time of its own, and its exit is reported a while later.
                text = name_exit(report.status)
                at_ns = at_ns - round(report.dying_s * 1e9)
                lag_ns = max(0, at_ns - round(process.heard_at * 1e9)) + _HEARD_LATE_NS
            else:
                at_ns = report.monotonic_ns or at_ns
                text = report.summary if isinstance(report, m.Raised) else f"saw a collective fail ({report.error})"
            self._send(
                FaultSeen(rank, text, isinstance(report, m.CollectiveFailed), self.moment_at(at_ns), lag_ns, at_ns)
            )

    async def run(self, agent: str, listen_on: str, secret: str, lines: OutputCollector) -> None:
        self._logs.copy_lines_to(lines.pipe)
        try:
            await self._probe(agent, listen_on, secret, lines)
        finally:
            await lines.close(self.moment_at)

    async def _probe(self, agent: str, listen_on: str, secret: str, lines: OutputCollector) -> None:
        with closing(StampedSocket(listen_on, 0)) as socket:
            prober = Prober(agent, socket, secret, self._wall, self._tempo)
            self._prober = prober
            while True:
                prober.tick()
                lines.collect(self.moment_at)
                if self._is_report_due():
                    samples = prober.probe_report()
                    self._send(samples)
                    self._reported_at = time.monotonic()
                    self._reported_era = samples.era
                await asyncio.sleep(_PROBE_S * random.uniform(0.8, 1.2))  # never in step with the job's own traffic

    def _is_report_due(self) -> bool:
        now = time.monotonic()
        era = self._wall.era
        if self._estimate and now - self._estimated_at > 4 * self._tempo.report_s:
            self._health.on_congestion(())  # what is no longer measured must not move a rank
        is_settled = self._estimate and self._estimate.era == era
        every_s = self._tempo.report_s if is_settled else max(_UNSETTLED_REPORT_S, self._tempo.report_s / 4)
        return era != self._reported_era or now - self._reported_at > every_s
