"""`samestep clock` with no job. Sightings go to the reference over TCP, on the probes' port, and readings come back."""

import asyncio
import random
from collections.abc import Coroutine
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from msgspec import Struct, structs

from samestep._clock import tree
from samestep._clock.prober import Prober, Tempo
from samestep._clock.stamping import StampedSocket
from samestep._clock.survey import survey
from samestep._clock.wall import Wall
from samestep._protocol.clock import Delay, Reading, Sightings
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses, streams
from samestep._transport.streams import PEER_FAULTS, Stream

TEMPO = Tempo(probe_s=0.02, report_s=0.5, window_s=4.0)
_PATIENCE_S = 3.0


class _Report(Struct, tag=True):
    name: str
    sightings: Sightings


@dataclass(frozen=True)
class Party:
    peers: dict[str, Address]  # in the order given, this node among them
    own: str
    listen: Address
    reference: str
    secret: str
    is_mesh: bool = True


class Session:
    def __init__(self, party: Party, wall: Wall) -> None:
        self._party, self._wall = party, wall
        self._sightings: dict[str, Sightings] = {}
        self._heard: tuple[int, Reading] | None = None  # and our own era then
        self._delays: dict[tuple[str, str], Delay] = {}

    @property
    def reading(self) -> Reading | None:
        """None until the reference has been heard since our clock's last step."""
        return self._heard[1] if self._heard and self._heard[0] == self._wall.check_era() else None

    def _take(self, era: int, reading: Reading) -> None:
        """A path's last delays are kept: a peer that was started a little earlier also ends earlier."""
        self._delays |= {(delay.source, delay.target): delay for delay in reading.delays}
        self._heard = era, structs.replace(reading, delays=tuple(self._delays.values()))

    async def run(self, for_s: float) -> None:
        party, names = self._party, list(self._party.peers)
        is_reference = party.own == party.reference
        with ExitStack() as stack:
            try:
                socket = stack.enter_context(closing(StampedSocket(*party.listen)))
                if is_reference:
                    listener = await streams.listen(addresses.bind(*party.listen), party.secret, _Report, self._serve)
                    stack.callback(listener.close)
            except OSError as error:
                where = addresses.name_address(party.listen)
                raise SamestepError(f"can't take probes at {where} ({error.strerror}); check --listen") from None
            self.prober = Prober(party.own, socket, party.secret, self._wall, TEMPO)
            chosen = [names[index] for index in tree.neighbours(names.index(party.own), len(names))]
            self.prober.meet({name: party.peers[name] for name in chosen})
            await _run_for(for_s, self._probe(), self._keep_surveying() if is_reference else self._keep_reporting())
            if is_reference:
                self._survey()

    async def _probe(self) -> None:
        while True:
            self.prober.tick()
            await asyncio.sleep(TEMPO.probe_s * random.uniform(0.8, 1.2))  # never in step with other traffic

    def _survey(self) -> None:
        own = self._sightings[self._party.own] = self.prober.sightings()
        self._take(own.era, survey(self._sightings, self._party.own, own.now_ns, self._party.is_mesh))

    async def _keep_surveying(self) -> None:
        while True:
            self._survey()
            await asyncio.sleep(max(TEMPO.report_s / 2, len(self._sightings) / 256))

    async def _serve(self, stream: Stream) -> None:
        async for report in stream.messages():
            before = self._sightings.get(report.name)
            if report.name in self._party.peers and report.name != self._party.own:
                self._sightings[report.name] = report.sightings
            if self.reading is None or (before and before.era != report.sightings.era):
                self._survey()  # the last one is of a clock that has been stepped since
            stream.send(self.reading)

    async def _keep_reporting(self) -> None:
        party = self._party
        while True:
            with suppress(*PEER_FAULTS):
                async with asyncio.timeout(_PATIENCE_S):
                    stream = await Stream.open(party.peers[party.reference], party.secret, Reading | None, 1.0)
                with closing(stream):
                    await self._report_on(stream)
            await asyncio.sleep(TEMPO.report_s / 5)

    async def _report_on(self, stream: Stream) -> None:
        while True:
            stream.send(_Report(self._party.own, sightings := self.prober.sightings()))
            async with asyncio.timeout(_PATIENCE_S):
                if (reading := await stream.receive()) is None:
                    return
            self._take(sightings.era, reading)
            await asyncio.sleep(TEMPO.report_s)


async def _run_for(for_s: float, *works: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        for failed in (await asyncio.wait(tasks, timeout=for_s, return_when=asyncio.FIRST_COMPLETED))[0]:
            failed.result()
    finally:
        for task in tasks:
            task.cancel()
