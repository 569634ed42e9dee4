"""Runs real jobs, under `samestep run` and under plain torchrun, and compares what they leave."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from samestep._cli.status import read_status
from samestep._coordinator.client import ask
from samestep._protocol.messages import HoldAtStep
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.report.summary import summarize

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
SAMESTEP = [sys.executable, "-m", "samestep"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE_S = float(os.environ.get("PATIENCE_S", 400))


def samestep(*arguments, **kwargs):
    return subprocess.run(
        [*SAMESTEP, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE_S, **kwargs
    )


def fault(moment, rank, step=None, action="kill", **more):
    return {"moment": moment, "rank": rank, "action": action, **({} if step is None else {"step": step}), **more}


def processes_of(out):
    """Every live process that has this job's OUT in its environment."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"OUT={out}".encode() in environ.read_bytes().split(b"\0"):
                found.append(int(environ.parent.name))
    return found


def checkpoint_process_of(agent):
    for child in psutil.Process(agent.pid).children():
        with suppress(psutil.Error):
            if "samestep._snapshots.checkpoints" in child.cmdline():
                return child
    return None


def wait_until(condition, what, every_s=0.05):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every_s)
    return result


class Job:
    def __init__(self, out, script, *arguments, flags=(), ranks=4, plan=(), plain=False, gate=None, env=None, **popen):
        self.prepare(out, ranks, plan, gate, env)
        launcher = TORCHRUN if plain else [*SAMESTEP, "run", "--run-dir", self.run.path]
        if plain and not any(str(flag).startswith(("--master", "--rdzv")) for flag in flags):
            launcher = [*launcher, "--standalone"]  # torch 2.11 would give every job port 29500
        target = script if "-m" in flags else SCRIPTS / script
        self.process = self.spawn([*launcher, "--nproc-per-node", ranks, *flags, target, *arguments], **popen)

    @classmethod
    def finished(cls, out, ranks):
        job = cls.__new__(cls)
        job.out = out
        job.ranks = ranks
        return job

    def prepare(self, out, ranks, plan, gate, env):
        self.out = Path(out)
        self.ranks = ranks
        self.plan = list(plan)
        self.out.mkdir(parents=True, exist_ok=True)
        self.run = RunDirectory(self.out / "run")
        (self.out / "plan.json").write_text(json.dumps(self.plan))
        (self.out / "console.log").write_text("")
        self.variables = {"OUT": str(self.out), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **(env or {})}
        if gate is not None:
            self.variables["SAMESTEP_GATE"] = str(gate)

    def spawn(self, command, env=None, **popen):
        variables = os.environ | self.variables | (env or {})
        with open(self.out / "console.log", "a") as log:
            return subprocess.Popen(
                list(map(str, command)), env=variables, stdout=log, stderr=log, cwd=self.out, **popen
            )

    def is_alive(self):
        return self.process.poll() is None

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.process.kill()
        self.process.wait()
        if kind:
            print(self.console)

    @property
    def console(self):
        return (self.out / "console.log").read_text(errors="replace")

    def wait(self, status=0):
        with self:
            assert self.process.wait(PATIENCE_S) == status
        return self

    def status(self):
        return read_status(self.run)

    def await_status(self, condition, what):
        def check():
            assert self.is_alive(), f"the job ended before {what}"
            return condition(status := self.status()) and status

        return wait_until(check, what)

    def await_step(self, step, spares=0):
        def has_come(status):
            return status.state == "running" and status.step >= step and sum(s.ready for s in status.spares) >= spares

        return self.await_status(has_come, f"step {step}")

    def kill(self, rank):
        os.kill(self.status().ranks[rank].pid, signal.SIGKILL)

    def set_gate(self, step):
        assert ask(self.run, HoldAtStep(step))

    def report(self):
        return summarize(self.run.events())

    def final(self):
        return [json.loads((self.out / f"final-{rank}.json").read_text()) for rank in range(self.ranks)]

    def log(self, rank):
        return [json.loads(line) for line in (self.out / f"log-{rank}.jsonl").read_text().splitlines()]

    def pids(self, rank):
        return list(dict.fromkeys(line["pid"] for line in self.log(rank)))

    def assert_same_as(self, oracle):
        """The same bits at the end, the same values on the way, and no process that logged anything twice."""
        for rank in range(self.ranks):
            expected = {line["key"]: line["values"] for line in oracle.log(rank)}
            lines = self.log(rank)
            wrong = [line["key"] for line in lines if line["values"] != expected.get(line["key"])]
            assert not wrong, f"rank {rank} logged other values at {wrong[:5]}\n{self.console}"
            assert {line["key"] for line in lines} == expected.keys(), self.console
            assert max(Counter((line["pid"], line["key"]) for line in lines).values()) == 1
        assert self.final() == oracle.final(), self.console
        unfired = [planned for index, planned in enumerate(self.plan) if not (self.out / f"fired-{index}").exists()]
        assert not unfired, self.console
        return self

    def assert_lossless(self, recoveries=("live",)):
        report = self.report()
        assert report["steps_lost"] == 0
        assert {incident["recovery"] for incident in report["incidents"]} <= set(recoveries), self.console
        assert not [text for incident in report["incidents"] for text in incident["inexact"]], self.console
        return report["incidents"]
