"""`make gpu-check`: what to run first on a real GPU. One GPU is enough, and no network is needed.

It tests what we assume about pinned memory and NCCL, drills each layout, and measures the overhead and the pause. It
goes on after a failure, ends within eight minutes, and writes one report. With a CPU build of torch it runs on the
simulated GPU.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tests.gpu import machine
from tests.harness import ROOT, SAMESTEP, SCRIPTS

CASE_LIMIT_S = 100.0
GRACE_S = 4.0
LEAST_USEFUL_S = 5.0
LINES_SHOWN = 40
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


@dataclass(frozen=True)
class Case:
    name: str
    command: list
    limit_s: float = CASE_LIMIT_S


@dataclass(frozen=True)
class Part:
    title: str
    cases: list
    ends_at_s: float  # from the start, so that a part that hangs leaves time for the next
    measures: bool = False  # its cases run one at a time, and their output is the result


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str  # passed, FAILED, TIMED OUT or NOT RUN
    took_s: float = 0.0
    output: str = ""


def list_faults():
    selection = ["-m", "not simulator"] if machine.is_real() else []
    command = [*PYTEST, "--collect-only", *selection, "tests/gpu/test_backups.py", "tests/gpu/test_traps.py"]
    listing = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if listing.returncode:
        sys.exit(f"gpu-check: the tests can't be loaded:\n{listing.stdout}")
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    return [Case(test.partition("::test_")[2], [*PYTEST, "--basetemp", "job", ROOT / test]) for test in tests]


def list_drills():
    drill = [*SAMESTEP, "drill", "--nproc-per-node", 4, "--faults", 3, SCRIPTS / "train_layout.py"]
    return [Case(layout, [*drill, layout, 3]) for layout in machine.LAYOUTS]


def list_benchmarks():
    size = ["--width", 1024, "--layers", 8] if machine.is_real() else ["--width", 32, "--layers", 1]
    common = ["--ranks", 2, "--no-torchft", *size]
    overhead, pauses = ([sys.executable, "-m", f"benchmarks.{name}"] for name in ("overhead", "pauses"))
    return [
        Case("overhead under DDP", [*overhead, "replicas", "--turns", 8, *common]),
        Case("overhead under FSDP2", [*overhead, "backups", "--turns", 8, *common]),
        Case("pause after a kill", [*pauses, "peers", "--eager", "--rounds", 2, *common]),
    ]


def stop(process):
    """SIGTERM first, at which torchrun and samestep end the workers that they have started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S / 2)


def run_case(case, folder, deadline, env):
    began = time.monotonic()
    if deadline - began < LEAST_USEFUL_S:
        return Result(case.name, "NOT RUN", output="The time for this part was used up.")
    folder.mkdir(parents=True)
    log = folder / "output.log"
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = list(map(str, case.command))
        process = subprocess.Popen(command, cwd=folder, env=env | {"OUT": folder}, start_new_session=True, **streams)
    try:
        verdict = "FAILED" if process.wait(min(case.limit_s, deadline - began)) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
        stop(process)
    # A test that is stopped has had no chance to show its job's console.
    consoles = sorted(folder.rglob("console.log")) if verdict == "TIMED OUT" else []
    output = "\n".join(path.read_text(errors="replace") for path in [log, *consoles])
    return Result(case.name, verdict, time.monotonic() - began, output)


def run_part(part, folder, began, jobs, env):
    def run(index, case):
        result = run_case(case, folder / str(index), began + part.ends_at_s, env)
        print(f"{result.verdict:9} {result.took_s:4.0f} s  {part.title}: {result.name}", flush=True)
        return result

    with ThreadPoolExecutor(1 if part.measures else jobs) as pool:
        return list(pool.map(run, range(len(part.cases)), part.cases))


def write_part(part, results):
    lines = [f"## {part.title}", "", "| Case | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.verdict} | {result.took_s:.0f} |" for result in results]
    for result in results:
        if part.measures or result.verdict != "passed":
            lines += ["", f"### {result.name}", ""]
            lines += [f"    {line}" for line in result.output.splitlines()[-LINES_SHOWN:]]
    return [*lines, ""]


def check(parts, out, heading, jobs, env):
    """Returns whether every case passed. The report is brought up to date after each part."""
    began = time.monotonic()
    body = []
    verdicts = []
    for index, part in enumerate(parts):
        results = run_part(part, out / f"part-{index}", began, jobs, env)
        body += write_part(part, results)
        verdicts += [result.verdict for result in results]
        passed = f"{verdicts.count('passed')} of {sum(len(each.cases) for each in parts)} cases passed"
        summary = f"{passed} in {time.monotonic() - began:.0f} s."
        (out / "report.md").write_text("\n".join(["# GPU check", "", heading, "", summary, "", *body]))
    print(f"{summary} The report is {out / 'report.md'}")
    return set(verdicts) == {"passed"}


def describe_machine():
    import torch

    software = f"torch {torch.__version__}, Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores"
    if not machine.is_real():
        return f"The simulated GPU, whose times say nothing about a real one; {software}."
    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch finds no GPU. Check the driver, or use a CPU build of torch for the simulated GPU.")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}; NCCL {nccl}, {software}."


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-check", help="for the report and each case's files")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose name holds this")
    parser.add_argument("--jobs", type=int, default=max(2, len(os.sched_getaffinity(0)) // 4), help="cases at once")
    parser.add_argument("--slow", type=float, default=1, metavar="N", help="makes every time limit N times as long")
    options = parser.parse_args()
    heading = describe_machine()
    out = options.out.absolute()
    for earlier in [*out.glob("part-[0-9]"), *out.glob("oracles")]:
        shutil.rmtree(earlier)
    (out / "oracles").mkdir(parents=True)
    env = os.environ | machine.environment(gpus=1) | {"ORACLES": out / "oracles", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))

    def chosen(cases):
        return [replace(case, limit_s=case.limit_s * options.slow) for case in cases if options.only in case.name]

    parts = [
        Part("Faults", chosen(list_faults()), ends_at_s=190 * options.slow),
        Part("Drills", chosen(list_drills()), ends_at_s=340 * options.slow),
        Part("Benchmarks", chosen(list_benchmarks()), ends_at_s=455 * options.slow, measures=True),
    ]
    if not any(part.cases for part in parts):
        parser.error(f"no case has {options.only!r} in its name")
    sys.exit(not check([part for part in parts if part.cases], out, heading, options.jobs, env))


if __name__ == "__main__":
    main()
