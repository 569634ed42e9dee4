"""One training job under one way of recovering. Arms take turns on the machine, so that its drift hits all alike."""

import fcntl
import json
import os
import random
import secrets
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

from samestep._cli.status import read_status
from samestep._rundir.run_directory import RunDirectory
from tests.harness import SAMESTEP, TORCHRUN, wait_until
from tests.hosts import Network


@dataclass(frozen=True)
class Failure:
    step: int  # after this one
    rank: int
    is_planned: bool
    into_step: float  # the share of the next step that an unplanned one lets pass


@dataclass
class Hosts:
    """They share the folder that the run writes to, and have this checkout and its environment at the same paths."""

    names: list = field(default_factory=list)  # none: this machine
    shell: str = "ssh {host}"

    def spawn(self, host, words, variables=(), folder=None, **popen):
        words = ["env", *(f"{name}={value}" for name, value in dict(variables).items()), *map(str, words)]
        if self.names:
            line = f"cd {shlex.quote(str(folder or '/'))} && exec {shlex.join(words)}"
            words = self._on_host(host, line)
        return subprocess.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, **popen)

    def _on_host(self, host, line):
        return [*(word.replace("{host}", host) for word in shlex.split(self.shell)), line]


class _Namespaces(Hosts):
    """Each host's name is its address, so that torchrun, gloo and TorchFT find it with no name server."""

    def __init__(self, network):
        self._prefixes = {network.address(host): network.inside(host) for host in network.hosts}
        super().__init__(list(self._prefixes))

    def _on_host(self, host, line):
        setup = f"hostname {host} && export GLOO_SOCKET_IFNAME=eth1 OMP_NUM_THREADS=1"
        return [*self._prefixes[host], "unshare", "--uts", "sh", "-c", f"{setup} && {line}"]


@contextmanager
def hosts_in_namespaces(count):
    """On this machine. It needs root."""
    with Network([f"h{number}" for number in range(count)]) as network:
        yield _Namespaces(network)


def port():
    return random.randrange(20000, 32000)  # below those that the kernel hands out


class Arm:
    def __init__(self, name, out, model, steps, turn_steps, failures=(), save_every=100, spares=1, hosts=None):
        self.name = name
        self.out = Path(out)
        self.model = model
        self.steps = steps
        self.turn_steps = turn_steps
        self.failures = list(failures)
        self.save_every = save_every
        self.spares = spares
        self.hosts = hosts or Hosts()
        self.warnings = [failure.step for failure in self.failures if failure.is_planned]
        self.notes = [[] for _ in range(model.ranks)]
        self.turns = []  # when each began and ended; the first holds the start-up
        self.struck = []  # each failure, and when it came
        self._read_to = [0] * model.ranks
        self._launchers = []
        self._services = []
        self._cleanup = ExitStack()

    def __enter__(self):
        self.out.mkdir(parents=True)
        self._gates = {}
        for step in range(self.turn_steps, self.steps, self.turn_steps):
            self._gates[step] = self._cleanup.enter_context(open(self.out / f"gate-{step}", "w"))
            fcntl.flock(self._gates[step], fcntl.LOCK_EX)
        self._console = self._cleanup.enter_context(open(self.out / "console.log", "a"))
        return self

    def __exit__(self, kind, *_):
        for process in self._launchers + self._services:
            process.terminate()
        for process in self._launchers + self._services:
            process.wait()
        self._cleanup.close()
        if kind:
            print(f"{self.name}: see {self.out / 'console.log'}", file=sys.stderr)

    def _spawn(self, host, words, variables=()):
        shared = {"OUT": self.out, "ARM": self.name, "TURN_STEPS": self.turn_steps}
        if not self.hosts.names:
            shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        return self.hosts.spawn(
            host, words, shared | dict(variables), self.out, stdout=self._console, stderr=self._console
        )

    def _launch(self, launcher, hosts, ranks, variables, replica=0):
        words, more = self.model.command(self, replica)
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{hosts[0]}:{port()}", "--rdzv-id", self.name]
        shape = ["--nnodes", len(hosts), "--nproc-per-node", ranks // len(hosts)]
        for host in hosts:
            line = [*launcher, *(meeting if self.hosts.names else ["--standalone"]), *shape, "-m", *words]
            self._launchers.append(self._spawn(host, line, variables | more))

    def _start(self):
        hosts = self.hosts.names or ["localhost"]
        model = self.model
        restarting = [*TORCHRUN, "--max-restarts", 1000, "--monitor-interval", 0.02]
        # Without this, restarted workers on gloo connect to the addresses of those that are gone.
        fresh_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        if self.name in ("samestep", "counted", "uncaptured"):
            flags = ["--run-dir", self.out / "run", "--spares", self.spares, "--hang-timeout", "1h"]  # for the turns
            self._launch([*SAMESTEP, "run", *flags], hosts, model.ranks, {"SAMESTEP_TOKEN": secrets.token_hex()})
        elif self.name == "torchft":
            replicas = model.ranks // model.replica_size
            address = f"{hosts[0]}:{port()}"
            tuning = ["--join_timeout_ms", 1000, "--heartbeat_timeout_ms", 1000, "--quorum_tick_ms", 10]
            lighthouse = [Path(sys.executable).with_name("torchft_lighthouse"), "--min_replicas", replicas, *tuning]
            bind = (
                f"[::]:{address.rpartition(':')[2]}" if self.hosts.names else address.replace("localhost", "127.0.0.1")
            )
            self._services.append(self._spawn(hosts[0], [*lighthouse, "--bind", bind], {"RUST_LOG": "warn"}))
            for replica in range(replicas):
                own = hosts[replica * len(hosts) // replicas :][: max(1, len(hosts) // replicas)]
                variables = {"TORCHFT_LIGHTHOUSE": f"http://{address}", "REPLICAS": replicas, **fresh_store}
                variables |= {"FIRST_RANK": replica * model.replica_size, "TORCHFT_QUORUM_TIMEOUT_SEC": 3600}
                self._launch(restarting, own, model.replica_size, variables, replica)
        else:
            self._launch(restarting if self.name == "restart" else TORCHRUN, hosts, model.ranks, fresh_store)

    def _await_step(self, step, ranks):
        def has_come():
            assert not any(process.poll() for process in self._launchers), f"the {self.name} arm has failed"
            for rank in ranks:
                self._read(rank)
            since = self.struck[-1][1] if self.struck else 0
            return all(notes and notes[-1]["step"] >= step and notes[-1]["at"] > since for notes in watched)

        watched = [self.notes[rank] for rank in ranks]
        wait_until(has_come, f"step {step} of the {self.name} arm", 0.02)

    def _read(self, rank):
        path = self.out / f"notes-{rank}"
        if path.exists():
            with open(path, "rb") as file:
                file.seek(self._read_to[rank])
                whole = file.read().split(b"\n")[:-1]
            self._read_to[rank] += sum(len(line) + 1 for line in whole)
            self.notes[rank] += map(json.loads, whole)

    def take_turn(self):
        first = len(self.turns) * self.turn_steps
        began_at = time.time()
        last = min(first + self.turn_steps, self.steps)
        if first:
            self._gates[first].close()
        else:
            self._start()
        for failure in self.failures:
            if first <= failure.step < last:
                self._strike(failure)
        for step in [*range(first + 100, last, 100), last]:
            self._await_step(step, range(self.model.ranks))
        self.turns.append((began_at, max(notes[-1]["at"] for notes in self.notes)))
        if last == self.steps:
            for process in self._launchers:
                assert process.wait() == 0, f"the {self.name} arm has failed"
        elif self.name == "samestep" and self.spares:
            wait_until(self._is_ready, "a spare", 0.2)

    def _is_ready(self):
        status = read_status(RunDirectory(self.out / "run"))
        return sum(spare.ready for spare in status.spares) >= self.spares * max(1, len(self.hosts.names))

    def _strike(self, failure):
        self._await_step(failure.step, range(self.model.ranks))
        if failure.is_planned and self.name == "samestep":
            number = signal.SIGTERM  # which asks for a move
        else:
            number = signal.SIGKILL
            time.sleep(0 if failure.is_planned else failure.into_step * self.step_s())
        born = next(note for note in reversed(self.notes[failure.rank]) if "host" in note)
        self.struck.append((failure, time.time()))
        if self.hosts.names:
            self.hosts.spawn(born["host"], ["kill", f"-{number}", born["pid"]]).wait()
        else:
            os.kill(born["pid"], number)

    def ask(self, command):
        return json.loads(subprocess.check_output([*SAMESTEP, command, self.out / "run", "--json"]))

    def turns_s(self):
        return [end - start for start, end in self.turns]

    def step_s(self):
        notes = self.notes[0]
        return median(later["at"] - earlier["at"] for earlier, later in pairwise(notes))

    def digests(self):
        return [(self.out / f"digest-{rank}").read_text() for rank in range(self.model.ranks)]


def take_turns(arms):
    """Runs them all to the end, in an order that changes from round to round."""
    order = random.Random(0)
    with ExitStack() as stack:
        for arm in arms:
            stack.enter_context(arm)
        for _ in range(0, arms[0].steps, arms[0].turn_steps):
            play_round(order.sample(arms, len(arms)))


def play_round(arms):
    for arm in arms:
        arm.take_turn()
