"""What the test clusters share: daemons on the switch, and hosts that can lose their power."""

import os
import shutil
import subprocess
from pathlib import Path

from samestep._protocol.events import RunEnded
from tests.harness import PATIENCE_S, ROOT, wait_until
from tests.hosts import Cluster, Network, need

PATH = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"])


def need_programs(*names):
    lacking = [name for name in names if not shutil.which(name, path=PATH)]
    need(not lacking, f"this needs {', '.join(lacking)}; .ci/install-clusters installs them")


class Site:
    def __init__(self, folder: Path, hosts):
        self.folder = folder
        self.network = Network(hosts)
        self.address = self.network.address("switch")
        self.variables = {"PATH": PATH}
        self._daemons = {}

    def __enter__(self):
        self.network.__enter__()
        try:
            self.build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self._daemons):
            self.kill(name)
        self.network.__exit__()

    def call(self, *command, check=True, **options):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.variables | options.pop("env", {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            **options,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout if check else done

    def start(self, name, *command):
        with open(self.folder / f"{name}.log", "a") as log:
            self._daemons[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *map(str, command)],
                env=os.environ | self.variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self._daemons[name]

    def kill(self, name):
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def boot(self, host, *command):
        """The command is the host's first process, so all others end with it."""
        self.network.link("up", host)
        # Not `ip netns exec`, which hides the control groups that a kubelet reads.
        own = ["--mount", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        self.start(host, "nsenter", f"--net=/run/netns/{self.network.namespace(host)}", "unshare", *own, *command)

    def cut_power(self, host):
        self.network.link("down", host)
        self.kill(host)
        wait_until(lambda: not self.network.pids(host), f"the end of {host}")


class ScheduledJob(Cluster):
    """A job whose agents a scheduler starts."""

    def __init__(self, out, ranks, gate, plan=()):
        self.prepare(out, ranks, plan, gate, {"GLOO_SOCKET_IFNAME": ""})
        self.agents = {}
        self.runs = 1

    def endings(self):
        return [event for event in self.run.events() if isinstance(event, RunEnded)]

    def is_alive(self):
        return len(self.endings()) < self.runs

    def await_start(self, step, spares=0):
        wait_until(self.run.contact, "a coordinator")
        return self.await_step(step, spares)

    def finish(self):
        self.set_gate(None)
        wait_until(lambda: not self.is_alive(), "the job's end", every_s=0.2)
        assert self.endings()[-1].state == "finished"
