"""The charts, on a cluster with real kubelets. Each test leaves it with four nodes or more that are free."""

import json

import pytest
import yaml
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Event, Node, Pod

from tests.clusters.kube import CHARTS, DEVICE, IMAGE, Kubernetes, Release, from_this_host
from tests.harness import ROOT, wait_until
from tests.hosts import placement

TRAIN = ("train_layout.py", "fsdp", 14)
AS_COUNT = "--as=system:serviceaccount:default:count"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes"), "abcdef") as cluster:
        cluster.add_nodes(*"abcde")
        yield cluster


def start_other_work(cluster, host):
    container = {"name": "sleep", "image": IMAGE, "resources": {"limits": {DEVICE: 1}}}
    spec = {"nodeName": host, "containers": [container], "terminationGracePeriodSeconds": 1}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other-work"}, "spec": spec})
    wait_until(lambda: cluster.api.get(Pod, "other-work").status.phase == "Running", "other work", every_s=0.2)


def test_a_job_outlives_drains_a_power_cut_and_an_eviction(cluster, oracle, tmp_path):
    cluster.kubectl("create", "priorityclass", "urgent", "--value=1000")
    start_other_work(cluster, "e")
    job = Release(tmp_path, cluster, "train", *TRAIN, nodes=3, gate=4)
    job.values["pod"]["priorityClassName"] = "urgent"
    with job:
        before = job.await_start(4, spares=1)
        shown = json.loads(cluster.kubectl("exec", "job/train", "--", "samestep", "status", "--json"))
        assert [rank["node"] for rank in shown["ranks"]] == placement(before)
        assert {*placement(before), before.spares[0].node} == set("abcd")
        assert cluster.api.get(Pod, "other-work").status.phase == "Running"
        drained, cordoned = [host for host in placement(before) if host != before.coordinator]

        # A drain uses the spare, and another is won from the other work.
        gate = job.get_going(8)
        drain = cluster.start("drain", "kubectl", "drain", "--delete-emptydir-data", drained)
        assert drained not in placement(job.await_incident(before))
        before = job.await_step(gate, spares=1)
        assert before.spares[0].node == "e"
        events = cluster.api.list(Event, fields={"involvedObject.name": "other-work"})
        assert "Preempted" in {event.reason for event in events}
        assert drain.wait() == 0

        # The coordinator's node loses its power, and its pod is left Terminating.
        dead = job.pod_on(before.coordinator)
        gate = job.get_going(8)
        cluster.cut_power(before.coordinator)
        cluster.api.delete(Pod, dead)
        assert "e" in placement(job.await_incident(before))
        before = job.hold(gate)

        # With no spare, the budget refuses a drain, and training goes on until a node is added.
        drain = cluster.start("drain", "kubectl", "drain", "--delete-emptydir-data", cordoned)
        wait_until(lambda: "disruption budget" in (cluster.folder / "drain.log").read_text(), "the refusal")
        job.await_notice(f"node {cordoned} is cordoned")
        assert job.hold(gate + 4).ranks == before.ranks
        cluster.add_nodes("f")
        assert "f" in placement(job.await_incident(before))

        # The spare is replaced once there is room.
        cluster.kubectl("uncordon", drained)
        before = job.hold(gate + 8, spares=1)
        assert cluster.api.get(Pod, dead).metadata.deletionTimestamp
        assert drain.wait() == 0

        cluster.kubectl("exec", job.pod_on("e"), "--", "samestep", "migrate", "--node", "f")
        before = job.hold(gate + 10, spares=1)
        assert before.spares[0].node == "f"

        # Without the API server, training goes on.
        cluster.kill("api")
        wait_until(lambda: "a cordon of e moves no rank" in job.console, "the warning")
        assert job.hold(gate + 12).ranks == before.ranks
        cluster.start_api_server()
        assert cluster.logs("train", "e").count("a cordon of e moves no rank") == 1

        # A termination notice, then an eviction that has to wait for its spare.
        cluster.kubectl("taint", "node", "e", "aws-node-termination-handler/spot-itn:NoSchedule")
        before = job.await_incident(before)
        job.set_gate(gate + 20)
        cluster.api.delete(Pod, job.pod_on("f"))
        job.await_notice("node f is losing its pod")
        cluster.kubectl("uncordon", cordoned)
        job.await_incident(before)
        job.finish()
        wait_until(lambda: all(p.spec.nodeName for p in cluster.pods(borrowed="true")), "the end of Pending pods")
    cluster.kubectl("taint", "node", "e", "aws-node-termination-handler/spot-itn-")
    cluster.api.delete(Node, cluster.api.get(Pod, dead).spec.nodeName)
    incidents = job.assert_same_as(oracle(*TRAIN, ranks=3)).assert_lossless()
    assert [(incident["kind"], incident["cause"]) for incident in incidents] == [
        ("planned", f"moved off node {drained}, which is cordoned"),
        ("unplanned", incidents[1]["cause"]),
        ("planned", f"moved off node {cordoned}, which is cordoned"),
        ("planned", "moved on request"),
        ("planned", "moved off node e, which has a termination notice (aws-node-termination-handler/spot-itn)"),
        ("planned", "moved off node f, which is losing its pod"),
    ]


def test_a_job_with_no_idle_spare_borrows_one_and_completes(cluster, oracle, tmp_path):
    job = Release(tmp_path, cluster, "count", "count.py", nodes=2, gate=5, spares=0)
    job.values["pod"]["schedulingGates"] = [{"name": "test"}]

    def admit(count, **labels):
        def gated():
            pods = [pod for pod in cluster.pods(job="count", **labels) if pod.spec.schedulingGates]
            return pods if len(pods) == count else None

        for pod in wait_until(gated, "new pods", every_s=0.2):
            cluster.api.patch(Pod, pod.metadata.name, {"spec": {"schedulingGates": None}})

    with job:
        # Pods that lack a permission wait for it.
        binding = json.loads(cluster.kubectl("get", "rolebinding", "count", "-ojson"))
        cluster.kubectl("delete", "rolebinding", "count")
        admit(2)
        wait_until(lambda: job.console.count("may not get leases") == 2, "a warning from each pod")
        cluster.apply(binding | {"metadata": {"name": "count"}})
        job.await_start(5)
        assert job.console.count("may not get leases") == 2
        assert cluster.kubectl("auth", "can-i", "patch", "nodes", AS_COUNT, check=False).stdout == "no\n"

        # New pods go on from the step that the old ones saved.
        cluster.kubectl("delete", "pods", "--selector=samestep/job=count")
        assert job.run.checkpoint_step() == 5
        job.runs += 1
        admit(2)
        job.await_notice("resumed from the checkpoint of step 5")
        before = job.hold(7)

        cordoned = placement(before)[1]
        cluster.kubectl("cordon", cordoned)
        admit(1, borrowed="true")
        before = job.await_incident(before)
        [borrowed] = cluster.pods(job="count", borrowed="true")
        assert placement(before)[1] == borrowed.spec.nodeName

        # It is given back once the job has a pod of its own again. The Job's would come only after a backoff.
        own = cluster.api.get(Job, "count").spec.template.spec
        own.schedulingGates = None
        cluster.api.create(Pod(metadata=ObjectMeta(name="count-own", labels={"samestep/job": "count"}), spec=own))
        before = job.await_incident(before)
        assert placement(before)[1] == cluster.api.get(Pod, "count-own").spec.nodeName
        wait_until(lambda: not cluster.pods(job="count", borrowed="true"), "the borrowed pod's end", every_s=0.2)

        job.finish()
        admit(1)  # the Job's last pod comes too late to train, and must not fail it
        wait_until(lambda: cluster.api.get(Job, "count").status.completionTime, "the Job's completion", every_s=0.2)
    cluster.kubectl("uncordon", cordoned)
    assert len(job.endings()) == 2 and job.final() == oracle("count.py", ranks=2).final()


def test_a_bug_fails_the_job(cluster, tmp_path):
    (tmp_path / "bug.py").write_text("raise SystemExit(3)")
    with Release(tmp_path, cluster, "bug", tmp_path / "bug.py", nodes=2, spares=0):
        conditions = wait_until(lambda: cluster.api.get(Job, "bug").status.conditions, "the verdict", every_s=0.2)
        assert (conditions[0].type, conditions[0].reason) == ("FailureTarget", "PodFailurePolicy")


def test_monitors_cordon_bad_nodes_up_to_the_limit(cluster, tmp_path):
    values = from_this_host(tmp_path) | {"maxCordons": 2}
    values["health"] = f"""
        every_s = 0.5
        kernel_log = "{tmp_path}/kernel.log"
        sysfs = "{tmp_path}"
    """
    (tmp_path / "kernel.log").touch()
    values["pod"] |= {"hostNetwork": False, "dnsPolicy": "Default"}
    values["container"]["securityContext"] = {"privileged": False}
    hosts = [node.metadata.name for node in cluster.api.list(Node)]
    cluster.install("monitor", "monitor", values)

    def cordoned():
        now = {node.metadata.name for node in cluster.api.list(Node) if node.spec.unschedulable}
        assert len(now) <= 2
        return now

    wait_until(lambda: cluster.logs("monitor").count("watching node") == len(hosts), "the monitors")
    assert not cordoned()
    (tmp_path / "kernel.log").write_text("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n")
    wait_until(lambda: len(cordoned()) == 2, "the cordons")
    wait_until(lambda: cluster.logs("monitor").count("allows only 2") >= len(hosts) - 2, "the others to hold back")
    assert [cluster.condition(host, "SamestepUnhealthy") for host in hosts] == ["True"] * len(hosts)
    events = list(cluster.api.list(Event, fields={"reason": "SamestepUnhealthy"}))
    assert sorted(event.involvedObject.name for event in events) == hosts
    assert all("Xid 79" in event.message for event in events)

    repaired = min(cordoned())
    cluster.kubectl("uncordon", repaired)
    wait_until(lambda: len(now := cordoned()) == 2 and repaired not in now, "the next in line")
    wait_until(lambda: cluster.condition(repaired, "SamestepUnhealthy") == "False", "the condition to clear")
    cluster.call("helm", "uninstall", "monitor")
    cluster.kubectl("uncordon", *hosts)


def render(cluster, **values):
    given = json.dumps({"image": "i", "args": ["train.py"], **values})
    return cluster.call("helm", "template", "demo", CHARTS / "job", "--values=-", input=given, check=False)


def dry_run(cluster, text):
    """Returns the objects by kind, once the server has accepted those whose kind it knows."""
    objects = list(filter(None, yaml.safe_load_all(text)))
    built_in = [one for one in objects if not any(name in one["apiVersion"] for name in ("volcano", "kubeflow"))]
    cluster.kubectl("create", "--dry-run=server", "--filename=-", input=yaml.safe_dump_all(built_in))
    return {one["kind"]: one for one in objects}


def test_the_chart_renders_for_other_schedulers(cluster):
    values = {"nodes": 8, "queue": "team", "container": {"resources": {"limits": {DEVICE: 8}}}}
    volcano, kueue, yunikorn = (
        dry_run(cluster, render(cluster, scheduler=name, **values).stdout) for name in ("volcano", "kueue", "yunikorn")
    )
    assert volcano["PodGroup"]["spec"] == {"minMember": 8, "queue": "team"}
    for pod in (volcano["Job"]["spec"]["template"], volcano["PodTemplate"]["template"]):
        assert pod["spec"]["schedulerName"] == "volcano"
        assert pod["metadata"]["annotations"] == {"scheduling.k8s.io/group-name": "demo"}
    assert kueue["Job"]["spec"]["suspend"] and kueue["Job"]["metadata"]["labels"] == {
        "kueue.x-k8s.io/queue-name": "team"
    }
    gangs = yunikorn["Job"]["spec"]["template"]["metadata"]["annotations"]["yunikorn.apache.org/task-groups"]
    assert json.loads(gangs) == [{"name": "nodes", "minMember": 8, "minResource": {DEVICE: "8"}}]

    example = dry_run(cluster, (ROOT / "deploy/kubeflow/trainjob.yaml").read_text())
    [part] = example["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "demo"}, "spec": part["template"]["spec"]}
    dry_run(cluster, json.dumps(job))


@pytest.mark.parametrize(
    "wrong",
    [
        {"image": ""},
        {"nodes": 1},
        {"spare": 1},
        {"args": ["--lr", 0.1]},
        {"scheduler": "slurm"},
        {"queue": "", "scheduler": "kueue"},
    ],
)
def test_the_chart_names_a_wrong_value(cluster, wrong):
    done = render(cluster, **wrong)
    assert done.returncode and "schema" in done.stderr and next(iter(wrong)) in done.stderr
