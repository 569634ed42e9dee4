"""`samestep run`."""

import argparse
import asyncio
import ipaddress
import re
from argparse import ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samestep._agent.cluster.node import run_node
from samestep._agent.cluster.status_port import ANY_PORT
from samestep._cli import accelerate_config, cluster_settings, run_settings, torchrun_flags
from samestep._cli.parsing import Parser, count, duration
from samestep._protocol.cluster import Address
from samestep._rundir.run_directory import RunDirectory
from samestep._snapshots.checkpoints.directory import parse_location
from samestep._transport.addresses import LOOPBACK


def _steps_or_off(text: str) -> int:
    if text.strip().lower() == "off":
        return 0
    if not text.strip().isdecimal() or not 0 < int(text) <= 10**9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps from 1, or off")
    return int(text)


def _interval(text: str) -> float | str | None:
    if text == "off":
        return None
    return text if text == "auto" else duration(text)


def _page_address(text: str) -> Address | None:
    if text == "off":
        return None
    found = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]+)):)?(\d{1,5})", text)
    if found and int(found[3]) <= 65535:
        host = (found[1] or found[2] or LOOPBACK).replace("localhost", LOOPBACK)
        with suppress(ValueError):
            return str(ipaddress.ip_address(host)), int(found[3])
    raise ArgumentTypeError(f"can't read {text!r}; give off, a port, or an IP address and a port such as 0.0.0.0:9470")


def add_options(parser: Parser, spares: int = 0) -> None:
    add = parser.add_argument_group("samestep's options (durations are 90, 90s, 15m or 2h)").add_argument
    add("--spares", type=count, default=spares, metavar="N", help=f"spare workers on this node (default: {spares})")
    add("--run-dir", "--run_dir", metavar="DIR", help="the event log and checkpoints; a stopped run's resumes it")
    add("--node-name", "--node_name", metavar="NAME", help="this node's name (default: the host name)")
    add("--hang-timeout", "--hang_timeout", type=duration, metavar="T",
        help="how long a silent or stuck rank may hold up the others (default: from the job's step times)")  # fmt: skip
    add("--spare-timeout", "--spare_timeout", type=duration, default=600.0, metavar="T",
        help="how long to wait for a spare, before saving and exiting with status 75 (default: 10m)")  # fmt: skip
    add("--checkpoint-every", "--checkpoint_every", type=_interval, metavar="T",
        help="background checkpoints, for the loss of the whole job: a duration or auto (default: off)")  # fmt: skip
    add("--backup-every", "--backup_every", type=_steps_or_off, default=1, metavar="N",
        help="back up state with no replica every N steps, or off; a failure may redo N (default: 1)")  # fmt: skip
    add("--accelerate-config", "--accelerate_config", metavar="FILE",
        help="apply the YAML file that `accelerate launch --config_file` takes")  # fmt: skip
    torchrun_flags.add_to(parser)


def make_parser() -> Parser:
    parser = Parser(
        "run",
        "Runs a training script in place of torchrun, and replaces any worker or node that fails.",
        "samestep run --nproc-per-node 8 --spares 1 train.py --lr 3e-4",
        usage="%(prog)s [options] SCRIPT [ARGS]",
    )
    parser.add_argument(
        "--health", metavar="FILE", help="thresholds for the health checks, and your own checks, in TOML"
    )
    parser.add_argument(
        "--checkpoint-dir",
        "--checkpoint_dir",
        metavar="PATH_OR_URL",
        help="where checkpoints go: a path, or a URL that fsspec opens (default: RUN/checkpoints)",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="if a recovery is inexact, or state can't be carried, save the last exact step and exit with status 1",
    )
    parser.add_argument(
        "--node-domain",
        "--node_domain",
        metavar="NAME",
        help="this node's NVLink domain or rack, for placing spares and backups (default: from Kubernetes or Slurm)",
    )
    parser.add_argument(
        "--clock-reference", metavar="NODE", help="whose time the job's events are on (default: the coordinator's)"
    )
    parser.add_argument(
        "--clock-mode",
        choices=("mesh", "pairs", "off"),
        default="mesh",
        help="compare the nodes' clocks with the correction over all pairs, without it, or not at all (default: mesh)",
    )
    parser.add_argument(
        "--transparent", action="store_true", help="planned moves for a script with no samestep line, by CRIU"
    )
    parser.add_argument(
        "--status-page",
        "--status_page",
        type=_page_address,
        default=ANY_PORT,
        metavar="[IP:]PORT",
        help="where the coordinator serves its page and /metrics, to anyone, or off (default: a free port on loopback)",
    )
    add_options(parser)
    return parser


def parse(parser: Parser, arguments: list[str]) -> tuple[Namespace, list[str]]:
    flags, command = torchrun_flags.split_at_script(parser, arguments)
    options = parser.parse_args(flags)
    options.accelerate_settings = {}
    if options.accelerate_config is not None:
        options.accelerate_settings = accelerate_config.apply(options, torchrun_flags.given_in(parser, flags))
    return options, command


def main(arguments: list[str]) -> int:
    options, command = parse(make_parser(), arguments)
    cluster_settings.take_defaults_from_scheduler(options)
    try:
        return _run(options, command)
    except Exception as error:
        if options.rdzv_backend != "kubernetes":
            raise
        from samestep._agent.cluster import pod_exit

        status = pod_exit.status_after(error, options.rdzv_id)
        if status is None:
            raise
        return status


def _run(options: Namespace, command: list[str]) -> int:
    checkpoint_dir = parse_location(options.checkpoint_dir) if options.checkpoint_dir else None
    agent = run_settings.agent_settings(options, command)
    run = RunDirectory(Path(options.run_dir).absolute()) if options.run_dir else None
    rendezvous = None
    token = None
    if not agent.is_alone:
        rendezvous = cluster_settings.rendezvous(options)
        token = cluster_settings.token(options)
    job = replace(run_settings.job_settings(options, agent), page=options.status_page, checkpoint_dir=checkpoint_dir)
    return asyncio.run(run_node(agent, job, rendezvous, run, token))
