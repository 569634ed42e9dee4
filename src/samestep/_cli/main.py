"""The `samestep` command."""

import importlib
import io
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from samestep import _logging
from samestep._protocol.errors import SamestepError, UsageError

_COMMANDS = {
    "run": "run a training script in place of torchrun, and keep it running",
    "status": "show who holds which rank, the spares and the step",
    "stacks": "show where every rank stands: its Python stack and last collectives",
    "migrate": "move a rank to a spare, with nothing redone",
    "report": "show a run's incidents, where its time went and what was saved",
    "drill": "run a script with and without failures, and compare the bits",
    "check": "test a node once, or the network between several",
    "monitor": "watch a node's GPUs, kernel log and ports",
    "goodput": "work out what failures cost a cluster under each way of recovering",
    "clock": "measure clock offsets and one-way delays between nodes",
}


def _usage() -> str:
    commands = "".join(f"  {name:9}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        "usage: samestep COMMAND [options]\n\nKeeps a PyTorch training job running through failures.\n\n"
        f"commands:\n{commands}\nexample:\n  samestep run --nproc-per-node 8 --spares 1 train.py"
    )


def _dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments else ""
    if command in ("-h", "--help", "--version"):
        print(f"samestep {version('samestep')}" if command == "--version" else _usage())
        return 0
    if command not in _COMMANDS:
        problem = f"there is no command {command!r}" if command else "a command is needed"
        raise UsageError(f"{problem}; choose one of {', '.join(_COMMANDS)}")
    status: int = importlib.import_module(f"samestep._cli.{command}").main(arguments[1:])
    return status


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from users, and the locale may be ASCII
    try:
        _logging.configure()
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except SamestepError as error:
        print(f"samestep: {error}", file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status)
