"""Jobs whose nodes' clocks are 50 ms apart."""

import json
import shutil
import time
from itertools import pairwise

from samestep._clock.wall import Skew
from samestep._coordinator.client import ask
from samestep._protocol.clock import AskClock, ClockReading
from samestep._protocol.events import Fault, VerdictLogged
from samestep._rundir.worker_output import read_lines
from samestep._tools.report.causes import first_causes
from tests.clock import truth
from tests.harness import samestep, wait_until
from tests.hosts import Cluster, Network

READING_SLACK_NS = 20_000  # of this test's own comparison of the monotonic clock with the system's


def draw_skews():
    now_ns = time.time_ns()
    return {"a": Skew(-50_000_000, 10e-6, now_ns), "b": Skew(0, -20e-6, now_ns), "c": Skew(50_000_000, 30e-6, now_ns)}


def await_reading(job, reference, hosts="abc"):
    def read():
        assert job.is_alive()
        reading = job.run.log.exists() and ask(job.run, AskClock())
        is_whole = isinstance(reading, ClockReading) and all(reading.lines.get(host) for host in hosts)
        return is_whole and reading.reference == reference and len(reading.delays) >= len(hosts) and reading

    return wait_until(read, "every node's offset", every_s=0.2)


def test_two_faults_1_ms_apart_are_reported_in_their_true_order(tmp_path):
    skews = draw_skews()
    hosts = "abc"
    turns = {step: ["raise", *([2, 1] if step % 4 else [1, 2])] for step in range(8, 20, 2)} | {20: ["kill", 2, 1]}
    script = "raise_in_turn.py"
    flags = ["--clock-reference", "b"]
    env = {"TURNS": json.dumps(turns)}
    with Network(hosts) as network, Cluster(tmp_path, network, script, nodes=3, flags=flags, gate=6, env=env) as job:
        for host in hosts:
            job.agents[host] = job.launch(host, "--spares", int(host != "a"), env=truth.variables(skews[host]))
        job.await_step(6, spares=2)
        first = await_reading(job, "b")
        wait_until(lambda: await_reading(job, "b").time_ns > first.time_ns, "the agents to have heard it")
        shown = json.loads(samestep("clock", job.run.path, "--json", "--reference", "c").stdout)
        gap_ns = max(time.time_ns() - time.monotonic_ns() for _ in range(100))
        placed = [rank.node for rank in job.status().ranks]
        job.set_gate(None)
        job.wait()
    assert len({json.dumps(final) for final in job.final()}) == 1

    for host in hosts:
        error_ns = shown["offsets_ns"][host] - truth.true_offset(skews[host], skews["c"], shown["time_ns"])
        assert abs(error_ns) <= shown["bounds_ns"][host]

    events = job.run.events()
    faults = [event for event in events if isinstance(event, Fault)]
    causes = first_causes(events)
    for fault in faults:
        assert abs(fault.time_ns - skews["b"].apply(fault.monotonic_ns + gap_ns)) <= fault.bound_ns + READING_SLACK_NS
    named_first = set()
    for incident in job.report()["incidents"]:
        action, *ranks = turns[incident["step"]]
        cause = causes[incident["number"]]
        own = sorted((f.monotonic_ns, f.rank) for f in faults if f.incident == incident["number"] and not f.is_symptom)
        if action == "kill" and len(own) == 2:  # a killed process stamps nothing
            assert not cause["is_certain"] and "can't order" in cause["text"]
        elif cause["is_certain"]:
            assert (cause["rank"], cause["node"]) == (own[0][1], placed[own[0][1]])
            if [rank for _, rank in own] == ranks and own[1][0] - own[0][0] < 1_500_000:
                assert cause["text"].startswith(f"first cause: rank {ranks[0]} on {placed[ranks[0]]} raised ValueError")
                named_first.add(ranks[0])
    assert named_first == {1, 2}, causes  # by the nodes' own clocks, it would always be the same one

    # Each line's time lies between two true ones that the script took.
    for rank in range(3):
        lines = [line for line in read_lines(job.run) if line.rank == rank and line.stream == "stdout"]
        pairs = [
            (one, two) for one, two in pairwise(lines) if one.text.startswith("step") and int(one.text.split()[1]) >= 6
        ]
        assert [int(line.text.split()[1]) for line, _ in pairs] == list(range(6, 24))
        for line, following in pairs:
            earliest_ns, latest_ns = (skews["b"].apply(int(one.text.split()[-1])) for one in (line, following))
            assert earliest_ns - line.bound_ns <= line.time_ns <= latest_ns + line.bound_ns

    exported = samestep("clock", job.run.path, "--perfetto", tmp_path / "trace.json")
    assert exported.returncode == 0, exported.stderr
    marks = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"job", "node a", "node b", "node c"} <= {mark["args"]["name"] for mark in marks if mark["ph"] == "M"}
    assert sum(mark["name"].startswith("fault: ") for mark in marks) == len(faults)
    assert sum(mark["name"].startswith("step 23 ") for mark in marks) == 3


def test_the_direction_of_a_congested_link_is_named_and_no_rank_is_moved(tmp_path):
    skews = draw_skews()
    hosts = "abc"
    (tmp_path / "health.toml").write_text("[limits]\nsustained_s = 1\n")
    flags = ["--no-python", "--health", tmp_path / "health.toml", "--hang-timeout", 600]
    command = shutil.which("sleep")

    def await_verdict(node, subject):
        def find():
            assert job.is_alive()
            return [
                e for e in job.run.events() if isinstance(e, VerdictLogged) and (e.node, e.subject) == (node, subject)
            ]

        return wait_until(find, f"a verdict on {subject} of {node}", every_s=0.2)[0]

    with Network(hosts) as network, Cluster(tmp_path, network, command, 3600, nodes=3, flags=flags) as job:
        job.agents = {host: job.launch(host, env=truth.variables(skews[host])) for host in hosts}
        wait_until(lambda: len(await_reading(job, "a").delays) == 6, "all delays")
        # The sender's buffer keeps these queues standing, and short of their limits.
        network.throttle("b", 10, outbound=True, queue_ms=500)
        with truth.cross_traffic(network, [("b", "a")], mbit_s=20, burst=4):
            outbound = await_verdict("b", "its outbound link")
        network.throttle("b", 0, outbound=True)
        network.throttle("c", 10, queue_ms=500)
        with truth.cross_traffic(network, [("a", "c")], mbit_s=20, burst=4):
            inbound = await_verdict("c", "its inbound link")
            reading = await_reading(job, "a")
        links = {(e.node, e.subject) for e in job.run.events() if isinstance(e, VerdictLogged) and "link" in e.subject}
        assert job.status().incidents == 0
    assert links == {("b", "its outbound link"), ("c", "its inbound link")}
    assert (outbound.action, inbound.action) == ("ignore", "ignore")
    assert sorted(line[:6] for line in outbound.evidence + inbound.evidence) == ["a to c", "b to a", "b to c", "b to c"]
    assert all(error_ns <= bound_ns for error_ns, bound_ns in truth.errors(reading, skews))
