"""`samestep monitor`."""

import asyncio
import signal
import socket
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec

from samestep._agent.children import Children
from samestep._agent.health.config import Config, read_config
from samestep._agent.health.monitor import Monitor
from samestep._agent.health.shared_verdicts import VerdictPublisher, write_file
from samestep._agent.schedulers import standalone
from samestep._agent.schedulers.base import FailureWarning
from samestep._cli.parsing import Parser
from samestep._coordinator.recording import say
from samestep._protocol.errors import UsageError
from samestep._protocol.health import Action, HealthVerdict
from samestep._transport.tasks import run_until_first_ends
from samestep._transport.threads import in_thread


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--health", metavar="FILE", help="thresholds and checks of your own, in TOML")
    add("--kernel-log", metavar="FILE", help="what dmesg or journalctl wrote (default: /dev/kmsg)")
    add("--sysfs", metavar="DIR", help="where sysfs is, or a copy of it (default: /sys)")
    add("--node-name", "--node_name", metavar="NAME", help="this node's name (default: the host name)")


def configure(options: Namespace) -> tuple[str, Config]:
    given = {name: path for name in ("kernel_log", "sysfs") if (path := getattr(options, name))}
    return options.node_name or socket.gethostname(), msgspec.structs.replace(read_config(options.health), **given)


def as_json(verdict: HealthVerdict) -> dict[str, object]:
    return {name: getattr(verdict, name) for name in ("node", "action", "sign", "subject", "reason", "evidence")}


def as_text(verdict: HealthVerdict) -> str:
    return "\n".join([verdict.describe(), *(f"    {line}" for line in verdict.evidence)])


def main(arguments: list[str]) -> int:
    parser = Parser(
        "monitor",
        "Watches this node's GPUs, kernel log and network ports until it is stopped, and prints each verdict.",
        "samestep monitor --health health.toml",
    )
    add_options(parser)
    parser.add_argument(
        "--publish", action="store_true", help=f"pass verdicts to this node's jobs, in {Config().verdict_file}"
    )
    options = parser.parse_args(arguments)
    node, config = configure(options)
    publishers = [VerdictPublisher(write) for write in standalone.report_writers()]
    if options.publish:
        publishers.append(_publish_to_file(Path(config.verdict_file)))
    asyncio.run(_watch(node, config, options.json, publishers))
    return 0


def _publish_to_file(path: Path) -> VerdictPublisher:
    publisher = VerdictPublisher(partial(write_file, path))
    try:
        publisher.update([])
    except OSError as error:
        raise UsageError(
            f"can't write {path} ({error.strerror}); run as root, or set verdict_file in --health"
        ) from None
    return publisher


async def _keep_publishing(monitor: Monitor, publisher: VerdictPublisher) -> None:
    warning = FailureWarning("for now the jobs on this node don't get its verdicts")
    await monitor.has_polled.wait()
    while True:
        with warning.tolerated():
            await in_thread(partial(publisher.update, monitor.verdicts_to_share()))
        await asyncio.sleep(monitor.config.every_s)


async def _watch(node: str, config: Config, is_json: bool, publishers: list[VerdictPublisher]) -> None:
    def on_verdict(verdict: HealthVerdict) -> None:
        line = msgspec.json.encode({"time": time.time(), **as_json(verdict)}).decode() if is_json else as_text(verdict)
        print(line, flush=True)
        if verdict.action == Action.LEAVE:
            take_out_of_service(verdict.reason)

    take_out_of_service = standalone.for_monitor()
    children = Children()
    stop = asyncio.Event()
    monitor = Monitor(node, config, children.start, on_verdict)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        publishing = [_keep_publishing(monitor, publisher) for publisher in publishers]
        await run_until_first_ends(monitor.run(), _report_skipped_sources(monitor), *publishing, stop.wait())
    finally:
        await children.end_all()


async def _report_skipped_sources(monitor: Monitor) -> None:
    await monitor.has_polled.wait()
    say(f"watching node {monitor.node}")
    reported: set[str] = set()
    while True:
        for source in monitor.blind_spots.keys() - reported:
            reported.add(source)
            say(f"health checks run without {monitor.blind_spots[source]}")
        await asyncio.sleep(monitor.config.every_s)
