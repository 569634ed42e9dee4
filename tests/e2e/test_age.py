"""Nothing that a recovery waits for grows with the job's steps, its recoveries or its event log."""

import json
from pathlib import Path

import psutil
import pytest

from benchmarks.age import DAY_S, write_old_log
from samestep._protocol.events import Incident
from samestep._rundir.log_summary import read_tail
from tests.harness import Job, fault, samestep, wait_until
from tests.hosts import Cluster, Loopback

TRAIN = "train_long.py"
EPOCH = 10  # steps
# One object for each step, or one event for each epoch, would be more. The replay log is shortened every few epochs,
# and gloo keeps the files of a few old groups until its timeout.
ALLOWED_GROWTH = {"objects": 900, "replay log events": 12, "snapshot bytes": 80_000, "threads": 12, "files": 24}


@pytest.mark.parametrize(("steps", "recoveries"), [(1200, 4), (10_000, 30)], ids=["short", "long"])
def test_an_old_job_holds_no_more_than_a_young_one(steps, recoveries, oracle, tmp_path):
    young = 155
    plan = [fault("forward", 1, 112), fault("between epochs", 1, 130)]
    plan += [fault("forward", 1, 200 + 17 * number) for number in range(recoveries)]
    plan.append(fault("between epochs", 0, steps + EPOCH))
    old = steps + 5
    last = steps + 3 * EPOCH
    env = {"MEASURE_AT": f"{young} {old}"}
    with Job(tmp_path, TRAIN, last, ranks=2, plan=plan, env=env, gate=young) as job:
        agent = psutil.Process(job.process.pid)
        agent_sizes = []
        for step, next_gate in [(young, old), (old, None)]:
            job.await_step(step)
            agent_sizes.append((agent.memory_info().rss, agent.num_fds()))
            job.set_gate(next_gate)
        job.wait()
    assert job.final() == oracle(TRAIN, last, ranks=2).final()
    assert len(job.assert_lossless()) == len(plan)
    for rank in range(2):
        before, after = (json.loads((tmp_path / f"sizes-{rank}-{step}.json").read_text()) for step in (young, old))
        grown = [name for name in before if after[name] > before[name] + ALLOWED_GROWTH.get(name, 0)]
        assert not grown, (rank, before, after)
    (young_bytes, young_files), (old_bytes, old_files) = agent_sizes
    assert old_bytes < young_bytes + (4 << 20)
    assert old_files <= young_files + 12


def bytes_read_by(agent):
    """By its event loop. The figure of the whole process would include its children's."""
    return int(Path(f"/proc/{agent.pid}/task/{agent.pid}/io").read_text().split()[1])


def test_the_coordinators_node_is_lost_with_a_month_in_the_event_log(oracle, tmp_path):
    earlier_incidents = 300
    log = write_old_log(tmp_path / "run", 30 * DAY_S, earlier_incidents).log
    log_bytes = log.stat().st_size
    assert log_bytes > 149e6
    with Cluster(tmp_path, Loopback("abc"), TRAIN, 60, nodes=2, gate=25) as job:
        job.start("a")
        wait_until(job.run.contact, "a first coordinator")
        job.start("b")
        job.await_step(25)
        job.start("c")
        before = job.await_status(lambda now: any(one.node == "c" and one.ready for one in now.spares), "a spare node")
        assert before.incidents == earlier_incidents
        lost = job.agents.pop(before.coordinator)
        read_before = {name: bytes_read_by(agent) for name, agent in job.agents.items()}
        assert read_before["c"] < log_bytes / 2, "a node that joins has read the log"
        lost.kill()
        lost.wait()
        after = job.await_incident(before)
        assert after.coordinator in job.agents
        for name, agent in job.agents.items():
            assert bytes_read_by(agent) - read_before[name] < log_bytes / 10, name
        job.set_gate(None)
        job.wait()
    assert job.final() == oracle(TRAIN, 60, ranks=2).final()
    (*_, incident) = (event for event in read_tail(log) if isinstance(event, Incident))
    assert (incident.number, incident.recovery, incident.steps_lost) == (earlier_incidents + 1, "live", 0)
    report = json.loads(samestep("report", job.run.path, "--json").stdout)
    assert (len(report["incidents"]), report["runs"][0]["condition"]) == (earlier_incidents + 1, "finished")
    log.unlink()  # pytest keeps its folders
