"""The pauses in a drill's report, against the same pauses timed from outside."""

import argparse
import contextlib
import io
import signal
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.figures import print_table, spread
from samestep._cli import drill
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.summary import summarize

RANKS = 2
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
struck = []  # when, and which process


def note_signal(event, arguments):
    if event == "os.kill" and arguments[1] in SIGNALS.values():
        struck.append((time.time(), arguments[0]))


def outside_pauses_s(folder):
    """From the signal until the new process has finished a step that the old one had not, less one ordinary step."""
    ranks = [
        [(float(at), int(step), int(pid)) for at, step, pid in map(str.split, path.read_text().splitlines())]
        for path in folder.glob("*.stamps")
    ]
    step_s = median(later[0] - earlier[0] for stamps in ranks for earlier, later in pairwise(stamps))
    for struck_at, victim in struck:
        stamps = next(stamps for stamps in ranks if any(pid == victim for _, _, pid in stamps))
        last = max(index for index, (_, _, pid) in enumerate(stamps) if pid == victim)
        yield next(at for at, step, _ in stamps[last:] if step > stamps[last][1]) - step_s - struck_at


def row(kind, faults, setup_s):
    struck.clear()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()) as shown:
        run = RunDirectory(Path(scratch, "run"))
        flags = ["--nproc-per-node", RANKS, "--faults", faults, "--kinds", kind, "--run-dir", run.path]
        script = [Path(__file__).with_name("stamped.py"), scratch, 50 * faults, setup_s]
        assert drill.main(list(map(str, [*flags, "--hang-timeout", 3, *script]))) == 0, shown.getvalue()
        incidents = summarize(run.events())["incidents"]
        reported = [incident["pause_s"] for incident in incidents]
        late_s = [i["time"] - i["pause_s"] - at for i, (at, _) in zip(incidents, struck, strict=True)]
        pairs = list(zip(reported, outside_pauses_s(Path(scratch)), strict=True))
    return [
        f"{kind}, {setup_s:g} s of set-up",
        spread([outside for _, outside in pairs], 2),
        spread([1000 * (ours - outside) for ours, outside in pairs], 0),
        spread([1000 * seconds for seconds in late_s], 0),
        spread([ours / outside for ours, outside in pairs]),
        f"{sum(reported) / sum(outside for _, outside in pairs):.3f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=8)
    parser.add_argument("rows", nargs="*", default=["kill:0", "kill:1", "kill:5", "freeze:0"], help="KIND:SETUP_S")
    options = parser.parse_args()
    sys.addaudithook(note_signal)
    heads = [
        "Fault",
        "From outside, s",
        "Report less that, ms",
        "It begins late by, ms",
        "Report over it",
        "The same, for the sums",
    ]
    print_table(
        heads, (row(kind, options.faults, float(setup)) for kind, setup in (r.split(":") for r in options.rows))
    )


if __name__ == "__main__":
    main()
