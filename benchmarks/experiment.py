"""TorchTitan under one seeded schedule of failures: checkpoint restart, TorchFT and samestep, against no failure."""

import argparse
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from benchmarks import chart, incidents
from benchmarks.arms import Arm, Failure, Hosts, hosts_in_namespaces, take_turns
from benchmarks.figures import print_table, ratio_of_turns, spread
from benchmarks.models import Gpt, Llama4
from benchmarks.titan import launch

TITLES = {
    "plain": "No failure",
    "control": "Control",  # the same again, which shows the noise
    "restart": "Checkpoint restart",
    "torchft": "TorchFT",
    "samestep": "samestep",
}
UNDISTURBED = ("plain", "control")


def schedule(options):
    """Every third failure gives warning. None comes late in a turn, so that all of its cost falls in its own arm's."""
    chance = random.Random(options.seed)
    failures = []
    step = 0
    while True:
        step += chance.randint(*options.steps_between)
        if options.turn_steps < options.steps and step % options.turn_steps > 0.7 * options.turn_steps:
            step += round(0.3 * options.turn_steps)
        if step > options.steps - options.steps_between[0] // 5:
            return failures
        failures.append(Failure(step, chance.randrange(options.ranks), len(failures) % 3 == 1, chance.random()))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, epilog="What follows -- goes to the trainer.")
    parser.add_argument("--model", choices=["llama4", "gpt"], default="llama4")
    parser.add_argument("--arms", nargs="+", choices=list(TITLES)[1:], default=list(TITLES)[1:])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--steps-between", type=int, nargs=2, default=[333, 555], metavar=("LEAST", "MOST"))
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--turn-steps", type=int, default=100, help="equal to --steps: one arm after the other")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--replica-size", type=int, default=2, help="ranks that hold one copy of the model")
    parser.add_argument("--gpu", action="store_true", help="leave out the shims for CPUs, and run arm after arm")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hosts", nargs="+", default=[], help="they share --out, and have this checkout at this path")
    where.add_argument("--nodes", type=int, default=0, help="that many hosts in network namespaces; needs root")
    parser.add_argument("--shell", default="ssh -tt {host}", help="how to run a command line on a host")
    parser.add_argument("--out", type=Path, help="a new folder for logs and progress.svg")
    parser.add_argument("more", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ranks % options.replica_size or options.ranks % max(1, len(options.hosts), options.nodes):
        parser.error("--ranks must be a multiple of --replica-size and of the number of hosts")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists; name a new folder")
    options.turn_steps = options.steps if options.gpu else options.turn_steps  # one model fills a GPU
    options.out = (options.out or Path(tempfile.mkdtemp(prefix="samestep-experiment-"))).resolve()
    return options


def report(arms):
    plain = arms[0]
    costs = [incidents.measure(arm) for arm in arms]

    def row(title, cell):
        return [title, *(cell(arm, found) for arm, found in zip(arms, costs, strict=True))]

    def pauses(key, planned=False, show=lambda values: f"{median(values):.2f}"):
        def cell(_, found):
            values = [cost[key] for cost in found if cost["planned"] == planned]
            return show(values) if values else ""

        return cell

    def ours_over(without_python):
        ours = next((found for arm, found in zip(arms, costs, strict=True) if arm.name == "samestep"), None)

        def cell(arm, found):
            is_peer = ours and found and arm.name != "samestep"
            return spread(incidents.pause_ratios(ours, found, without_python)) if is_peer else ""

        return cell

    def calm_ratio(arm, _):
        struck = {failure.step // arm.turn_steps for other in arms for failure in other.failures}
        calm = [turn for turn in range(1, len(arm.turns)) if turn not in struck]
        return ratio_of_turns(*([one.turns_s()[turn] for turn in calm] for one in (arm, plain))) if calm else ""

    base_s = sum(plain.turns_s())
    rows = [
        row("Total time, s", lambda arm, _: f"{sum(arm.turns_s()):.1f}"),
        row("Over the run with no failure", lambda arm, _: ratio_of_turns(arm.turns_s(), plain.turns_s())),
        row("Time lost, s", lambda arm, _: f"{sum(arm.turns_s()) - base_s:.1f}"),
        row("Steps redone", lambda _, found: sum(cost["redone"] for cost in found)),
        row("Step time, ms", lambda arm, _: f"{1e3 * arm.step_s():.0f}"),
        row("Turns with no failure, over the plain run's", calm_ratio),
        row("Planned pause, s", pauses("pause", True, lambda values: spread(values, 2))),
        row("· of it, the copy", pauses("copy", True)),
        row("Unplanned pause, s", pauses("pause", False, lambda values: spread(values, 2))),
        *(row(f"· {phase}", pauses(phase)) for phase in incidents.PHASES),
        row("· of the start, Python and its imports", pauses("imports")),
        row("samestep's unplanned pause over it", ours_over(without_python=False)),
        row("· with Python's start left out", ours_over(without_python=True)),
        row("Same bits", lambda arm, _: "yes" if arm.digests() == plain.digests() else "no"),
    ]
    print_table(["", *(TITLES[arm.name] for arm in arms)], rows)


def main():
    options = parse_options()
    if options.model == "gpt":
        model = Gpt(options.ranks, options.more)
    else:
        assets = launch.write_assets(options.out / "assets")
        model = Llama4(assets, options.ranks, options.replica_size, not options.gpu, options.more)
    failures = schedule(options)
    print(f"{len(failures)} failures, after steps {[failure.step for failure in failures]}; logs in {options.out}")
    given = nullcontext(Hosts(options.hosts, options.shell))
    with hosts_in_namespaces(options.nodes) if options.nodes else given as hosts:
        shared = {"steps": options.steps, "turn_steps": options.turn_steps, "save_every": options.save_every}
        arms = [
            Arm(name, options.out / name, model, failures=failures * (name not in UNDISTURBED), hosts=hosts, **shared)
            for name in ["plain", *options.arms]
        ]
        take_turns(arms)
        report(arms)
    lines = {TITLES[arm.name]: incidents.progress(arm) for arm in arms if arm.name != "control"}
    (options.out / "progress.svg").write_text(chart.draw(lines, f"Steps done, with {len(failures)} failures"))


if __name__ == "__main__":
    main()
