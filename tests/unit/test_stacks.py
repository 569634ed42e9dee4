"""How stacks are gathered, grouped and bounded, with no process."""

import asyncio
import faulthandler
import socket
import threading

import pytest
from msgspec import structs
from rich.console import Console

from samestep._agent import inquiries, stack_text
from samestep._coordinator.core import stacks
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Record, Reply, Say, Send
from samestep._coordinator.core.membership import Membership
from samestep._protocol import events
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.settings import History, JobSettings
from samestep._protocol.stacks import (
    MAIN_THREAD,
    NATIVE_THREAD,
    STORED,
    LastCollective,
    StackFrame,
    ThreadStack,
    WorkerStack,
    describe_stacks,
)
from samestep._tools.report.cost_estimate import ReportInputs
from samestep._tools.report.history import RunHistory
from samestep._tools.report.page import render_report
from samestep._tools.report.summary import build_report
from samestep._tools.report.views import show_report
from samestep._transport.stack_file import StackFile, TallyTable
from samestep._worker.stack_watch import take_thread_stacks

WAITING = m.Activity(m.Region.STEP, calls=5, steps=5, ticks=1, waiting=True, longest_step_s=0.1)
COMPUTING = structs.replace(WAITING, waiting=False)


def stack_in(function, depth=1):
    return WorkerStack((ThreadStack(MAIN_THREAD, (StackFrame("train.py", 7, function),) * depth),))


class ScriptedJob:
    """The real coordinator. Each rank's agent sends `seen(rank)`, and says that the rank is in `function_of(rank)`."""

    def __init__(self, nodes=1, workers=4, depth=1):
        self.core = Coordinator(
            Membership(JobSettings(workers, nodes, nodes, hang_timeout_s=3), 0, "0", 0, 0), History()
        )
        self.membership = self.core.job.membership
        self.now = 0.0
        self.effects = []
        self.depth = depth
        self.function_of = lambda rank: "backward"
        self.mute_nodes = set()
        for node in map(str, range(nodes)):
            join = m.Join(node, f"node{node:0>4}", workers, Ports(0, 0, 0, 0), (node,), nodes=(nodes, nodes))
            self.core.from_agent(node, join, 0.0)
        self.core.on_persisted(1, 0.0)
        self.workers_on = {node.id: [] for node in self.membership.groups}
        for worker in self.membership.holders():
            self.workers_on[worker.node].append(worker)

    def take(self, effects):
        self.effects += effects
        for send in [effect for effect in effects if isinstance(effect, Send)]:
            if isinstance(send.message, m.TakeStacks) and send.node not in self.mute_nodes:
                self.take(self.core.from_agent(send.node, self.answer(send.node, send.message), self.now))

    def answer(self, node, order):
        places = [(worker.name, self.function_of(worker.rank)) for worker in self.workers_on[node]]
        found = [m.EqualWorkers((name,), (abs(hash(at)), 0), stack_in(at, self.depth)) for name, at in places]
        return m.StacksTaken(order.ticket, tuple(found))

    def run(self, seconds, seen):
        end = self.now + seconds
        while self.now < end and not self.killed():
            self.now += 0.2
            for node, workers in self.workers_on.items():
                heard = (m.WorkerActivity(worker.name, *seen(worker.rank)) for worker in workers)
                self.take(self.core.from_agent(node, m.Heartbeat(tuple(heard)), self.now))
            self.take(self.core.tick(self.now))

    def ask(self):
        self.take(self.core.from_client(0, m.AskStacks(), self.now))

    def of_kind(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def killed(self):
        return [send.message.worker for send in self.of_kind(Send) if isinstance(send.message, m.Kill)]


def with_one_stuck(rank):
    return COMPUTING if rank == 2 else WAITING, 0.0, False


def test_the_stuck_rank_comes_first_and_no_rank_is_disturbed_before_the_stacks_are_in():
    job = ScriptedJob()
    job.function_of = lambda rank: "log" if rank == 0 else "backward"
    job.run(4, with_one_stuck)
    heads = [line for line in job.core.job.recovery.incident.stacks.splitlines() if line.startswith("rank")]
    assert heads == ["rank 2 on node0000: stuck (step)", "rank 0 on node0000", "ranks 1, 3 on node0000"]
    assert [type(send.message) for send in job.of_kind(Send)][:2] == [m.TakeStacks, m.Kill]


def test_an_agent_that_gives_no_stacks_delays_the_recovery_by_a_bounded_time():
    job = ScriptedJob()
    job.mute_nodes = {"0"}
    job.run(3 + stacks.PATIENCE_S + 1, with_one_stuck)
    assert job.killed() == ["worker-3"]
    assert "rank 2 on node0000: stuck (step); its node did not answer" in job.core.job.recovery.incident.stacks


def test_a_rank_that_goes_on_while_the_stacks_are_taken_is_kept():
    job = ScriptedJob()
    job.mute_nodes = {"0"}
    job.run(4, with_one_stuck)
    assert [type(send.message) for send in job.of_kind(Send)] == [m.TakeStacks]
    job.run(10, lambda rank: (structs.replace(WAITING, ticks=round(job.now * 10)), 0.0, False))
    assert not job.killed() and not job.core.job.recovery


def test_a_gil_holder_is_blamed_although_its_last_heartbeat_is_of_an_earlier_wait():
    job = ScriptedJob()
    old = structs.replace(WAITING, region=m.Region.FIRST_STEPS, calls=1, steps=1)
    job.run(4, lambda rank: (WAITING, 0.0, False) if rank else (old, 0.5, False, m.Work.NONE, job.now, m.Region.STEP))
    assert job.killed() == ["worker-1"] and not job.core.job.ending


@pytest.mark.parametrize(("longest_step_s", "told"), [(0.1, 1), (30.0, 0)])
def test_ranks_that_stop_together_are_reported_once_unless_steps_take_that_long(longest_step_s, told):
    job = ScriptedJob()
    job.run(60, lambda rank: (structs.replace(COMPUTING, longest_step_s=longest_step_s), 0.0, False))
    said = [say.text for say in job.of_kind(Say)]
    assert not job.killed() and len(said) == told
    assert all(text.startswith("no rank has made progress for 3 s") and "in backward" in text for text in said)
    assert sum(bool(getattr(record.event, "stacks", "")) for record in job.of_kind(Record)) == told


def test_a_deadlock_that_ends_the_job_is_one_failure_with_stacks_that_stay_text():
    job = ScriptedJob()
    job.function_of = lambda rank: "<script>" if rank == 3 else "backward"
    job.run(4, lambda rank: (structs.replace(WAITING, calls=5 + (rank == 3)), 0.0, False))
    for worker in job.membership.holders():
        job.take(job.core.from_agent("0", m.Exited(worker.name, -9, None), job.now))
    history = RunHistory("run", [record.event for record in job.of_kind(Record)])
    report = build_report([history], ReportInputs())
    (fatal,) = report["fatal_failures"]
    assert report["failures"] == 1 and "disagree" in fatal["cause"] and fatal["stacks"].startswith("rank 3 on")
    page = render_report(report, [history])
    assert "line 7, in &lt;script&gt;" in page and "in <script>" not in page


def test_a_report_has_the_stacks_of_a_standstill_until_the_job_gets_further():
    stall = events.Stall(5, 20.0, False, "ranks 0-1 [red]on a")
    history = RunHistory("run", [events.RunStarted(1, ("x.py",), 2), events.Progress(5), stall])
    console = Console(record=True)
    console.print(show_report(build_report([history], ReportInputs())))
    assert "ranks 0-1 [red]on a" in console.export_text()
    history.extend([events.Progress(6)])
    assert build_report([history], ReportInputs())["runs"][0]["stacks"] == ""


def test_the_stacks_of_16000_ranks_are_bounded():
    job = ScriptedJob(nodes=2000, workers=8, depth=100)
    job.function_of = lambda rank: "f" * 200 + ("odd" if rank == 12345 else str(rank % 3))
    job.ask()
    job.function_of = lambda rank: "f" * 200 + str(rank)
    job.ask()
    hung, training = (reply.answer.groups for reply in job.of_kind(Reply))
    assert (hung[0].ranks, len(hung), len(training)) == ((12345,), 4, stacks.MOST_PLACES + 1)
    for groups in (hung, training):
        assert sorted(rank for group in groups for rank in group.ranks) == list(range(16000))
        assert len(describe_stacks(groups, STORED)) < 66_000


# The agent's part.


def test_faulthandlers_text_gives_the_same_stack_as_the_control_thread(tmp_path):
    has_begun = threading.Lock()
    may_end = threading.Lock()

    def wärte():
        return has_begun.release(), may_end.acquire()

    has_begun.acquire()
    may_end.acquire()
    thread = threading.Thread(target=wärte, name="loader")
    thread.start()
    with has_begun, open(tmp_path / "dump", "w") as file:
        (taken,) = [stack for stack in take_thread_stacks() if stack.name == "loader"]
        faulthandler.dump_traceback(file)
    may_end.release()
    parsed = stack_text.parse_dump((tmp_path / "dump").read_text(), thread.ident)
    assert ThreadStack(MAIN_THREAD, taken.frames) in parsed and taken.frames[0].function == "wärte"


def test_only_what_tells_ranks_apart_is_compared():
    script = StackFrame("/home/samestep/train.py", 7, "step")
    ours = StackFrame("/lib/python3.11/site-packages/samestep/_worker/collectives/waiting.py", 1, "wait")

    def digests(*threads, frames=(ours, script), last=LastCollective("ranks 0-7", "allreduce", 3)):  # noqa: B008
        return stack_text.digests(WorkerStack(stack_text.tidy([*threads, ThreadStack(MAIN_THREAD, frames)]), (last,)))

    assert digests() == digests(frames=(structs.replace(ours, line=2), script, ours))
    assert digests() == digests(ThreadStack("logger", (script,)))
    assert digests() == digests(last=LastCollective("ranks 8-15", "allreduce", 3))
    assert digests() != digests(frames=(ours, structs.replace(script, line=8)))
    assert digests() != digests(ThreadStack(NATIVE_THREAD, (script,)))
    assert digests() != digests(last=LastCollective("ranks 0-7", "allreduce", 4))


def test_names_cannot_steer_a_terminal():
    (thread,) = stack_text.tidy([ThreadStack("a\x1b[2J", (StackFrame("b\n" * 500, 1, "c\r"),))])
    assert repr(thread).count("\\") == 0 and len(thread.frames[0].file) < 300


def test_the_agent_reads_each_groups_last_collective_however_many_groups_come_and_go():
    file = StackFile()
    table = TallyTable(file.path)
    world = table.take("world")
    for _ in range(1000):
        passing = table.take("passing")
        passing.count_collective("barrier")
        table.give_back(passing)
    pipeline = table.take("pipeline")
    for name in ("allgather_coalesced", "allreduce", "allreduce"):
        world.count_collective(name)
    pipeline.note_point_to_point("recv", 0)
    assert file.last_collectives() == (
        LastCollective("world", "allreduce", 3),
        LastCollective("pipeline", "recv", 0, 0),
    )
    for _ in range(1000):
        table.take("one too many").count_collective("barrier")
    assert file.last_collectives()[0] == LastCollective("world", "allreduce", 3)
    file.close()


def test_a_probe_needs_only_the_peers_kernel(monkeypatch):
    monkeypatch.setattr(m, "LINK_PATIENCE_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as never_accepts, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        peers = {"own": closed.getsockname(), "busy": never_accepts.getsockname(), "cut": closed.getsockname()}
        answer = asyncio.run(inquiries.probe_links(m.ProbeLinks(1, peers), "own"))
    assert answer.errors == {"cut": "connection refused"}
