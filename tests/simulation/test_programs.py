"""Nodes that would run something else than the job."""

import shlex

import pytest

from samestep._coordinator.core import programs
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Send
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.program import Program
from samestep._protocol.settings import History, JobSettings
from tests.simulation.world import World


def program(arguments="", script="first", **more):
    return Program(script_name="train.py", script=script, arguments=tuple(shlex.split(arguments)), **more)


@pytest.mark.parametrize(
    ("first_nodes", "newcomer", "difference"),
    [
        (["--lr 1 --bf16"], "--bf16 --lr=1", None),
        (["--lr 1"], "--lr 2", "have `--lr 2` where the job's have `--lr 1`"),
        (["--lr 1"], "--lr 1 --eval", "have `--eval` where the job's have nothing"),
        (["--lr 1 --eval"], "--lr 1", "have nothing where the job's have `--eval`"),
        (["--shift -1"], "--shift -2", "have `--shift -2` where the job's have `--shift -1`"),
        (["a.yaml b.yaml"], "b.yaml a.yaml", "have `b.yaml a.yaml` where the job's have `a.yaml b.yaml`"),
        (["--node 0 --lr 1", "--node 1 --lr 1"], "--node 7 --lr 1", None),
        (["--node 0 --lr 1", "--node 1 --lr 1"], "--node 1 --lr 2", "have `--lr 2` where"),
        (["--node 0 data", "--node 1 data"], "--node 2 other", "have `--node 2 other` where"),
        (["--log out --lr 1", "--lr 1"], "--lr 1 --log elsewhere", None),
        (["--log out --lr 1", "--lr 1"], "--lr 2", "have `--lr 2` where"),
        (["node=0 model.size=1", "node=1 model.size=1"], "model.size=1 node=2", None),
        (["node=0 model.size=1", "node=1 model.size=1"], "node=2 model.size=2", "have `model.size 2` where"),
    ],
)
def test_arguments_may_differ_only_where_the_first_nodes_do(first_nodes, newcomer, difference):
    job = programs.common_to([program(arguments) for arguments in first_nodes])
    why = programs.why_different(program(newcomer), job, example=program(first_nodes[0]))
    assert difference in why if difference else why is None


def start(first_nodes, spares=0):
    """Returns the world, and why each node was told to exit."""
    world = World(nodes=len(first_nodes) - spares, spares=spares, steps=10_000)
    world.programs.update(zip("abcdef", first_nodes, strict=False))
    reasons = {}

    def note(_, effect):
        if isinstance(effect, Send) and isinstance(effect.message, m.Shutdown):
            reasons[world.nodes[effect.node].name] = effect.message.reason

    world.listeners.append(note)
    world.run(8)
    return world, reasons


def add(world, **newcomers):
    world.programs.update(newcomers)
    for name in newcomers:
        world.add(name)


def assert_trains_on(world, names):
    world.run(30)
    step = world.lease.job_record.step
    world.run(3)
    assert [name for _, name in world.lease.job_record.placement] == list(names)
    assert world.lease.job_record.step > step


@pytest.mark.parametrize(
    ("stranger", "difference"),
    [
        (program("--lr 1", script="second"), "its script train.py has other content than the job's"),
        (program("--lr 2"), "have `--lr 2` where the job's have `--lr 1`"),
        (program("--lr 1", protocol="newer"), "its samestep protocol is newer"),
        (program("--lr 1", accelerate_config="bf16"), "it has an --accelerate-config, and the job has none"),
    ],
)
def test_a_stranger_is_refused(stranger, difference):
    world, reasons = start([program("--lr 1")] * 2)
    add(world, x=stranger)
    assert_trains_on(world, "ab")
    assert reasons.keys() == {"x"} and difference in reasons["x"]


def test_a_node_with_another_script_does_not_start_the_job():
    world, reasons = start([program(), program(script="second"), program()], spares=1)
    assert_trains_on(world, "ac")
    assert reasons.keys() == {"b"}


def test_a_spare_that_joined_before_the_start_is_checked_then():
    core = Coordinator(Membership(JobSettings(1, 2, 2, program=program("--lr 1")), 0, "a", 0, 0.0), History())
    for name, node_rank, arguments in [("a", 0, "--lr 1"), ("x", 2, "--lr 2"), ("y", 3, "--lr 1"), ("b", 1, "--lr 1")]:
        options = {"nodes": (2, 2), "node_rank": node_rank, "program": program(arguments)}
        effects = core.from_agent(name, m.Join(name, name, 1, Ports(0, 0, 0, 0), (name,), **options), 0.0)
    sent = {(effect.node, type(effect.message)) for effect in effects if isinstance(effect, Send)}
    assert {entry for entry in sent if entry[0] in "xy"} == {("x", m.Shutdown), ("y", m.Layout)}


def test_the_next_coordinator_knows_which_arguments_may_differ():
    world, reasons = start([program("--node 0 --lr 1"), program("--node 1 --lr 1")])
    world.cut_power(world.named("a"))
    world.run(15)
    add(world, x=program("--node 1 --lr 2"))
    world.run(5)
    add(world, y=program("--node 2 --lr 1"))
    assert_trains_on(world, "yb")
    assert reasons.keys() == {"x"} and "have `--lr 2` where the job's have `--lr 1`" in reasons["x"]


@pytest.mark.parametrize("stranger", [program("--lr 1", script="second"), program("--lr 2")])
def test_a_stranger_that_wins_an_election_leaves_the_job_to_its_members(stranger):
    world, reasons = start([program("--lr 1")] * 3)
    world.cut_power(world.named("a"))
    for name in "bc":
        world.lose_leases(world.named(name))
    add(world, x=stranger)
    world.run(20, until=lambda: world.lease.leader.term == 1)
    assert world.terms[1].node.name == "x"
    world.heal()
    world.run(10)
    add(world, y=program("--lr 1"))
    assert_trains_on(world, "ybc")
    assert reasons.keys() == {"x"} and reasons["x"].startswith("this node is refused: its script")


def test_a_job_that_lost_all_its_nodes_starts_again_with_an_edited_script():
    world, reasons = start([program("--lr 1")] * 2)
    for node in world.living():
        world.cut_power(node)
    add(world, **dict.fromkeys("xy", program("--lr 2", script="edited")))
    assert_trains_on(world, "xy")
    add(world, z=program("--lr 1"))
    world.run(5)
    assert reasons.keys() == {"z"}
