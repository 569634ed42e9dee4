"""`samestep stacks`."""

import json
from typing import Any

import msgspec

from samestep._cli.parsing import Parser
from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._protocol.phrases import printable
from samestep._protocol.stacks import FULL, StackGroup, describe_stacks
from samestep._rundir.run_directory import RunDirectory


def _as_json(group: StackGroup) -> dict[str, Any]:
    stack = group.stack
    return {
        "ranks": group.ranks,
        "nodes": group.nodes,
        "shown_rank": group.shown,
        "waiting": stack.is_waiting,
        "note": "; ".join(filter(None, [group.role, stack.note])),
        "collectives": msgspec.to_builtins(stack.collectives),
        "threads": msgspec.to_builtins(stack.threads),
    }


def main(arguments: list[str]) -> int:
    parser = Parser(
        "stacks",
        "Shows every rank's Python stack and last collectives, with equal ranks grouped and the odd ones first.",
        "samestep stacks",
    )
    parser.add_run()
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    run = RunDirectory.find(options.run)
    stacks = ask(run, m.AskStacks())
    if stacks is None and run.is_claimed():
        raise SamestepError(f"the coordinator of {run.path} can't be reached; see `samestep status`, and ask again")
    if not isinstance(stacks, m.Stacks):
        raise SamestepError(f"no job is running in {run.path}; `samestep report` has the stacks of its past hangs")
    if options.json:
        print(json.dumps({"step": stacks.step, "groups": [_as_json(group) for group in stacks.groups]}))
    elif stacks.groups:
        lines = describe_stacks(stacks.groups, FULL).split("\n")
        print(f"at step {stacks.step}", *map(printable, lines), sep="\n")
    else:
        print("no worker is running; see `samestep status`")
    return 0
