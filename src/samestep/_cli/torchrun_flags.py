"""torchrun's command line: its flags in both spellings, and its PET_* variables."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

from samestep._protocol.errors import UsageError

_NO_EFFECT = "accepted for torchrun's sake; has no effect"


def _filters(text: str) -> list[str]:
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")]


# The name, its type (None for a switch), the default, and the help.
_FLAGS: list[tuple[str, Callable[[str], Any] | None, Any, str]] = [
    ("nnodes", str, "1:1", "how many nodes train, or MIN:MAX; more wait as spares"),
    ("nproc-per-node", str, "1", "workers on this node: a number, or auto, cpu or gpu"),
    ("rdzv-backend", str, "static", "static, c10d, etcd or kubernetes"),
    ("rdzv-endpoint", str, "", "HOST[:PORT] of the first node, or of etcd"),
    ("rdzv-id", str, "none", "the job's name, the same on every node"),
    ("rdzv-conf", str, "", "KEY=VALUE pairs, such as join_timeout=900"),
    ("standalone", None, False, "choose a free port and a run id"),
    ("max-restarts", int, 0, "how often to start the script again from scratch; recoveries don't count"),
    ("monitor-interval", float, 0.1, _NO_EFFECT),
    ("start-method", str, "spawn", _NO_EFFECT),
    ("event-log-handler", str, "null", _NO_EFFECT),
    ("role", str, "default", "the workers' ROLE_NAME"),
    ("module", None, False, "run SCRIPT as a module, like python -m"),
    ("no-python", None, False, "run SCRIPT as a program, unprotected"),
    ("run-path", None, False, "run SCRIPT as a Python file, whatever --no-python and --module say"),
    ("log-dir", str, None, "where workers' log files go (default: logs/ in the run directory)"),
    ("redirects", str, "0", "send output to the log files: 1 stdout, 2 stderr, 3 both; or by rank, as in 0:1,1:3"),
    ("tee", str, "0", "the same, and show it on the console too"),
    ("log-line-prefix-template", str, "", "before each teed line; has ${role_name} ${local_rank} ${rank} ${hostname}"),
    ("local-ranks-filter", str, "", "show only these ranks' output, as in 0,2"),
    ("duplicate-stdout-filters", _filters, [], "copy teed stdout lines that hold one of these texts to a file"),
    ("duplicate-stderr-filters", _filters, [], "the same for stderr"),
    ("node-rank", int, 0, "with the static backend: this node's index"),
    ("master-addr", str, "127.0.0.1", "the first node, if no --rdzv-endpoint is given"),
    ("master-port", int, None, "its port (default: 29500, or with one node a free one)"),
    ("local-addr", str, None, "this node's address, if it is the first"),
    ("logs-specs", str, None, "only torchrun's default is supported"),
    ("numa-binding", str, None, "bind each worker to the CPUs near its GPU"),
    ("signals-to-handle", str, "SIGTERM,SIGINT,SIGHUP,SIGQUIT", "signals that save the step and stop the job"),
    ("shutdown-timeout", int, None, "seconds that workers get between such a signal and SIGKILL (default: 30)"),
    ("virtual-local-rank", None, False, "give each worker LOCAL_RANK=0 and only its own GPU"),
]
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}
_CHOICES = {
    "start-method": ["spawn", "fork", "forkserver"],
    "numa-binding": ["node", "socket", "exclusive", "core-complex"],
}
_WITHOUT_VARIABLE = ("logs-specs", "numa-binding")


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("torchrun's options (--a_b works for --a-b, and PET_A_B sets its default)")
    for name, kind, default, text in _FLAGS:
        dest = name.replace("-", "_")
        spellings = [*filter(None, [_SHORT.get(name)]), *dict.fromkeys([f"--{name}", f"--{dest}"])]
        given = None if name in _WITHOUT_VARIABLE else os.environ.get(f"PET_{dest.upper()}")
        if kind is None:
            if given is not None and not given.strip().isdigit():
                raise UsageError(f"PET_{dest.upper()} is {given!r}; set it to 0 or 1")
            group.add_argument(*spellings, action="store_true", default=bool(int(given or 0)), help=text)
        else:
            metavar = None if name in _CHOICES else "X"
            default = default if given is None else given
            group.add_argument(
                *spellings, type=kind, default=default, choices=_CHOICES.get(name), metavar=metavar, help=text
            )


def given_in(parser: argparse.ArgumentParser, flags: Sequence[str]) -> set[str]:
    """The options that a flag or a variable sets, even if to the default."""
    names = [name.replace("-", "_") for name, *_ in _FLAGS]
    options = parser.parse_args(flags, argparse.Namespace(**dict.fromkeys(names)))  # so they get no default
    return {name for name in names if getattr(options, name) is not None or f"PET_{name.upper()}" in os.environ}


def write(options: argparse.Namespace) -> list[str]:
    """The flags that would give these options again."""
    flags = []
    for name, kind, default, _ in _FLAGS:
        value = getattr(options, name.replace("-", "_"))
        if value != default and (kind or value):
            text = ",".join(item.replace(",", ",,") for item in value) if kind is _filters else value
            flags.append(f"--{name}={text}" if kind else f"--{name}")
    return flags


def split_at_script(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separates our flags from the script and its arguments.

    This comes before parsing, or a script's own `--log 3` would be taken for an ambiguous prefix of one of ours.
    """
    actions = parser._option_string_actions
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        word = arguments[index]
        if word == "--":
            return list(arguments[:index]), list(arguments[index + 1 :])
        name = word.partition("=")[0]
        if word.startswith("--") and not any(flag.startswith(name) for flag in actions):
            parser.error(f"there is no option {name}")
        matches = [actions[word]] if word in actions else [a for flag, a in actions.items() if flag.startswith(word)]
        index += 2 if matches and matches[0].nargs != 0 else 1
    return list(arguments[:index]), list(arguments[index:])
