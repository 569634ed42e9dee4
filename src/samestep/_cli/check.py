"""`samestep check`."""

import asyncio
import json
import os
import threading
from argparse import SUPPRESS, Namespace

import msgspec

from samestep._agent.children import Children
from samestep._agent.cluster.rendezvous import Rendezvous
from samestep._agent.health import active, sweep
from samestep._agent.health.config import Config
from samestep._agent.health.monitor import Monitor
from samestep._agent.health.readings import CheckResult
from samestep._cli import cluster_settings, torchrun_flags
from samestep._cli.monitor import add_options, as_json, as_text, configure
from samestep._cli.parsing import Parser
from samestep._protocol.errors import UsageError
from samestep._protocol.health import Action, HealthVerdict

_RENDEZVOUS_HELP = {
    "nnodes": "how many nodes run this check together",
    "rdzv_endpoint": "HOST[:PORT] of one of them",
    "rdzv_conf": "join_timeout=SECONDS, to wait for the others (default: 300)",
}


def _parse(arguments: list[str]) -> Namespace:
    parser = Parser(
        "check",
        "Tests this node once: arithmetic, memory, bandwidth, GPUs, the kernel log and network ports.\n"
        "With --nnodes, run on every node, it also tests the network between them. Exits with 0 if all is well.",
        "samestep check --nnodes 4 --rdzv-endpoint gpu-01",
    )
    add_options(parser)
    ours = len(parser._actions)
    torchrun_flags.add_to(parser)
    for action in parser._actions[ours:]:  # all are taken, so that one set of flags serves `run` and `check`
        action.help = _RENDEZVOUS_HELP.get(action.dest, SUPPRESS)
    parser.set_defaults(nnodes="1")  # not a job's PET_NNODES, or a check inside its pod would wait for the others
    options = parser.parse_args(arguments)
    if options.kernel_log and (os.path.isdir(options.kernel_log) or not os.access(options.kernel_log, os.R_OK)):
        raise UsageError(f"can't read the file {options.kernel_log}; check --kernel-log")
    if options.sysfs and not os.path.isdir(options.sysfs):
        raise UsageError(f"there is no directory {options.sysfs}; check --sysfs")
    return options


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    node, config = configure(options)
    nodes = cluster_settings.count_nodes(options)[0]
    # The network is tested first, while no node's CPUs are busy with its other checks.
    network = _sweep(options, node, nodes, config) if nodes > 1 else sweep.Result()
    trials, verdicts, skipped = asyncio.run(_check_node(node, config))
    verdicts += network.verdicts
    is_healthy = all(verdict.action in (Action.IGNORE, Action.RESTART) for verdict in verdicts)
    if options.json:
        checks = [
            {"device": device, "check": trial.check, "ok": trial.ok, "detail": trial.detail}
            for device, found in trials.items()
            for trial in found
        ]
        answer = {
            "node": node,
            "healthy": is_healthy,
            "verdicts": list(map(as_json, verdicts)),
            "checks": checks,
            "links": msgspec.to_builtins(network.links),
            "skipped": skipped,
        }
        print(json.dumps(answer))
    else:
        _print_checks(trials, network)
        for line in [*(f"skipped {text}" for text in skipped), *map(as_text, verdicts)]:
            print(line)
        print("healthy" if is_healthy else "not healthy")
    return int(not is_healthy)


def _print_checks(trials: dict[str, list[CheckResult]], network: sweep.Result) -> None:
    for device, found in trials.items():
        for trial in found:
            print(f"{'ok' if trial.ok else 'FAILED':8}{trial.check} on {device}: {trial.detail}")
    rates = [link.gbit_s for link in network.links]
    if rates:
        print(f"{'FAILED' if network.verdicts else 'ok':8}fabric: {min(rates):.3g} to {max(rates):.3g} Gbit/s over TCP")


async def _check_node(node: str, config: Config) -> tuple[dict[str, list[CheckResult]], list[HealthVerdict], list[str]]:
    children = Children()
    verdicts = list[HealthVerdict]()
    monitor = Monitor(node, config, children.start, verdicts.append, is_once=True)
    try:
        await monitor.poll()
        trials = await active.check_devices(monitor, [gpu for gpu in monitor.gpus if not gpu.lost], is_quick=False)
        await monitor.poll(with_commands=False)  # for errors that the tests caused, and for rates
    finally:
        await children.end_all()
    return trials, verdicts, sorted(monitor.blind_spots.values())


def _sweep(options: Namespace, node: str, nodes: int, config: Config) -> sweep.Result:
    if options.rdzv_backend not in ("static", "c10d"):
        raise UsageError("the fabric check meets at one of its nodes; use --rdzv-backend c10d and --rdzv-endpoint HOST")
    secret = os.environ.get("SAMESTEP_TOKEN", "").strip()
    if not secret:
        raise UsageError("a check of several nodes needs a secret; set the same SAMESTEP_TOKEN on every node")
    rendezvous = Rendezvous(cluster_settings.endpoint(options))
    timeout_s = cluster_settings.seconds(options, "join_timeout", "timeout", default=300.0)
    caller = None
    listener = rendezvous.bind_endpoint()
    if listener:
        arguments = listener, nodes, secret, timeout_s, config.limits.fabric_gbit_s
        caller = threading.Thread(target=sweep.lead_sweep, args=arguments, daemon=True)
        caller.start()
    try:
        return sweep.join_sweep(node, nodes, rendezvous.endpoint, rendezvous.listen_on, secret, timeout_s)
    finally:
        if caller:
            caller.join(timeout=10)  # the others have yet to hear the result
