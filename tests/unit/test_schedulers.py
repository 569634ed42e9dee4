"""What needs no cluster: which pods are borrowed, a watch's troubles, and wrong settings."""

import asyncio
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from lightkube import KubeConfig
from lightkube.config.models import Cluster, User
from lightkube.models.core_v1 import NodeSpec, Taint
from lightkube.resources.core_v1 import Node

from samestep._agent.schedulers.kubernetes import node_watch
from samestep._agent.schedulers.kubernetes.api import Api
from samestep._agent.schedulers.kubernetes.borrowing import JOINS_WITHIN_S, BorrowingPolicy, Orders, Pod
from samestep._agent.schedulers.kubernetes.scheduler import domain_in
from samestep._coordinator.core.departures import Census
from tests.harness import SCRIPTS, samestep


def census(working, spares="", lost=""):
    """Of a job of three nodes. Each letter is a pod."""
    working, spares, lost = (frozenset(f"id@{pod}" for pod in pods) for pods in (working, spares, lost))
    return Census(dict.fromkeys(working | spares | lost, ""), working, spares, spares, 3, len(working) == 3)


def running(names):
    """Capitals are borrowed."""
    return [Pod(name, name.isupper(), is_placed=True, is_running=True) for name in names]


def pending(name):
    return Pod(name, name.isupper(), is_placed=False, is_running=False)


def decide(policy, now, state, pods):
    return Orders() if policy.is_satisfied(state) else policy.decide(state, pods, now)


@pytest.mark.parametrize(
    ("spares", "state", "pods", "orders"),
    [
        (1, census("abc", "d"), running("abcd"), Orders()),
        (0, census("ab", lost="c"), running("abc"), Orders(1)),
        (1, census("ab", lost="c"), [*running("abc"), pending("X")], Orders(1)),
        (1, census("abc"), [*running("abc"), pending("d")], Orders()),
        (1, census("abc"), [*running("abc"), pending("d"), pending("X")], Orders(0, ("X",))),
        (1, census("abc"), [*running("abcd"), pending("X")], Orders(0, ("X",))),
        (1, census("abc", "dX"), running("abcdX"), Orders(0, ("X",))),
        (0, census("abX", "d"), running("abdX"), Orders(0, ("X",))),
        (0, census("aXY", "d"), running("adY"), Orders()),
        (1, census("ab", "dX", lost="c"), running("abcdX"), Orders()),
    ],
)
def test_a_job_borrows_what_it_lacks_and_no_more(spares, state, pods, orders):
    assert decide(BorrowingPolicy(spares), 0, state, pods) == orders


@pytest.mark.parametrize("is_queued", [False, True])
def test_under_kueue_an_idle_borrowed_pod_makes_room_for_the_jobs_own(is_queued):
    pods = [*running("abc"), pending("d"), Pod("X", True, is_placed=True, is_running=True, is_queued=is_queued)]
    policy = BorrowingPolicy(1)
    assert policy.is_satisfied(census("abc", "X"))
    assert policy.decide(census("abc", "X"), pods, 0) == Orders(0, ("X",) * is_queued)
    assert policy.decide(census("abc"), pods[:4], 1) == Orders()


@pytest.mark.parametrize(
    ("keys", "is_notice", "within_s"),
    [
        (["nvidia.com/gpu"], False, None),
        (["cloud.google.com/maintenance-window-started"], True, None),
        (["node.kubernetes.io/out-of-service"], True, 0),
        (["aws-node-termination-handler/rebalance-recommendation"], True, None),
        (["aws-node-termination-handler/rebalance-recommendation", "aws-node-termination-handler/spot-itn"], True, 120),
    ],
)
def test_a_nodes_most_urgent_taint_counts(keys, is_notice, within_s):
    notice = node_watch.notice_of(Node(spec=NodeSpec(taints=[Taint(key=key, effect="NoSchedule") for key in keys])))
    assert (keys[-1] in notice.cause, notice.within_s) == (is_notice, within_s)


def test_a_nodes_domain_is_its_nvlink_domain_unless_another_label_is_named():
    labels = {"topology.k8s.aws/network-node-layer-3": "switch", "nvidia.com/gpu.clique": "clique", "row": "7"}
    assert [domain_in(labels, ""), domain_in(labels, "row"), domain_in({"row": "7"}, "")] == ["clique", "7", ""]
    with pytest.raises(OSError, match="no label rack"):
        domain_in(labels, "rack")


def test_a_pod_that_never_joins_is_written_off():
    policy = BorrowingPolicy(1)
    assert decide(policy, 0, census("abc"), running("abcd")) == Orders()
    assert decide(policy, JOINS_WITHIN_S + 1, census("abc"), running("abcd")) == Orders(1)


def test_pods_that_fail_at_once_are_made_ever_more_slowly():
    policy = BorrowingPolicy(1)
    made_at = []
    for now in range(100):
        if decide(policy, now, census("abc"), running("abc")).borrow:
            policy.on_borrowed(f"X{now}")
            made_at.append(now)
    assert made_at == [0, 11, 32, 73]


def test_a_watch_that_is_refused_or_expires_warns_once_and_goes_on(capsys, monkeypatch):
    """A real server can't be made to expire a watch on demand."""
    forbidden = 403, {"kind": "Status", "code": 403, "message": 'User "x" cannot watch resource "nodes"'}
    expired = 200, {"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old resource version"}}
    cordoned = 200, {"type": "ADDED", "object": {"metadata": {"resourceVersion": "7"}, "spec": {"unschedulable": True}}}
    answers = [forbidden, forbidden, cordoned, expired, expired, cordoned]
    asked = []

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers[min(len(asked), len(answers) - 1)]
            asked.append(self.path)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() + b"\n")

    async def hear_twice(api):
        news = asyncio.Queue()
        watching = asyncio.create_task(node_watch.watch(api, "n", news.put_nowait))
        causes = [(await news.get()).cause for _ in range(2)]
        watching.cancel()
        return causes

    monkeypatch.setattr(node_watch, "_FIRST_RETRY_S", 0.01)
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = KubeConfig.from_one(cluster=Cluster(f"http://127.0.0.1:{server.server_port}"), user=User(token="t"))
        assert asyncio.run(hear_twice(Api(config))) == ["is cordoned"] * 2
        server.shutdown()
    assert ["resourceVersion=7" in path for path in asked[3:5]] == [True, False]
    refusal, expiry = capsys.readouterr().err.splitlines()
    assert "may not watch nodes" in refusal and "has expired" in expiry


POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1", "NODE_NAME": "n", "POD_NAME": "p"}
TASK = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "n", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}
ON_KUBERNETES = ["--rdzv-backend=kubernetes", "--rdzv-id=job"]


@pytest.mark.parametrize(
    ("variables", "flags", "text"),
    [
        ({**POD, "KUBERNETES_SERVICE_HOST": ""}, ON_KUBERNETES, "only in a pod"),
        ({**POD, "POD_NAME": ""}, ON_KUBERNETES, "from the pod's metadata.name"),
        (POD, [*ON_KUBERNETES, "--rdzv-id=My_Job"], "small letters"),
        (POD, [*ON_KUBERNETES, "--rdzv-conf=spare_nodes=some"], "give a number"),
        (POD, [*ON_KUBERNETES, "--nnodes=1"], "--nnodes 2 or more"),
        ({**TASK, "SLURM_STEP_NUM_TASKS": "16"}, [], "--ntasks-per-node=1"),
        ({**TASK, "SAMESTEP_MAX_DRAINS": "all"}, [], "SAMESTEP_MAX_DRAINS is 'all'"),
    ],
)
def test_a_wrong_setting_gets_one_line(variables, flags, text, tmp_path):
    done = samestep("run", "--nnodes=2", *flags, SCRIPTS / "count.py", env=os.environ | variables, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and text in done.stderr


def test_a_task_whose_directory_is_not_shared_says_so(tmp_path):
    variables = os.environ | TASK | {"SLURM_PROCID": "1"}
    done = samestep("run", "--nnodes=2", "--rdzv-conf=timeout=0.5", SCRIPTS / "count.py", env=variables, cwd=tmp_path)
    assert done.returncode == 1 and "a directory that all nodes share" in done.stderr
