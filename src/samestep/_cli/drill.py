"""`samestep drill`."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.live import Live

from samestep._cli import run as run_command
from samestep._cli import run_settings, torchrun_flags
from samestep._cli.parsing import Parser, count
from samestep._import_hooks import mentions_samestep, mentions_trainer
from samestep._protocol.drill import FaultMoment
from samestep._protocol.errors import SamestepError, UsageError
from samestep._protocol.messages import Status
from samestep._protocol.nccl_variables import ARITHMETIC
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.drill.plan import KINDS, PlannedFault, plan_faults
from samestep._tools.drill.runs import FaultInjector, ScriptRun
from samestep._tools.drill.traces import find_first_difference, read_outline
from samestep._tools.drill.view import DrillView
from samestep._tools.report.summary import summarize
from samestep._tools.report.views import plain, show_outline

_OWN_OPTIONS = ("spares", "node_name", "hang_timeout", "spare_timeout", "checkpoint_every")
_Digests = dict[str, dict[str, str | int]]  # by rank


@dataclass(frozen=True)
class _Result:
    """How the run with faults compares with the one without."""

    ranks: int
    differing_ranks: list[str]
    faults_planned: int
    faults_injected: int
    diagnosis: str

    @property
    def has_passed(self) -> bool:
        return not self.differing_ranks and self.faults_injected >= self.faults_planned

    def describe(self, directory: RunDirectory) -> str:
        if self.has_passed:
            return f"SAME BITS: weights and optimizer state equal the undisturbed run's on all {self.ranks} ranks"
        if self.differing_ranks:
            return f"DIFFERENT BITS on rank {', '.join(self.differing_ranks)}. {self.diagnosis}"
        return (
            f"INCOMPLETE: only {self.faults_injected} of {self.faults_planned} faults were injected; "
            f"see {directory.path}"
        )


def _kinds(text: str) -> list[str]:
    kinds = text.split(",")
    if not set(kinds) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(KINDS)}, as in kill,move")
    return kinds


def _make_parser() -> Parser:
    parser = Parser(
        "drill",
        "Runs a script under plain torchrun, then under samestep while killing and moving its ranks,\n"
        "and says whether the two ended with the same bits. The exit status is 0 if they did.",
        "samestep drill --nproc-per-node 4 train.py --steps 200",
        usage="%(prog)s [options] SCRIPT [ARGS]",
    )
    parser.add_argument("--faults", type=count, default=6, metavar="N", help="how many to inject (default: 6)")
    parser.add_argument(
        "--kinds", type=_kinds, default=["kill", "move"], help="of kill, move, freeze (default: kill,move)"
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the ranks and the moments (default: 0)")
    run_command.add_options(parser, spares=1)
    return parser


def main(arguments: list[str]) -> int:
    options, command = run_command.parse(_make_parser(), arguments)
    settings = run_settings.agent_settings(options, command)
    if not settings.is_alone:
        raise UsageError("a drill runs on one node; leave out --nnodes")
    ranks = settings.workers
    kinds = [kind for kind in options.kinds if kind != "move" or options.spares]
    if not options.faults or not kinds:
        raise UsageError("the drill would inject nothing; it needs --faults 1 or more, and a spare for moves")
    directory = RunDirectory(Path(options.run_dir).absolute()) if options.run_dir else RunDirectory.new()
    if directory.log.exists() or (directory.path / "drill").exists():
        raise SamestepError(f"{directory.path} has been used; a drill needs a new --run-dir")
    shared = [*torchrun_flags.write(options), *command]
    own = [f"--{name.replace('_', '-')}={value}" for name in _OWN_OPTIONS if (value := getattr(options, name))]
    console = Console(soft_wrap=True)
    with Live(console=Console(), auto_refresh=False, transient=True) as live:
        view = DrillView(live.console, live)
        view.begin("1/2  plain torchrun, with no failure")
        torchrun = [sys.executable, "-m", "torch.distributed.run", *torchrun_flags.write(options)]
        if run_settings.chooses_a_port(options):
            torchrun.append("--standalone")  # torch 2.11 would take port 29500, which another job may have
        torchrun += _with_digests(command)
        folder = directory.path / "drill"
        expected = _run_undisturbed(torchrun, folder / "plain", view)
        first, last = (min(int(rank[name]) for rank in expected.values()) for name in ("first_step", "steps"))
        if last <= first:
            raise SamestepError("the script made no step; mark its step function with @job.step")
        faults = plan_faults(options.faults, first, last, ranks, kinds, options.seed, read_outline(folder / "plain"))
        view.begin(f"2/2  samestep, with {len(faults)} faults{_name_moments(faults)}")
        ours = [sys.executable, "-P", "-m", "samestep", "run", *own]
        with_faults = [*ours, f"--run-dir={directory.path}", *shared]
        found = _run_with_faults(with_faults, directory, view, faults, last, options.spares)
        differing = _differing_ranks(expected, found)
        without_faults = [*ours, f"--run-dir={folder / 'run'}", *shared]
        diagnosis = _diagnose(torchrun, without_faults, folder, expected, view) if differing else ""
    report = summarize(directory.events())
    console.print(show_outline(report), soft_wrap=False)
    suspects = list(dict.fromkeys([*report["uncarried"], *report["inexact"]]))
    for text in suspects:
        console.print(plain(f"{'Suspected' if differing else 'Warning'}: {text}", "yellow"))
    if differing and not suspects:
        console.print(plain("samestep noticed no state that it can't carry, and no inexact recovery"))
    result = _Result(len(expected), differing, len(faults), len(report["incidents"]), diagnosis)
    console.print(plain(result.describe(directory), "bold green" if result.has_passed else "bold red"))
    return 0 if result.has_passed else 1


def _name_moments(faults: list[PlannedFault]) -> str:
    named = [f"{fault.moment} after step {fault.step}" for fault in faults if fault.moment != FaultMoment.STEP]
    return f", with kills aimed at {', '.join(named)}" if named else ""


def _differing_ranks(expected: _Digests, found: _Digests) -> list[str]:
    differing = (rank for rank in expected if found.get(rank, {}).get("digest") != expected[rank]["digest"])
    return [rank.removeprefix("rank") for rank in differing]


def _diagnose(torchrun: list[str], without_faults: list[str], folder: Path, expected: _Digests, view: DrillView) -> str:
    def locate(reference: str, other: str) -> str:
        first = find_first_difference(folder / reference, folder / other, len(expected))
        return f" They first differ after {first.describe()}." if first else ""

    view.begin("The bits differ: plain torchrun again, to see whether the script repeats itself")
    if _differing_ranks(expected, _run_undisturbed(torchrun, folder / "again", view)):
        return (
            "The script does not repeat itself: two plain runs end with different bits."
            f"{locate('plain', 'again')} Seed it, and use deterministic kernels."
        )
    reference = "plain"
    if not read_outline(folder / reference).loading_s:
        reference = "undisturbed"
        view.begin("samestep with no fault, since a Trainer's plain run leaves no digests of its steps")
        if _differing_ranks(expected, _run_undisturbed(without_faults, folder / reference, view)):
            return "The plain run repeats itself, and samestep changes its bits even with no fault; please report this."
    where = locate(reference, "faults") or " They agree after every step, so what follows the last one differs."
    return f"The plain run repeats itself, and the run with faults does not match it.{where} Attach what is lost."


def _with_digests(command: list[str]) -> list[str]:
    """Wraps a Trainer's script, which attaches nothing and so would leave no digests to compare under torchrun."""
    script = Path(command[0])
    needs_one = script.is_file() and mentions_trainer(script) and not mentions_samestep(script)
    return ["-m", "samestep._integrations.plain_run", *command] if needs_one else command


def _results(run: ScriptRun, name: str) -> _Digests:
    status = run.wait()
    if status:
        output = "\n".join(run.last_lines(40))
        raise SamestepError(f"the run {name} exited with status {status}. The end of {run.log}:\n{output}")
    digests = run.digests()
    if not digests:
        raise SamestepError("the script left nothing to compare; it must call attach() or a Trainer, and exit normally")
    return digests


def _run_undisturbed(command: list[str], folder: Path, view: DrillView) -> _Digests:
    def draw() -> None:
        if view.is_due():
            view.draw(run.last_lines(3))

    variables = {name: os.environ.get(name, value) for name, value in ARITHMETIC.items()}
    with ScriptRun(command, folder, variables, draw) as run:
        return _results(run, "with no fault")


def _run_with_faults(
    command: list[str], directory: RunDirectory, view: DrillView, faults: list[PlannedFault], steps: int, spares: int
) -> _Digests:
    def draw() -> None:
        if view.is_due():
            injector.refresh()
            status = injector.status or Status("starting", 0, ())
            output = [line for line in run.last_lines(12) if not line.startswith("samestep:")][-3:]
            view.draw(output, status.state, status.step, steps, summarize(directory.events())["incidents"])

    with ScriptRun(command, directory.path / "drill" / "faults", {"SAMESTEP_GATE": str(faults[0].step)}, draw) as run:
        injector = FaultInjector(run, directory, faults, steps, spares)
        injector.inject_all()
        return _results(run, "with faults")
