"""A job of several agents on this host, whose nodes are given domains."""

from samestep._protocol.events import Checkpointed
from tests.harness import wait_until
from tests.hosts import Cluster, Loopback, placement

TRAIN = ("train_layout.py", "fsdp", 7)
DOMAINS = {"a": "x", "b": "y", "c": "x", "d": "y", "e": "y", "f": "z"}


def test_a_whole_domain_is_lost_and_no_step_with_it(oracle, tmp_path):
    # A job that has reached its gate stages no checkpoint, so the script waits for the proposal on its way there.
    options = {"gate": 6, "flags": ["--checkpoint-every", "0.01"], "env": {"AWAIT_PROPOSAL_AT": "4"}}
    with Cluster(tmp_path, Loopback("abcdef"), *TRAIN, **options) as job:
        for host in "abcd":
            job.agents[host] = job.launch(host, "--node-domain", DOMAINS[host])
        assert placement(job.await_step(6)) == list("acbd")
        for host in "ef":
            job.agents[host] = job.launch(host, env={"SAMESTEP_NODE_DOMAIN": DOMAINS[host]})
        before = job.await_step(6, spares=2)
        wait_until(lambda: any(isinstance(event, Checkpointed) for event in job.run.events()), "a checkpoint")

        job.get_going(8)
        for host in "bd":
            job.agents.pop(host).kill()
        after = job.await_status(lambda now: now.state == "running" and not {*"bd"} & {*placement(now)}, "a recovery")
        assert after.incidents > before.incidents and sorted(placement(after)[2:]) == list("ef")
        job.set_gate(None)
        job.wait()
    assert [notice for notice in job.notices() if "domain" in notice] == ["the nodes are in 2 domains"]
    job.assert_same_as(oracle(*TRAIN)).assert_lossless()
