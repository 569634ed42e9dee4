"""`samestep clock`."""

import asyncio
import json
import math
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from samestep._cli.parsing import Parser, duration
from samestep._clock.standalone import Measurement, MeasurementSettings
from samestep._clock.survey import rebased
from samestep._clock.wall import Skew, SystemClock
from samestep._coordinator.client import ask
from samestep._coordinator.recording import say
from samestep._protocol.clock import AskClock, ClockLine, ClockReading
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError, UsageError
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report import perfetto
from samestep._tools.report.clocks import show_clocks
from samestep._transport import addresses

_DEFAULT_S = 10.0
_ANY_HOST = ("", "0.0.0.0", "::")


def _parse(arguments: list[str]) -> Namespace:
    parser = Parser(
        "clock",
        "Shows how far the nodes' clocks are apart, and the one-way delays between them. No clock is changed.\n"
        "Name a running job, or run it on each node with the same --peers and the same SAMESTEP_TOKEN.",
        "samestep clock --listen gpu-02:7400 --peers gpu-01:7400,gpu-02:7400,gpu-03:7400 --for 10s",
    )
    parser.add_run()
    add = parser.add_argument
    add("--listen", metavar="HOST:PORT", help="this node's entry in --peers")
    add("--peers", metavar="A,B,C", help="HOST:PORT of every node, this one included")
    add("--for", dest="for_s", type=duration, metavar="T", help="how long to probe (default: 10s)")
    add("--reference", metavar="NODE", help="whose time to measure against (default: the first peer, or the job's)")
    add("--no-mesh", action="store_true", help="use pairs alone, without the correction over all of them")
    add("--json", action="store_true", help="print JSON")
    add("--perfetto", metavar="FILE", help="write the run's events and its workers' lines as a trace for Perfetto")
    options = parser.parse_args(arguments)
    if options.listen is None and options.peers is None:
        if options.for_s or options.no_mesh:
            parser.error("--for and --no-mesh go with --listen and --peers; a job has `samestep run --clock-mode`")
        if options.perfetto is not None and (options.json or options.reference):
            parser.error("--perfetto takes no other option; a job has `samestep run --clock-reference`")
    elif options.listen is None or options.peers is None:
        parser.error("--listen and --peers go together")
    elif options.run or options.perfetto is not None:
        parser.error("give a run directory, or --listen and --peers, but not both")
    return options


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.perfetto is not None:
        perfetto.export(RunDirectory.find(options.run), Path(options.perfetto))
        return 0
    reading = _ask_job(options) if options.peers is None else _measure(options)
    if options.json:
        print(json.dumps(_as_json(reading)))
    else:
        Console().print(show_clocks(reading))
    return int(len(reading.lines) > 1 and sum(line is not None for line in reading.lines.values()) < 2)


def _as_json(reading: ClockReading) -> dict[str, Any]:
    def column(value: Callable[[ClockLine], float]) -> dict[str, float | None]:
        return {name: value(line) if line else None for name, line in reading.lines.items()}

    return {
        "reference": reading.reference,
        "time_ns": reading.time_ns,
        "offsets_ns": column(lambda line: line.offset_ns),
        "bounds_ns": column(lambda line: math.ceil(line.bound_ns)),
        "drifts_ppm": column(lambda line: round(line.drift * 1e6, 6)),
        "drift_bounds_ppm": column(lambda line: math.ceil(line.drift_bound * 1e12) / 1e6),
        "one_way_delays": msgspec.to_builtins(sorted(reading.delays, key=lambda delay: (delay.source, delay.target))),
        "stamps": {name: "nic" if name in reading.nic_stamped else "kernel" for name in reading.lines},
        "mesh": reading.is_mesh,
    }


def _ask_job(options: Namespace) -> ClockReading:
    run = RunDirectory.find(options.run)
    reading = ask(run, AskClock())
    if reading is None:
        raise SamestepError(f"no job is running in {run.path}; for the timeline of a past one, add --perfetto FILE")
    if not isinstance(reading, ClockReading):
        raise SamestepError(getattr(reading, "text", "the job gave no reading"))
    if options.reference in (None, reading.reference):
        return reading
    if options.reference not in reading.lines:
        raise UsageError(f"the job has no node {options.reference!r}; choose one of {', '.join(reading.lines)}")
    if reading.lines[options.reference] is None:
        raise SamestepError(f"the clock of {options.reference} is not known yet; try again in a few seconds")
    return rebased(reading, options.reference)


def _address(flag: str, text: str, default_port: int | None = None) -> Address:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]*))(?::([0-9]{1,5}))?", text)
    port = int(found[3] or default_port or 0) if found else 0
    if not (found and text and 0 < port < 65536):
        raise UsageError(f"{flag} has {text!r}; give HOST:PORT, with an IPv6 address in brackets")
    host = found[1] or found[2]
    try:
        return (host if host in _ANY_HOST else addresses.resolve(host)), port
    except (OSError, UnicodeError):
        raise UsageError(
            f"{flag} has the host {host!r}, which is not known here; check it, or give its address"
        ) from None


def _settings(options: Namespace) -> MeasurementSettings:
    listen = _address("--listen", options.listen.strip())
    names = [name.strip() for name in options.peers.split(",")]
    peers = {name: _address("--peers", name, listen[1]) for name in names}
    if len(set(peers.values())) < len(names):
        raise UsageError("--peers has a node twice; list each once")
    if len(peers) < 2 or any(host in _ANY_HOST for host, _ in peers.values()):
        raise UsageError("--peers needs the addresses of two nodes or more, this one included")
    is_anywhere = listen[0] in _ANY_HOST
    own = [
        name
        for name, at in peers.items()
        if at == listen or (is_anywhere and at[1] == listen[1] and addresses.is_local(at[0]))
    ]
    if len(own) != 1:
        raise UsageError(f"--listen {options.listen} must be one of --peers; give every node the whole list")
    if addresses.is_loopback(listen[0]) and not all(addresses.is_loopback(host) for host, _ in peers.values()):
        is_anywhere = True  # Debian gives a host's own name a loopback address
    reference = names[0] if options.reference is None else options.reference.strip()
    if reference not in peers:
        raise UsageError(f"--reference is {reference!r}; choose one of {', '.join(names)}")
    token = os.environ.get("SAMESTEP_TOKEN", "").strip()
    if not token:
        say("warning: with no SAMESTEP_TOKEN, anyone who knows the list of peers can forge probes")
    secret = "\n".join([token, reference, "pairs" if options.no_mesh else "mesh", *names])
    return MeasurementSettings(
        peers,
        own[0],
        (addresses.EVERYWHERE, listen[1]) if is_anywhere else listen,
        reference,
        secret,
        not options.no_mesh,
    )


def _measure(options: Namespace) -> ClockReading:
    settings = _settings(options)
    wall = SystemClock(Skew.from_environment())
    measurement = Measurement(settings, wall)
    asyncio.run(measurement.run(options.for_s or _DEFAULT_S))
    reading = measurement.reading or ClockReading(settings.reference, wall.now_ns(), {}, is_mesh=settings.is_mesh)
    lines = {name: reading.lines.get(name) for name in settings.peers}
    unknown = [name for name, line in lines.items() if line is None]
    if unknown:
        who = f"no offset for {', '.join(unknown)}" if measurement.reading else f"no answer from {settings.reference}"
        foreign = measurement.prober.foreign_packets
        ignored = f" ({foreign} packets with other options or another secret were ignored)" if foreign else ""
        say(
            f"{who}{ignored}; run the command on all nodes at once, for a few seconds, with the same options and "
            "SAMESTEP_TOKEN, and let UDP and TCP through on these ports"
        )
    return msgspec.structs.replace(reading, lines=lines)
