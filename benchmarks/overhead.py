"""What samestep adds to a step while nothing fails, beside plain against plain as a control."""

import argparse
import json
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import mean, median

from benchmarks.arms import Arm, hosts_in_namespaces, take_turns
from benchmarks.figures import print_table, ratio_of_turns
from benchmarks.models import DeepSpeed, Llama4, Megatron, add_gpt_options, sized_gpt
from benchmarks.titan import launch

# The steps in a turn, and the model. A window has 64 tokens.
CASES = {
    "replicas": (4, ["--batch", 16]),
    "backups": (2, ["--layout", "fsdp", "--batch", 32]),
    "short": (20, ["--batch", 4, "--layers", 2]),
    "titan": (8, None),
    "megatron": (4, None),
    "deepspeed": (2, None),
    "deepspeed-3": (2, None),
}
_UNCOUNTED_STEPS = 16
_TITLES = {"control": "Control", "samestep": "samestep", "uncaptured": "With no captures", "torchft": "TorchFT"}


def model_of(out, case, options):
    if case.startswith("deepspeed"):
        return DeepSpeed(options.ranks, stage=3 if case.endswith("3") else 2)
    if case == "megatron":
        return Megatron(options.ranks)
    arguments = CASES[case][1]
    return sized_gpt(options, arguments) if arguments else Llama4(launch.write_assets(out / "assets"), options.ranks)


def count_own_time(out, model, steps, average, hosts):
    """The milliseconds of each kind, for a rank and step."""
    all_steps = _UNCOUNTED_STEPS + steps
    take_turns([Arm("counted", out / "counted", model, all_steps, _UNCOUNTED_STEPS, spares=0, hosts=hosts)])
    own = [step for path in (out / "counted").glob("own-*") for step in json.loads(path.read_text())]
    kinds = sorted({kind for step in own for kind in step})
    return {kind: 1e3 * average([step.get(kind, 0) for step in own]) for kind in kinds}


def describe_own_time(own_ms):
    vote_ms = own_ms.pop("vote_wall")
    kinds = ", ".join(f"{kind} {ms:.3f}" for kind, ms in own_ms.items())
    return f"{sum(own_ms.values()):.2f} ms: {kinds}", f"{vote_ms:.1f} ms"


def measure_own(out, case, options, hosts):
    """The median leaves out the audits and full checksums, which are frequent only in a job's first steps."""
    return [case, *describe_own_time(count_own_time(out, model_of(out, case, options), options.own, median, hosts))]


def measure(out, case, options, hosts):
    turn_steps = CASES[case][0]
    model = model_of(out, case, options)
    warm_up = -(-8 // turn_steps)
    names = ["plain", "control", "samestep"]
    if case in ("short", "titan"):
        names += ["uncaptured"] if options.no_torchft else ["uncaptured", "torchft"]
    steps = (warm_up + options.turns) * turn_steps
    arms = [Arm(name, out / name, model, steps, turn_steps, spares=0, hosts=hosts) for name in names]
    take_turns(arms)
    times = {arm.name: arm.turns_s()[warm_up:] for arm in arms}
    assert arms[0].digests() == arms[2].digests()
    return [
        case,
        f"{1e3 * mean(times['plain']) / turn_steps:.0f} ms",
        *(ratio_of_turns(times[name], times["plain"]) if name in times else "" for name in _TITLES),
        *describe_own_time(count_own_time(out, model, 5 * turn_steps, mean, hosts)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--own", type=int, metavar="STEPS", help="only samestep's own CPU time, in the median step")
    parser.add_argument(
        "--parts", nargs="*", default=[], help="functions to count apart, as in _worker.call.Call.enter"
    )
    parser.add_argument("--nodes", type=int, default=0, help="that many hosts in network namespaces; needs root")
    add_gpt_options(parser)
    options = parser.parse_args()
    os.environ["OWN_TIME_PARTS"] = " ".join(options.parts)
    heads = ["", "Plain step", *_TITLES.values(), "Own CPU a rank and step", "Wait in the vote"]
    network = hosts_in_namespaces(options.nodes) if options.nodes else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, network as hosts:
        measure_case = measure_own if options.own else measure
        rows = (measure_case(Path(scratch, case), case, options, hosts) for case in options.cases)
        print_table(["", *heads[-2:]] if options.own else heads, rows)


if __name__ == "__main__":
    main()
