"""Checks a `run` command line, and turns it into settings."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from argparse import Namespace
from dataclasses import replace
from importlib.metadata import version

from samestep._agent.criu import cuda, self_test
from samestep._agent.devices import find_gpus
from samestep._agent.health.config import read_config
from samestep._agent.program import with_program
from samestep._agent.settings import STDERR, STDOUT, AgentSettings, LogSettings
from samestep._cli import cluster_settings
from samestep._protocol.errors import SamestepError, UsageError
from samestep._protocol.settings import JobSettings
from samestep._protocol.urls import is_url

_COUNT_DEVICES = "import sys; from torch.distributed.run import determine_local_world_size as n; print(n(sys.argv[1]))"


def job_settings(options: Namespace, agent: AgentSettings) -> JobSettings:
    gate = os.environ.pop("SAMESTEP_GATE", None)  # how a drill holds the job before its first fault
    return JobSettings(
        workers=agent.workers,
        nodes=agent.nodes[0],
        most_nodes=agent.nodes[1],
        spare_nodes=0 if agent.is_alone else cluster_settings.spare_nodes(options),
        command=agent.command,
        program=agent.program,
        run_id="" if agent.is_alone else agent.run_id,
        version=version("samestep"),
        join_timeout_s=cluster_settings.seconds(options, "join_timeout", "timeout", default=options.spare_timeout),
        last_call_s=cluster_settings.seconds(options, "last_call_timeout", default=30.0),
        max_restarts=options.max_restarts,
        hang_timeout_s=options.hang_timeout,
        spare_timeout_s=options.spare_timeout,
        shutdown_timeout_s=agent.shutdown_timeout_s,
        checkpoint_every_s=options.checkpoint_every,
        backup_every=options.backup_every,
        is_transparent=agent.is_transparent,
        is_strict=agent.is_strict,
        hold_step=None if gate is None else int(gate),
        health_policy=agent.health.job,
        settle_s=2 * agent.health.every_s,
        clock_mode=getattr(options, "clock_mode", "mesh"),
        clock_reference=getattr(options, "clock_reference", None),
    )


def agent_settings(options: Namespace, command: list[str]) -> AgentSettings:
    if is_url(options.run_dir or ""):
        raise UsageError("--run-dir must be a path; to keep checkpoints at a URL, give that as --checkpoint-dir")
    is_module = options.module and not options.run_path
    no_python = options.no_python and not options.run_path
    _check_script(command, is_module, no_python)
    nodes = cluster_settings.count_nodes(options)
    if nodes[1] == 1 and options.nnodes not in ("1", "1:1"):
        print(
            f"samestep: --nnodes {options.nnodes}: the job keeps the size that it starts with, 1 node", file=sys.stderr
        )
    if options.max_restarts < 0:
        raise UsageError("--max-restarts can't be negative; use 0 or more")
    if options.logs_specs not in (None, "default"):
        raise UsageError("--logs-specs plugins are not supported; use --log-dir, --redirects and --tee")
    workers = count_workers(options.nproc_per_node)
    run_id, master_addr, master_port = _rendezvous(options) if nodes[1] == 1 else (options.rdzv_id, "", 0)
    settings = AgentSettings(
        command=tuple(command),
        is_module=is_module,
        no_python=no_python,
        python=os.environ.get("PYTHON_EXEC", ""),
        node=options.node_name or socket.gethostname(),
        is_named=bool(options.node_name),
        domain=cluster_settings.node_domain(options),
        node_rank=cluster_settings.node_rank(options) if nodes[1] > 1 else None,
        nodes=nodes,
        workers=workers,
        spares=options.spares,
        role=options.role,
        run_id=run_id,
        master_addr=master_addr,
        master_port=master_port,
        max_restarts=options.max_restarts,
        signals=_signals(options.signals_to_handle),
        shutdown_timeout_s=_shutdown_timeout_s(options.shutdown_timeout),
        virtual_local_rank=options.virtual_local_rank,
        numa_binding=options.numa_binding,
        is_strict=getattr(options, "strict", False),
        logs=_log_settings(options, workers),
        health=read_config(getattr(options, "health", None)),  # a drill has no such flag
    )
    settings = with_program(settings, options.accelerate_settings)
    return _make_transparent(settings, options) if getattr(options, "transparent", False) else settings


def _make_transparent(settings: AgentSettings, options: Namespace) -> AgentSettings:
    if settings.no_python:
        raise UsageError("--transparent must start Python itself, to stop its collectives; leave out --no-python")
    if settings.uses_samestep():
        print("samestep: this script is protected as it is, so --transparent is not used", file=sys.stderr)
        return settings
    if options.checkpoint_every:
        raise UsageError("--transparent covers planned moves only, and saves nothing; leave out --checkpoint-every")
    self_test.check()
    if find_gpus() and not shutil.which(cuda.TOOL):
        print(f"samestep: warning: {cuda.TOOL} is not on the PATH, so no rank with a GPU can move", file=sys.stderr)
    return replace(settings, is_transparent=True)


def _check_script(command: list[str], is_module: bool, no_python: bool) -> None:
    if not command:
        raise UsageError("a script is needed, as in `samestep run --nproc-per-node 4 train.py`")
    if is_module and no_python:
        raise UsageError("--module and --no-python exclude each other; use one of them")
    if no_python and not shutil.which(command[0]):
        raise UsageError(f"there is no program {command[0]!r}; check its path, and that it is executable")
    if not (no_python or is_module or os.path.exists(command[0])):
        raise UsageError(f"the script {command[0]!r} does not exist; check its path, or use -m for a module")


def count_workers(text: str) -> int:
    if text.strip().isdigit() and int(text) > 0:
        return int(text)
    if text not in ("auto", "cpu", "gpu"):
        raise UsageError(f"--nproc-per-node is {text!r}; give a number from 1, or auto, cpu or gpu")
    asked = subprocess.run(
        [sys.executable, "-P", "-c", _COUNT_DEVICES, text], capture_output=True, text=True, check=False
    )
    if asked.returncode:
        raise SamestepError(f"--nproc-per-node {text}: {asked.stderr.splitlines()[-1]} Give a number instead.")
    return int(asked.stdout.split()[-1])


def chooses_a_port(options: Namespace) -> bool:
    is_unspecified = options.rdzv_backend == "static" and not options.rdzv_endpoint and options.master_port is None
    return bool(options.standalone or is_unspecified)


def _rendezvous(options: Namespace) -> tuple[str, str, int]:
    """For a job of one node: the run id, and where the store listens."""
    host = options.local_addr or "localhost"
    if chooses_a_port(options):
        return str(uuid.uuid4()), host, 0
    if options.rdzv_backend != "static":
        return options.rdzv_id, host, 0
    return options.rdzv_id, *cluster_settings.endpoint(options)


def _signals(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise UsageError(f"--signals-to-handle can't take {name!r}; use names such as SIGTERM,SIGUSR1")
    return names


def _shutdown_timeout_s(given: int | None) -> float:
    text = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30") if given is None else str(given)
    if not text.isdigit():
        raise UsageError(f"the shutdown timeout is {text!r}; give whole seconds from 0")
    return float(text)


def _streams(flag: str, text: str, workers: int) -> tuple[int, ...]:
    if re.fullmatch(r"[0-3]", text):
        return (int(text),) * workers
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise UsageError(f"{flag} is {text!r}; give 0 to 3, or RANK:N pairs as in 0:1,1:3")
    by_rank = {int(rank): int(streams) for rank, streams in (pair.split(":") for pair in text.split(","))}
    return tuple(by_rank.get(rank, 0) for rank in range(workers))


def _log_settings(options: Namespace, workers: int) -> LogSettings:
    if not re.fullmatch(r"(\s*\d+\s*(,\s*\d+\s*)*)?", options.local_ranks_filter):
        raise UsageError(f"--local-ranks-filter is {options.local_ranks_filter!r}; give ranks as in 0,2")
    return LogSettings(
        directory=options.log_dir,
        redirects=_streams("--redirects", options.redirects, workers),
        tee=_streams("--tee", options.tee, workers),
        shown_ranks=frozenset(map(int, filter(None, options.local_ranks_filter.split(",")))),
        filters={STDOUT: tuple(options.duplicate_stdout_filters), STDERR: tuple(options.duplicate_stderr_filters)},
        prefix_template=options.log_line_prefix_template or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
    )
