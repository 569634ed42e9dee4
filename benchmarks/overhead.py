"""What samestep adds to a step while nothing fails, beside plain against plain as a control."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.arms import Arm, take_turns
from benchmarks.figures import print_table, ratio_of_turns
from benchmarks.models import Llama4, add_gpt_options, sized_gpt
from benchmarks.titan import launch

# The steps in a turn, and the model. A window has 64 tokens.
CASES = {
    "replicas": (4, ["--batch", 16]),
    "backups": (2, ["--layout", "fsdp", "--batch", 32]),
    "short": (20, ["--batch", 4, "--layers", 2]),
    "titan": (8, None),
}


def measure(out, case, options):
    turns = options.turns
    with_torchft = not options.no_torchft
    turn_steps, arguments = CASES[case]
    model = sized_gpt(options, arguments) if arguments else Llama4(launch.write_assets(out / "assets"))
    warm_up = -(-8 // turn_steps)
    names = ["plain", "control", "samestep", *["torchft"] * (with_torchft and case == "short")]
    arms = [Arm(name, out / name, model, (warm_up + turns) * turn_steps, turn_steps, spares=0) for name in names]
    take_turns(arms)
    plain, *others = (arm.turns_s()[warm_up:] for arm in arms)
    take_turns([counted := Arm("counted", out / "counted", model, 16 + 5 * turn_steps, 16, spares=0)])
    assert arms[0].digests() == arms[2].digests()
    own = [json.loads(path.read_text()) for path in counted.out.glob("own-*")]
    own_ms = {kind: 1e3 * mean(rank.get(kind, 0) for rank in own) for kind in own[0]}
    vote_ms = own_ms.pop("vote_wall")
    return [
        case,
        f"{1e3 * mean(plain) / turn_steps:.0f} ms",
        *[*(ratio_of_turns(times, plain) for times in others), ""][:3],
        f"{sum(own_ms.values()):.2f} ms: {', '.join(f'{kind} {ms:.2f}' for kind, ms in own_ms.items())}",
        f"{vote_ms:.1f} ms",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {', '.join(CASES)}")
    parser.add_argument("--turns", type=int, default=40)
    add_gpt_options(parser)
    options = parser.parse_args()
    heads = ["", "Plain step", "Control", "samestep", "TorchFT", "Own CPU a rank and step", "Wait in the vote"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = (measure(Path(scratch, case), case, options) for case in options.cases)
        print_table(heads, rows)


if __name__ == "__main__":
    main()
