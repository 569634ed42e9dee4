"""Test hosts in network namespaces, joined by two switches, and a job that runs across them."""

import ctypes
import os
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from samestep._coordinator.client import ask
from samestep._protocol.events import Notice
from samestep._protocol.messages import HoldAtStep
from samestep._rundir.run_directory import RunDirectory
from tests.harness import PATIENCE_S, SAMESTEP, SCRIPTS, Job, wait_until

CLONE_NEWNET = 0x40000000
PATHS = (1, 2)


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def ip(namespace, *commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def enter(fd):
    assert ctypes.CDLL(None).setns(fd, CLONE_NEWNET) == 0


def placement(status):
    return [rank.node for rank in status.ranks]


class Network:
    """Inside `with`, this thread and its children are on the switches, so that commands reach every host."""

    def __init__(self, hosts, paths=1, ipv6=False):
        need(os.geteuid() == 0 and shutil.which("ip"), "test hosts need root and iproute2")
        self.hosts = hosts
        self.paths = PATHS[:paths]
        self.ipv6 = ipv6
        self._iptables = "ip6tables" if ipv6 else "iptables"
        self._prefix = f"samestep-{secrets.token_hex(3)}-"

    def namespace(self, host):
        return self._prefix + host

    def inside(self, host):
        return ["ip", "netns", "exec", self.namespace(host)]

    def address(self, host, path=1):
        number = [*self.hosts, "switch"].index(host) + 1
        return f"fd00:{path}::{number}" if self.ipv6 else f"10.77.{path}.{number}"

    def endpoint(self, host, port=29400):
        return f"[{self.address(host)}]:{port}" if self.ipv6 else f"{self.address(host)}:{port}"

    def _assign(self, host, path, device):
        return f"addr add {self.address(host, path)}" + (
            f"/64 dev {device} nodad" if self.ipv6 else f"/24 dev {device}"
        )

    def __enter__(self):
        for host in ["switch", *self.hosts]:
            subprocess.run(["ip", "netns", "add", self.namespace(host)], check=True)
            ip(self.namespace(host), "link set lo up")
        for path in self.paths:
            bridge = f"br{path}"
            switch = self.namespace("switch")
            ip(switch, f"link add {bridge} type bridge", self._assign("switch", path, bridge), f"link set {bridge} up")
            for host in self.hosts:
                port = f"port-{host}{path}"
                pair = f"link add {port} type veth peer name eth{path} netns {self.namespace(host)}"
                ip(switch, pair, f"link set {port} master {bridge} up")
                ip(self.namespace(host), self._assign(host, path, f"eth{path}"), f"link set eth{path} up")
        self._outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        with open(f"/run/netns/{self.namespace('switch')}") as switch:
            enter(switch.fileno())
        return self

    def __exit__(self, *_):
        enter(self._outside)
        os.close(self._outside)
        for host in self.hosts:
            self.signal(host, signal.SIGKILL)
        for host in ["switch", *self.hosts]:
            subprocess.run(["ip", "netns", "del", self.namespace(host)], check=True)

    def link(self, state, *hosts, paths=None):
        ports = [f"port-{host}{path}" for host in hosts for path in paths or self.paths]
        ip(self.namespace("switch"), *(f"link set {port} {state}" for port in ports))

    def split(self, *hosts):
        """These hosts reach each other, and no others. With none, the partition heals."""
        switch = self.namespace("switch")
        for path in self.paths:
            if hosts:
                ip(switch, f"link add island{path} type bridge", f"link set island{path} up")
                ip(switch, *(f"link set port-{host}{path} master island{path}" for host in hosts))
            else:
                ip(switch, *(f"link set port-{host}{path} master br{path}" for host in self.hosts))
                ip(switch, f"link del island{path}")

    def break_link(self, one, other, refuses):
        """Only between these two. Each drops the other's packets as they arrive, or answers them with a reset."""
        need(shutil.which("iptables"), "breaking one link needs iptables")
        target = ["REJECT", "--reject-with", "tcp-reset"] if refuses else ["DROP"]
        for host, peer in ((one, other), (other, one)):
            for path in self.paths:
                rule = ["-A", "INPUT", "-s", self.address(peer, path), "-p", "tcp", "!", "--tcp-flags", "RST", "RST"]
                subprocess.run([*self.inside(host), self._iptables, *rule, "-j", *target], check=True)

    def repair_links(self):
        for host in self.hosts:
            subprocess.run([*self.inside(host), self._iptables, "-F", "INPUT"], check=True)

    def throttle(self, host, mbit_s, outbound=False, queue_ms=50):
        """Gives one direction of the host's link a rate, and so a queue: at the switch, or in the host itself."""
        namespace, device = (host, "eth1") if outbound else ("switch", f"port-{host}1")
        queue = ["tbf", "rate", f"{mbit_s}mbit", "burst", "4kb", "latency", f"{queue_ms}ms"] if mbit_s else []
        change = ["qdisc", "replace" if mbit_s else "del", "dev", device, "root", *queue]
        subprocess.run(["tc", "-n", self.namespace(namespace), *change], check=True)

    def udp_socket(self, host):
        with open(f"/run/netns/{self.namespace(host)}") as inside, open("/proc/thread-self/ns/net") as before:
            enter(inside.fileno())
            try:
                return socket.socket(socket.AF_INET6 if self.ipv6 else socket.AF_INET, socket.SOCK_DGRAM)
            finally:
                enter(before.fileno())

    def pids(self, host):
        listing = subprocess.run(["ip", "netns", "pids", self.namespace(host)], capture_output=True, check=True)
        return list(map(int, listing.stdout.split()))

    def signal(self, host, number):
        for pid in self.pids(host):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def sent_bytes(self, host, path):
        command = [*self.inside(host), "cat", f"/sys/class/net/eth{path}/statistics/tx_bytes"]
        return int(subprocess.run(command, capture_output=True, check=True).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class Loopback:
    """Agents side by side on this host, which needs no root."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.port = free_port()

    def endpoint(self, host):
        return f"localhost:{self.port}"

    def inside(self, host):
        return []

    def link(self, state, *hosts):
        pass


class Cluster(Job):
    """One `samestep run` on each host that is started. The first host is the endpoint."""

    def __init__(self, out, network, *command, nodes=4, workers=1, flags=(), plan=(), gate=None, env=None, shared=True):
        self.prepare(out, nodes * workers, plan, gate, {"GLOO_SOCKET_IFNAME": "", **(env or {})})
        self.network = network
        self.shared = shared
        self.agents = {}
        self._flags = ["--nnodes", nodes, "--nproc-per-node", workers, "--rdzv-backend", "c10d", "--rdzv-id", "test"]
        self._flags += ["--rdzv-endpoint", network.endpoint(network.hosts[0]), *flags]
        self._command = [SCRIPTS / command[0], *command[1:]]
        if not shared:
            self.variables["SAMESTEP_TOKEN"] = secrets.token_hex()
            self.run = self.run_of(network.hosts[0])

    def run_of(self, host):
        return RunDirectory(self.out / ("run" if self.shared else f"run-{host}"))

    def launch(self, host, *flags, env=None):
        own = ["--node-name", host, "--run-dir", self.run_of(host).path, *flags]
        return self.spawn([*self.network.inside(host), *SAMESTEP, "run", *self._flags, *own, *self._command], env)

    def start(self, *hosts):
        self.network.link("up", *hosts)
        self.agents.update({host: self.launch(host) for host in hosts})

    def cut_power(self, *hosts):
        """The links go first, so that no peer hears a connection close."""
        self.network.link("down", *hosts)
        for host in hosts:
            self.network.signal(host, signal.SIGKILL)
            self.agents.pop(host).wait()

    def outlive_a_node(self):
        """Waits for a planned fault to kill an agent, and forgets that agent."""

        def find_killed():
            assert self.is_alive(), "the job ended before a node was lost"
            return [host for host, agent in self.agents.items() if agent.poll() == -signal.SIGKILL]

        (host,) = wait_until(find_killed, "the loss of a node")
        del self.agents[host]
        return self

    def is_alive(self):
        return any(agent.poll() is None for agent in self.agents.values())

    def __exit__(self, kind, *_):
        for agent in self.agents.values():
            agent.kill()
            agent.wait()
        if kind:
            print(self.console)

    def wait(self, status=0):
        assert {host: agent.wait(PATIENCE_S) for host, agent in self.agents.items()} == dict.fromkeys(
            self.agents, status
        )
        return self

    def set_gate(self, step):
        wait_until(lambda: ask(self.run, HoldAtStep(step)) or not self.is_alive(), "a coordinator")

    def get_going(self, steps=16):
        """Returns while the ranks are in the middle of that many more steps."""
        log = self.out / "log-0.jsonl"
        step = self.status().step
        lines = log.read_text().count("\n")
        self.set_gate(step + steps)
        wait_until(lambda: log.read_text().count("\n") > lines, "a step", every_s=0.002)
        return step + steps

    def hold(self, step, spares=0):
        self.set_gate(step)
        return self.await_step(step, spares)

    def await_incident(self, before):
        return self.await_status(lambda now: now.state == "running" and now.incidents > before.incidents, "a recovery")

    def notices(self):
        return [event.text for event in self.run.events() if isinstance(event, Notice)]

    def await_notice(self, text, count=1):
        self.await_status(lambda _: sum(text in notice for notice in self.notices()) >= count, repr(text))
