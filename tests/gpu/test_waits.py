"""What a step on a GPU waits for, allocates and copies, and which way the bytes of a recovery take."""

import json
from dataclasses import dataclass

import pytest

from tests.gpu import machine
from tests.harness import Job, fault
from tests.hosts import Cluster, Loopback

pytestmark = pytest.mark.simulator

RANKS = 2
CHUNK_BYTES = 256 << 10
TABLE_BYTES = 1 << 20
STEADY_STEPS = range(20, 35)  # step 32 compares the replicas in full
# After the first, rank 1 gets garbage for its batch norm's counter. The second is only for jobs of two nodes.
FAULTS = [fault("loop head", 0, 10, once_waiting=[1]), fault("backward", 1, 14, "kill node")]


@dataclass
class Run:
    job: Job
    plain: Job
    layout: str
    nodes: int

    def added(self, rank, count):
        """For each steady step, how much more of something it takes than under torchrun."""
        ours = notes(self.job, rank)
        plain = notes(self.plain, rank)
        return [count(ours, step) - count(plain, step) for step in STEADY_STEPS]

    @property
    def gradient_bytes(self):
        return notes(self.job, 0)["weight bytes"]

    @property
    def state_bytes(self):
        return 2 * self.gradient_bytes  # weights and momentum

    def backup_bytes(self, rank):
        """For each steady step. Gradients that were copied early, and changed before the commit, count twice."""
        if self.layout == "ddp":
            return [0] * len(STEADY_STEPS)
        outdated = [notes(self.job, rank)["outdated bytes"][str(step)] for step in STEADY_STEPS]
        assert max(outdated) <= self.gradient_bytes
        return [self.state_bytes + self.gradient_bytes + nbytes for nbytes in outdated]


@pytest.fixture(scope="module", params=["ddp on 1", "fsdp on 1", "ddp on 2", "fsdp on 2"])
def run(request, oracle, tmp_path_factory):
    """On one node or on two. With such a lag, a kernel runs only when something waits for it."""
    layout, _, nodes = request.param.split()
    env = machine.environment(gpus=RANKS + 1) | {"SIMGPU_LAG_MS": "600000"}
    command = ["count_waits.py", layout, TABLE_BYTES, CHUNK_BYTES]
    out = tmp_path_factory.mktemp("waits")
    if nodes == "1":
        job = Job(out, *command, ranks=RANKS, flags=["--spares", 1], plan=FAULTS[:1], env=env).wait()
    else:
        job = run_on_two_nodes(out, command, env | machine.environment(gpus=1))
    return Run(job, oracle(*command, ranks=RANKS, env=env), layout, int(nodes))


def run_on_two_nodes(out, command, env):
    with Cluster(out, Loopback("abc"), *command, nodes=2, plan=FAULTS, env=env) as job:
        job.start(*"abc")
        return job.outlive_a_node().wait()


def notes(job, rank):
    return json.loads((job.out / f"waits-{rank}.json").read_text())


def change(notes, name, start, end):
    return notes["counters"][str(end)].get(name, 0) - notes["counters"][str(start)].get(name, 0)


def in_step(name):
    return lambda notes, step: change(notes, name, step, step + 1)


def bytes_for_the_cpu(notes, start, end):
    """All that crosses between the host and the GPU, except what goes straight to or from an arena."""
    crossing = change(notes, "bytes to host", start, end) + change(notes, "bytes to device", start, end)
    return crossing - change(notes, "bytes to and from registered memory", start, end)


@pytest.mark.parametrize(("name", "most"), [("device waits", 0), ("pinned allocations", 0), ("host waits", 4)])
def test_what_a_steady_step_adds(name, most, run):
    for rank in range(RANKS):
        added = run.added(rank, in_step(name))
        assert max(added) <= most, added


def test_a_backup_goes_through_nccl_to_pinned_memory_and_leaves_out_a_constant_buffer(run):
    for rank in range(RANKS):
        stored = run.added(rank, in_step("bytes to and from registered memory"))
        received = run.added(rank, in_step("bytes from peers"))
        held = run.backup_bytes(rank if run.nodes == 1 else 1 - rank)
        assert stored == held
        assert received == pytest.approx([nbytes * (run.nodes - 1) for nbytes in held], abs=TABLE_BYTES / 2)
        for_the_cpu = run.added(rank, lambda notes, step: bytes_for_the_cpu(notes, step, step + 1))
        assert max(for_the_cpu) < run.state_bytes / 5, for_the_cpu  # the checksums of our small chunks


def test_a_recovery_copies_from_gpu_to_gpu(run):
    replacement = notes(run.job, 0)
    span = "before the copy", "after the copy"
    is_from_own_arena = run.layout == "fsdp" and run.nodes == 1
    way = "bytes to and from registered memory" if is_from_own_arena else "bytes from peers"
    assert change(replacement, way, *span) >= run.state_bytes
    assert bytes_for_the_cpu(replacement, *span) < run.state_bytes / 5


def test_the_extra_gpu_memory_is_a_few_chunks(run):
    most_bytes = 6 * CHUNK_BYTES  # two to send, two to receive, one for checksums, and one for all that is small
    assert most_bytes < run.state_bytes / 5
    for rank in range(RANKS):
        added = run.added(rank, lambda notes, step: notes["peak bytes"][str(step)])
        assert 0 < max(added) <= most_bytes, added


def test_the_commit_waits_for_collectives_that_the_update_does_not_need(run):
    for rank in range(RANKS):
        ours, plain = (notes(job, rank)["finished at the update"] for job in (run.job, run.plain))
        assert [ours[str(step)] for step in STEADY_STEPS] == [[True, True]] * len(STEADY_STEPS)
        assert [plain[str(step)] for step in STEADY_STEPS] == [[False, False]] * len(STEADY_STEPS)


def test_a_worker_and_a_node_are_lost_with_the_same_bits(run):
    incidents = run.job.assert_same_as(run.plain).assert_lossless()
    assert [incident["ranks"] for incident in incidents] == [[0], [1]][: run.nodes]
