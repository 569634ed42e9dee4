"""`samestep clock` with no job. Reports go to the reference over TCP, on the probes' port, and readings come back."""

import asyncio
import random
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from msgspec import Struct, structs

from samestep._clock import tree
from samestep._clock.prober import Prober, ProbeTiming
from samestep._clock.stamping import StampedSocket
from samestep._clock.survey import survey
from samestep._clock.wall import SystemClock
from samestep._protocol.clock import ClockReading, Delay, ProbeReport
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses, streams
from samestep._transport.streams import PEER_FAULTS, Stream
from samestep._transport.tasks import run_until_first_ends

TEMPO = ProbeTiming(probe_s=0.02, report_s=0.5, window_s=4.0)
_TIMEOUT_S = 3.0


class _Report(Struct, tag=True):
    name: str
    estimates: ProbeReport


@dataclass(frozen=True)
class MeasurementSettings:
    peers: dict[str, Address]  # in the order given, this node among them
    own: str
    listen: Address
    reference: str
    secret: str
    is_mesh: bool = True


class Measurement:
    """One node's part in a measurement. Every node probes, and the reference also combines the reports."""

    def __init__(self, settings: MeasurementSettings, wall: SystemClock) -> None:
        self._settings = settings
        self._wall = wall
        self._reports: dict[str, ProbeReport] = {}
        self._latest: tuple[int, ClockReading] | None = None  # and our own era then
        self._delays: dict[tuple[str, str], Delay] = {}

    @property
    def reading(self) -> ClockReading | None:
        """None until the reference has been heard since our clock's last step."""
        return self._latest[1] if self._latest and self._latest[0] == self._wall.check_era() else None

    def _take(self, era: int, reading: ClockReading) -> None:
        """A path's last delays are kept: a peer that was started a little earlier also ends earlier."""
        self._delays |= {(delay.source, delay.target): delay for delay in reading.delays}
        self._latest = era, structs.replace(reading, delays=tuple(self._delays.values()))

    async def run(self, for_s: float) -> None:
        settings = self._settings
        names = list(self._settings.peers)
        is_reference = settings.own == settings.reference
        with ExitStack() as stack:
            try:
                socket = stack.enter_context(closing(StampedSocket(*settings.listen)))
                if is_reference:
                    listener = await streams.listen(
                        addresses.bind(*settings.listen), settings.secret, _Report, self._serve
                    )
                    stack.callback(listener.close)
            except OSError as error:
                where = addresses.name_address(settings.listen)
                raise SamestepError(f"can't take probes at {where} ({error.strerror}); check --listen") from None
            self.prober = Prober(settings.own, socket, settings.secret, self._wall, TEMPO)
            chosen = [names[index] for index in tree.neighbours(names.index(settings.own), len(names))]
            self.prober.meet({name: settings.peers[name] for name in chosen})
            exchange = self._keep_surveying() if is_reference else self._keep_reporting()
            await run_until_first_ends(self._probe(), exchange, timeout_s=for_s)
            if is_reference:
                self._survey()

    async def _probe(self) -> None:
        while True:
            self.prober.tick()
            await asyncio.sleep(TEMPO.probe_s * random.uniform(0.8, 1.2))  # never in step with other traffic

    def _survey(self) -> None:
        own = self.prober.probe_report()
        self._reports[self._settings.own] = own
        self._take(own.era, survey(self._reports, self._settings.own, own.now_ns, self._settings.is_mesh))

    async def _keep_surveying(self) -> None:
        while True:
            self._survey()
            await asyncio.sleep(max(TEMPO.report_s / 2, len(self._reports) / 256))

    async def _serve(self, stream: Stream) -> None:
        async for report in stream.messages():
            before = self._reports.get(report.name)
            if report.name in self._settings.peers and report.name != self._settings.own:
                self._reports[report.name] = report.estimates
            if self.reading is None or (before and before.era != report.estimates.era):
                self._survey()  # the last one is of a clock that has been stepped since
            stream.send(self.reading)

    async def _keep_reporting(self) -> None:
        settings = self._settings
        while True:
            with suppress(*PEER_FAULTS):
                async with asyncio.timeout(_TIMEOUT_S):
                    stream = await Stream.open(
                        settings.peers[settings.reference], settings.secret, ClockReading | None, 1.0
                    )
                with closing(stream):
                    await self._report_on(stream)
            await asyncio.sleep(TEMPO.report_s / 5)

    async def _report_on(self, stream: Stream) -> None:
        while True:
            report = self.prober.probe_report()
            stream.send(_Report(self._settings.own, report))
            async with asyncio.timeout(_TIMEOUT_S):
                reading = await stream.receive()
            if reading is None:
                return
            self._take(report.era, reading)
            await asyncio.sleep(TEMPO.report_s)
