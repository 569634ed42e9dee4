"""Jobs of several agents on this host."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from samestep._protocol.events import Checkpointed
from samestep._transport import frames
from tests.harness import SAMESTEP, SCRIPTS, TORCHRUN, Job, fault, processes_of, samestep, wait_until
from tests.hosts import Cluster, Loopback, free_port, placement

TRAIN = "train_layout.py"
LAYOUT = "hsdp, replicas side by side"
EPOCHS = 15


def listening(pids):
    """The (hex address, port) of each TCP socket that these processes listen on."""
    owned = set()
    for fd in [fd for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*")]:
        with suppress(OSError):  # closed meanwhile
            owned.add(os.readlink(fd))
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]
    return [(address, int(port, 16)) for address, port in found]


def knock(port, data):
    """What a stranger gets before the connection is closed."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as sock, sock.makefile("rb") as answer:
        sock.sendall(data)
        return answer.read()


def test_nodes_race_for_places_leave_and_fail_in_a_recovery(oracle, tmp_path):
    plan = [fault("spare warm-up", 2), fault("spare copying", 2), fault("rejoining", 0, after=1)]
    options = {"nodes": 2, "workers": 2, "plan": plan, "gate": 6, "flags": ["--checkpoint-every", "0.01"]}
    with Cluster(tmp_path, Loopback("abcd"), TRAIN, LAYOUT, EPOCHS, **options) as job:
        job.start("a")
        wait_until(job.run.contact, "a first coordinator")
        job.start(*"bcd")
        before = job.await_step(6, spares=4)
        first, _, second, _ = placement(before)
        assert "has a backup on other nodes" in before.protection, "replicas on one node are one copy"

        # An idle spare's death disturbs nothing.
        job.agents.pop(idle := before.spares[0].node).kill()
        job.await_notice(f"the spare node {idle} is gone")
        assert (job.status().ranks, job.status().generation) == (before.ranks, before.generation)
        job.start(idle)

        # An agent is killed, then a replacement at each stage, then a bystander.
        gate = job.get_going(8)
        job.agents.pop(second).kill()
        job.await_incident(before)
        job.start(second)
        before = job.hold(gate, spares=4)

        # A signal to one agent is not the job's verdict, even if it is the coordinator.
        assert before.coordinator == first
        leaver = job.agents.pop(first)
        leaver.terminate()
        assert leaver.wait() == 1
        before = job.await_status(
            lambda now: now.state == "running" and now.coordinator not in ("", first), "a successor"
        )
        assert first not in placement(before)

        job.await_step(gate, spares=2)
        moved = samestep("migrate", job.run.path, "--rank", 3)
        assert moved.returncode == 0, moved.stderr
        job.hold(gate + 20)
        wait_until(lambda: any(isinstance(event, Checkpointed) for event in job.run.events()), "a checkpoint")

        # One to all of them is.
        for agent in job.agents.values():
            agent.terminate()
        job.wait(status=1)
        job.agents = {}
        job.start(*"ab")
        job.await_step(gate + 20)
        job.set_gate(None)
        job.wait()
    incidents = job.assert_same_as(oracle(TRAIN, LAYOUT, EPOCHS)).assert_lossless(["live", "disk"])
    assert [(i["kind"], i["ranks"], i["recovery"]) for i in incidents] == [
        ("unplanned", [0, 2, 3], "live"),
        ("planned", [0, 1], "live"),
        ("planned", [2, 3], "live"),
        ("planned", [], "disk"),
    ]
    assert not processes_of(tmp_path)


def test_a_node_can_be_lost_at_any_moment(oracle, tmp_path):
    moments = [("before groups", 0), ("backward", 2, 0), ("tail", 0, 1), ("after vote", 2, 6), ("protected", 1, 8)]
    plan = [fault(*moment, action="kill node") for moment in [*moments, ("before saving", 3)]]
    with Cluster(tmp_path, Loopback("abc"), TRAIN, "zero", 7, nodes=2, workers=2, plan=plan) as job:
        job.start(*"abc")
        for number in range(len(plan)):
            (dead,) = wait_until(lambda: [name for name, agent in job.agents.items() if agent.poll() is not None], "it")
            del job.agents[dead]
            if number + 1 < len(plan):
                job.start(f"spare{number}")
        job.wait()
    first, *later = job.assert_same_as(oracle(TRAIN, "zero", 7)).assert_lossless(("live", "memory"))
    assert len(later) >= len(moments) - 1 and {incident["recovery"] for incident in later} == {"live"}
    # The first fault takes the store. Workers that are still importing can never reach it, so they start again too.
    assert first["recovery"] == "live" or "lost the job's store in its set-up" in first["cause"]


def test_strangers_are_refused_and_a_coordinator_with_no_rank_is_not_missed(oracle, tmp_path):
    network = Loopback("abc")
    flags = ["--rdzv-backend", "static"]
    with Cluster(tmp_path, network, "count.py", nodes=2, flags=flags, gate=4) as job:
        job.agents = {host: job.launch(host, "--node-rank", rank) for rank, host in enumerate("abc")}
        job.await_step(4, spares=1)
        assert samestep("migrate", job.run.path, "--node", "a").returncode == 0
        before = job.await_step(4, spares=1)
        assert (placement(before), before.coordinator) == (["c", "b"], "a")

        for flags, env, cause in [
            ([], {"SAMESTEP_TOKEN": "guess"}, "the peer has another secret"),
            (["--run-dir", tmp_path / "elsewhere"], {}, "the peer has another secret"),
            (["--rdzv-id", "other"], {}, "its --rdzv-id is other and the job's is test"),
            (["--nproc-per-node", 2], {}, "its --nproc-per-node is 2 and the job's is 1"),
        ]:
            seen = job.console.count(cause)
            assert job.launch("x", "--node-rank", 5, *flags, env=env).wait() == 1
            assert job.console.count(cause) > seen

        ports = {port for _, port in listening([job.agents["a"].pid]) if not is_store(job, port)}
        ports.remove(urlsplit(before.page).port)  # which is read-only, and on loopback
        assert len(ports) == 4
        newer = frames.MAGIC + bytes([frames.WIRE_VERSION + 1]) + bytes(frames.NONCE_BYTES)
        unproved = frames.greeting(bytes(frames.NONCE_BYTES)) + bytes(frames.PROOF_BYTES)
        for port in ports:
            assert len(knock(port, b"x" * frames.GREETING_BYTES)) == len(knock(port, newer)) == frames.GREETING_BYTES
            assert len(knock(port, unproved)) == len(unproved)

        job.agents.pop("a").kill()
        job.await_status(lambda now: now.state == "running" and now.coordinator in ("b", "c"), "a new coordinator")
        after = job.hold(8)
        assert (after.generation, after.incidents) == (before.generation, before.incidents)
        assert [rank.pid for rank in after.ranks] == [rank.pid for rank in before.ranks]
        job.set_gate(None)
        job.wait()
    assert job.final() == oracle("count.py", ranks=2).final()


def is_store(job, port):
    """torch's store takes no secret. Its process inherits the socket, and names the port on its command line."""
    commands = [Path(f"/proc/{pid}/cmdline").read_bytes() for pid in processes_of(job.out)]
    return any(b"TCPStore" in command and command.endswith(b"\0%d\0" % port) for command in commands)


def test_a_job_of_one_node_listens_on_loopback_only(tmp_path):
    with Job(tmp_path, "count.py", ranks=2, gate=3) as job:
        job.await_step(3)
        assert {address for address, _ in listening(processes_of(tmp_path))} == {"0100007F"}


def test_an_endpoint_that_cannot_be_reached_is_named(tmp_path):
    port = free_port()
    flags = ["--nnodes", 2, "--node-rank", 1, "--master-port", port, "--rdzv-conf", "timeout=1"]
    done = samestep("run", *flags, __file__, env=os.environ | {"SAMESTEP_TOKEN": "secret"}, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"can't reach 127.0.0.1:{port}" in done.stderr


def test_a_plain_script_gets_torchruns_environment_on_two_nodes(tmp_path):
    seen = []
    for name, launcher in [("theirs", TORCHRUN), ("ours", [*SAMESTEP, "run"])]:
        job = Cluster(tmp_path / name, Loopback("ab"), "probe.py", nodes=2, workers=2, env={"SAMESTEP_TOKEN": "secret"})
        flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-port", job.network.port]
        with job:
            job.agents = {n: job.spawn([*launcher, *flags, "--node-rank", n, SCRIPTS / "probe.py"]) for n in (1, 0)}
            job.wait()
        seen.append([environment_of(job, rank) for rank in range(4)])
        for variables in seen[-1]:
            for varying in ("OUT", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"):
                del variables[varying]
    assert seen[0] == seen[1]


def environment_of(job, rank):
    return json.loads((job.out / f"seen-{rank}.json").read_text())["environment"]


def test_a_plain_script_starts_again_on_a_spare_node(tmp_path):
    with Cluster(tmp_path, Loopback("abc"), "probe.py", "--wait", nodes=2, flags=["--max-restarts", 1]) as job:
        job.start(*"abc")
        before = job.await_step(0, spares=1)
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, "the workers")
        job.agents.pop(before.coordinator).kill()
        job.wait()
    assert [environment_of(job, rank)["TORCHELASTIC_RESTART_COUNT"] for rank in range(2)] == ["1", "1"]
