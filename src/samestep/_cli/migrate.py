"""`samestep migrate`."""

from samestep._cli.parsing import Parser
from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._rundir.run_directory import RunDirectory


def main(arguments: list[str]) -> int:
    parser = Parser(
        "migrate",
        "Moves a rank to a spare. The spare gets ready while the job trains, and no step is redone.",
        "samestep migrate --rank 2",
    )
    parser.add_run()
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "--rank", type=int, metavar="R", help="the rank to move; with no spare on its node, that whole node"
    )
    target.add_argument("--node", metavar="NAME", help="move every rank off this node")
    options = parser.parse_args(arguments)
    run = RunDirectory.find(options.run)
    outcome = ask(run, m.AskMove(options.rank, options.node))
    if outcome is None and run.is_claimed():
        raise SamestepError(f"the coordinator of {run.path} can't be reached; see `samestep status`, and ask again")
    if not isinstance(outcome, m.Outcome):
        raise SamestepError(f"no job is running in {run.path}; name the directory of one that is")
    if not outcome.ok:
        raise SamestepError(outcome.text)
    print(outcome.text)
    return 0
