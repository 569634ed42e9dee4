"""The real coordinator over sockets, against thousands of stand-in agents of 8 ranks each, in a DDP job."""

import argparse
import asyncio
import multiprocessing
import os
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean

from benchmarks.figures import spread
from benchmarks.memory import mebibytes
from samestep._agent.cluster.leader_endpoint import LeaderEndpoint
from samestep._protocol import messages as m
from samestep._protocol.cluster import Leader, Pace, Ports
from samestep._protocol.points import Holdings, Phase, Point, Policy, Position, Resumable
from samestep._protocol.settings import JobSettings
from samestep._rundir.run_directory import RunDirectory
from samestep._transport import frames
from samestep._transport.channel import Channel
from samestep._transport.streams import Stream

WORKERS = 8
SECRET = "benchmark"
HOST = "127.0.0.1"
ENTRY = Point(6, Phase.ENTRY)
COMMIT = Point(5, Phase.COMMIT)


def coordinate(nodes, folder, pipe):
    """In a process of its own. It answers on `pipe` with its memory and the CPU time of each decision."""

    async def main():
        office = LeaderEndpoint(JobSettings(WORKERS, nodes, nodes), SECRET, None)
        office.id = "node00000"
        await office.open()
        office.lead(Leader("", 0, office.endpoint, ""), RunDirectory(Path(folder)), None, None)
        server = office.own_term.server
        took_s = defaultdict(list)
        decide = server._decide
        bare = frames.encode(m.UnknownChannel())

        def timed(decision, *arguments):
            began = time.thread_time()
            if arguments[1:] == (m.Ready(-1),):
                for agent in server._agents.values():
                    agent.channel.streams[0].write(bare)
            else:
                decide(decision, *arguments)
            kind = type(getattr(arguments[-1], "report", arguments[-1])).__name__ if arguments else ""
            took_s[kind].append(time.thread_time() - began)

        def answer():
            pipe.recv()
            pipe.send((mebibytes(os.getpid(), "VmRSS"), dict(took_s)))
            took_s.clear()

        server._decide = timed
        asyncio.get_running_loop().add_reader(pipe, answer)
        pipe.send(office.port)
        await asyncio.Event().wait()

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    asyncio.run(main())


class FakeCluster:
    def __init__(self, nodes):
        self.nodes = nodes
        self.agents = []
        replicas = (((0, nodes * WORKERS, 1),),)
        snapshots = tuple(Resumable(point, 6, "step", replicas) for point in (COMMIT, ENTRY))
        self.holdings = Holdings(5, 6, Policy.SETTLED, snapshots)
        self.position = Position(ENTRY, "step", 5, 6, Policy.SETTLED, False, COMMIT, 1, self.holdings)
        self.expect(m.Layout)

    def expect(self, kind):
        self._kind = kind
        self._left = self.nodes
        self.all_heard = asyncio.Event()

    def hear(self, order):
        if isinstance(order, self._kind):
            self._left -= 1
            if not self._left:
                self.all_heard.set()

    async def time_until_all_hear(self, kind, agent, message):
        await asyncio.sleep(Pace(self.nodes).heartbeat_s)  # so that every connection is in the same state each time
        self.expect(kind)
        began = time.perf_counter()
        agent.line.send(message)
        await self.all_heard.wait()
        return time.perf_counter() - began

    async def report_all(self, report):
        """Returns once the coordinator has read it."""
        for agent in self.agents:
            for name in agent.workers:
                agent.line.send(m.Relayed(name, report))
            await asyncio.sleep(0)
        while not all(agent.line.is_flushed for agent in self.agents):
            await asyncio.sleep(0.05)


class FakeAgent:
    def __init__(self, cluster, number):
        self.cluster = cluster
        self.number = number
        self.line = Channel()
        self.workers = []
        self.generation = 0
        self.successor = None

    async def connect(self, port):
        stream = await Stream.open((HOST, port), SECRET, m.ToAgent | m.Rewind | m.Ack | m.UnknownChannel)
        name = f"node{self.number:05}"
        stream.send(m.Attach(name, 0, is_new=True))
        self.line.send(m.Join(name, name, WORKERS, Ports(1, 1, 1, 1), (HOST,), nodes=(self.cluster.nodes,) * 2))
        self.tasks = [asyncio.create_task(work) for work in (self.obey(stream), self.beat(stream))]

    async def beat(self, stream):
        heartbeat_s = Pace(self.cluster.nodes).heartbeat_s
        ticks = 0
        await asyncio.sleep(heartbeat_s * (self.number + 1) / self.cluster.nodes)
        while True:
            ticks += 1
            activity = m.Activity(m.Region.STEP, 6, 6, "step", ticks)
            workers = tuple(m.WorkerActivity(name, activity, 0.0, False) for name in self.workers)
            stream.send(m.Ack(self.line.received, m.Heartbeat(workers, (HOST,))))
            await asyncio.sleep(heartbeat_s)

    async def obey(self, stream):
        async for message in self.line.carry(0, stream):
            order = getattr(message, "order", message)
            self.cluster.hear(order)
            if isinstance(order, m.Launch):
                self.line.send(m.Started(order.worker, 1))
                if order.start == m.Start.FIRST:
                    self.workers.append(order.worker)
                else:
                    self.successor = order.worker
                    self.line.send(m.Relayed(order.worker, m.Prepared()))
            self.generation = getattr(order, "generation", self.generation)


async def measure(nodes, rounds, pipe):
    def usage():
        pipe.send(None)
        return pipe.recv()

    port = pipe.recv()
    cluster = FakeCluster(nodes)
    idle_mib, _ = usage()
    for number in range(nodes):
        cluster.agents.append(FakeAgent(cluster, number))
        await cluster.agents[-1].connect(port)
    await cluster.all_heard.wait()
    while any(len(agent.workers) < WORKERS for agent in cluster.agents):
        await asyncio.sleep(0.1)
    await cluster.report_all(m.ProtectionReport(1, 0, 1, settled=True))
    results = []
    for victim in cluster.agents[:rounds]:
        usage()
        bare_s = await cluster.time_until_all_hear(m.UnknownChannel, victim, m.Ready(-1))
        (bare_cpu_s,) = usage()[1]["Ready"]
        halt_s = await cluster.time_until_all_hear(m.Halt, victim, m.Exited(victim.workers.pop(), -9, cluster.holdings))
        await cluster.report_all(m.Parked(victim.generation, cluster.position))
        go_s = await cluster.time_until_all_hear(m.Go, victim, m.Relayed(victim.successor, m.Restored()))
        victim.workers.append(victim.successor)
        await cluster.report_all(m.Running(victim.generation))
        await asyncio.sleep(Pace(nodes).heartbeat_s)
        mib, cpu_s = usage()
        again_s = await cluster.time_until_all_hear(m.UnknownChannel, victim, m.Ready(-1))
        plan_s = max(cpu_s["Parked"])
        heartbeats_s = cpu_s.pop("Heartbeat")
        ticks_s = cpu_s.pop("")
        results.append(
            {
                "bare broadcast, until all have it (ms)": bare_s * 1e3,
                "  the same again, over it (noise)": again_s / bare_s,
                "  a loss until all have the halt, over it": halt_s / bare_s,
                "  the plan, and until all have the go, over it": (plan_s + go_s) / bare_s,
                "bare broadcast, the coordinator's CPU alone (ms)": bare_cpu_s * 1e3,
                "  the halt, over it": cpu_s["Exited"][0] / bare_cpu_s,
                "  the plan and the go, over it": (plan_s + cpu_s["Restored"][0]) / bare_cpu_s,
                "CPU for all decisions of a recovery (us a node)": sum(map(sum, cpu_s.values())) * 1e6 / nodes,
                "CPU for a heartbeat from each node and a tick (us a node)": (
                    mean(heartbeats_s) + mean(ticks_s) / nodes
                )
                * 1e6,
                "memory (KiB a node)": (mib - idle_mib) * 1024 / nodes,
            }
        )
    return {name: [result[name] for result in results] for name in results[0]}


def run(nodes, rounds):
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("spawn").Process(target=coordinate, args=(nodes, folder, theirs))
        process.start()
        try:
            return asyncio.run(measure(nodes, rounds, ours))
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 2048])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for nodes in options.nodes:
        print(f"{nodes} nodes, {nodes * WORKERS} ranks; median (least to most) of {options.rounds} recoveries")
        for name, values in run(nodes, options.rounds).items():
            print(f"  {name}: {spread(values, 2)}")


if __name__ == "__main__":
    main()
