"""The charts, on a cluster with real kubelets. All but the last test leave it with four nodes or more that are free."""

import asyncio
import json
import random
import time

import msgspec
import pytest
import yaml
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Event, Node, Pod

from samestep._agent.cluster.leases import ServerLeases
from samestep._agent.health import shared_verdicts
from samestep._agent.schedulers.kubernetes import pods as pod_keeping
from samestep._agent.schedulers.kubernetes import scheduler as job_side
from samestep._agent.schedulers.kubernetes.api import Api
from samestep._agent.schedulers.kubernetes.lease import LeaseAnnotation
from samestep._coordinator.core.departures import Census
from samestep._protocol.cluster import Endpoint, JobRecord, Leader, Lease
from samestep._protocol.events import Checkpointed
from tests.clusters.kube import CHARTS, DEVICE, IMAGE, Kubernetes, Release, from_this_host
from tests.clusters.prometheus import Prometheus
from tests.harness import PATIENCE_S, ROOT, wait_until
from tests.hosts import placement

TRAIN = ("train_layout.py", "fsdp", 14)
AS_COUNT = "--as=system:serviceaccount:default:count"
ADMIN = "namespace-admin"
NOTICE_S = 30
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes"), "abcdef") as cluster:
        cluster.add_nodes(*"abcde")
        cluster.make_namespace_admin(ADMIN)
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
        cluster.api.delete(Pod, dead, grace_period=3600)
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


@pytest.mark.parametrize("name", ["bug", "missing"])
def test_a_bug_fails_the_job(cluster, tmp_path, name):
    (tmp_path / "bug.py").write_text("raise SystemExit(3)")
    with Release(tmp_path, cluster, name, tmp_path / f"{name}.py", nodes=2, spares=0):
        conditions = wait_until(lambda: cluster.api.get(Job, name).status.conditions, "the verdict", every_s=0.2)
        assert (conditions[0].type, conditions[0].reason) == ("FailureTarget", "PodFailurePolicy")


async def await_verdicts_as_a_job(cluster, host, monkeypatch):
    monkeypatch.setenv("NODE_NAME", host)
    monkeypatch.setenv("POD_NAME", "pod")
    monkeypatch.setattr(job_side, "Api", lambda: Api(cluster.config))
    scheduler = job_side.Kubernetes("job", None)
    watching = asyncio.create_task(scheduler.watch(lambda _: None))
    async with asyncio.timeout(PATIENCE_S):
        while not (verdicts := shared_verdicts.parse(scheduler.monitor_report, host)):
            await asyncio.sleep(0.1)
    watching.cancel()
    return verdicts


def test_monitors_cordon_bad_nodes_up_to_the_limit(cluster, tmp_path, monkeypatch):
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
    (tmp_path / "kernel.log").write_text("NVRM: Xid (PCI:0000:3b:00): 63, a row was remapped\n")
    verdicts = asyncio.run(await_verdicts_as_a_job(cluster, hosts[0], monkeypatch))
    assert [(verdict.sign, verdict.action) for verdict in verdicts] == [("Xid 63", "move")] and not cordoned()
    with (tmp_path / "kernel.log").open("a") as log:
        log.write("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n")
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
    wait_until(lambda: not cluster.pods(monitor="monitor"), "the monitors' end", every_s=0.2)
    cluster.kubectl("annotate", "nodes", "--all", "samestep/verdicts-")  # or later jobs would shun these nodes
    cluster.kubectl("uncordon", *hosts)


def test_the_jobs_pods_are_replaced_after_a_stop_and_after_a_nodes_death(cluster, monkeypatch):
    """Their node has no kubelet, so this test plays both that and the coordinator."""
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "dead"}})
    values = {"image": IMAGE, "args": ["train.py"], "nodes": 8, "pod": {"nodeName": "dead"}, "container": {"env": []}}
    values |= {"namespaceOnly": True, "podLabels": {"team": "a"}, "podAnnotations": {"networks": "rdma"}}
    cluster.install("job", "idle", values, ADMIN)

    def await_nine_pods(but):
        def find():
            names = {pod.metadata.name for pod in cluster.pods(job="idle") if "spare" not in pod.metadata.name} - but
            return names if len(names) == 9 else None

        return wait_until(find, "the Job's pods", every_s=0.2)

    try:
        # With one backoff for the whole Job, the new ones would come after ten minutes.
        first = await_nine_pods(but=set())
        for name in first:
            cluster.fail_pod(name, 75)
        second = await_nine_pods(but=first)

        monkeypatch.setattr(pod_keeping, "_OVERDUE_S", 0)
        lost, leaving, *others = sorted(second)
        cluster.api.delete(Pod, leaving, grace_period=3600)
        cluster.api.delete(Pod, lost, grace_period=1)
        working = frozenset(f"id@{name}" for name in others)
        census = Census(dict.fromkeys(working, ""), working, frozenset(), frozenset(), size=8, is_calm=False)
        keeper = pod_keeping.Pods(cluster.api_of("idle"), "idle", spares=0)

        def is_removed():
            keeper.reconcile(census)
            return lost not in {pod.metadata.name for pod in cluster.pods(job="idle")}

        keeper.reconcile(census)
        [borrowed] = cluster.pods(job="idle", borrowed="true")
        assert (borrowed.metadata.labels["team"], borrowed.metadata.annotations["networks"]) == ("a", "rdma")
        wait_until(is_removed, "the removal", every_s=0.5)
        assert leaving in await_nine_pods(but=first | {lost})
    finally:
        cluster.call("helm", "uninstall", "idle")
        cluster.api.delete(Node, "dead")


def test_the_lease_has_room_for_the_largest_cluster(cluster):
    chance = random.Random(0)
    placement = tuple(
        (
            f"{chance.randbytes(8).hex()}@pretrain-llama-{index}-{chance.randbytes(3).hex()}",
            f"gke-training-cluster-a3-megagpu-pool-{index // 500:08x}-{chance.randbytes(2).hex()}",
        )
        for index in range(5000)
    )
    lease = Lease(Leader("job", 0, Endpoint(("10.0.0.1",), 1), "run"), job_record=JobRecord(placement, "", 0))
    assert len(msgspec.json.encode(lease)) > 256 * 1024
    leases = ServerLeases(LeaseAnnotation(Api(cluster.config), "large", "pod"))
    assert leases.renew(lease) and leases.read() == lease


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
    on_gpus = {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]}}
    values["pod"] = {"affinity": {"nodeAffinity": on_gpus}}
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
    [gang] = json.loads(gangs)
    assert (gang["name"], gang["minMember"], gang["minResource"]) == ("nodes", 8, {DEVICE: "8"})
    for affinity, labels in [
        (gang["affinity"], gang["labels"]),
        (yunikorn["Job"]["spec"]["template"]["spec"]["affinity"], {"samestep/job": "demo"}),
    ]:
        assert affinity["nodeAffinity"] == on_gpus
        assert [term["labelSelector"]["matchLabels"] for term in affinity["podAntiAffinity"][REQUIRED]] == [labels]

    example = dry_run(cluster, (ROOT / "deploy/kubeflow/trainjob.yaml").read_text())
    [part] = example["TrainingRuntime"]["spec"]["template"]["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "demo"}, "spec": part["template"]["spec"]}
    dry_run(cluster, json.dumps(job))


def test_the_chart_renders_the_same_every_time(cluster):
    first = render(cluster).stdout
    assert "Secret" in dry_run(cluster, first) and render(cluster).stdout == first
    own = dry_run(cluster, render(cluster, tokenSecret="mine", borrow=False, metricsPort=0).stdout)
    [container] = own["Job"]["spec"]["template"]["spec"]["containers"]
    assert "Secret" not in own and "ports" not in container
    assert {"name": "SAMESTEP_TOKEN", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "token"}}} in container[
        "env"
    ]


def test_the_monitor_takes_nvidias_runtime_class_if_there_is_one(cluster):
    def runtime_class(*flags):
        text = cluster.call("helm", "template", "m", CHARTS / "monitor", "--set=image=i", "--dry-run=server", *flags)
        return dry_run(cluster, text)["DaemonSet"]["spec"]["template"]["spec"].get("runtimeClassName")

    assert runtime_class() is None
    nvidia = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
    cluster.apply({"apiVersion": "node.k8s.io/v1", **nvidia})
    assert [runtime_class(), runtime_class("--set=pod.runtimeClassName=")] == ["nvidia", None]
    cluster.kubectl("delete", "runtimeclass", "nvidia")


@pytest.mark.parametrize(
    "wrong",
    [
        {"image": ""},
        {"nodes": 1},
        {"spare": 1},
        {"args": ["--lr", 0.1]},
        {"scheduler": "slurm"},
        {"podLabels": {"team": 1}},
        {"metricsPort": 0, "podMonitor": {"enabled": True}},
        {"queue": "", "scheduler": "kueue"},
    ],
)
def test_the_chart_names_a_wrong_value(cluster, wrong):
    done = render(cluster, **wrong)
    assert done.returncode and "schema" in done.stderr and next(iter(wrong)) in done.stderr


def test_a_spot_notice_on_every_node_and_then_a_power_cut_lose_only_the_steps_between(cluster, oracle, tmp_path):
    """A namespace's admin installs the job, and Prometheus watches it."""
    job = Release(tmp_path, cluster, "spot", *TRAIN, nodes=2, gate=4, user=ADMIN, spares=0)
    job.values |= {"namespaceOnly": True, "disruptionBudget": True}
    # For its alert. No such checkpoint is taken while the job waits before a step.
    job.values["args"].insert(0, "--checkpoint-every=15")
    cluster.kubectl("create", "clusterrole", "samestep-nodes", "--verb=watch", "--resource=nodes")
    grant = ["--clusterrole=samestep-nodes", "--group=system:serviceaccounts:default"]
    cluster.kubectl("create", "clusterrolebinding", "samestep-nodes", *grant)
    hosts = [node.metadata.name for node in cluster.api.list(Node)]
    for host in hosts:
        cluster.api.patch(Node, host, {"metadata": {"labels": {"nvidia.com/gpu.clique": f"rack-{host}"}}})

    def running():
        return [pod for pod in cluster.pods(job="spot") if pod.status.phase == "Running" and pod.status.podIP]

    with job, Prometheus(cluster) as prometheus:
        before = job.await_start(4)
        assert "the nodes are in 2 domains" in job.console
        pods = wait_until(lambda: len(now := running()) == 2 and now, "the pods' addresses")
        prometheus.scrape(pods)

        # A pod whose node lacks the script must not exit with a status that fails the Job.
        unfit = cluster.api.get(Job, "spot").spec.template.spec
        unfit.containers[0].args = ["missing.py"]
        cluster.api.create(Pod(metadata=ObjectMeta(name="unfit"), spec=unfit))
        wait_until(lambda: cluster.api.get(Pod, "unfit").status.phase == "Failed", "its exit", every_s=0.2)
        assert cluster.api.get(Pod, "unfit").status.containerStatuses[0].state.terminated.exitCode == 75
        assert "SamestepNoSpare" not in prometheus.await_alert("SamestepCheckpointOld")

        taint = "cloud.google.com/impending-node-termination"
        cluster.kubectl("taint", "nodes", *hosts, f"{taint}:NoSchedule")
        cut_at = time.monotonic() + NOTICE_S
        job.await_notice("so the ranks pause to save the step")
        job.hold(9)
        time.sleep(max(0, cut_at - time.monotonic()))
        for host in placement(before):
            cluster.cut_power(host)
        saved = job.run.checkpoint_step()
        assert 4 in [event.step for event in job.run.events() if isinstance(event, Checkpointed)]
        assert saved >= 4 and not job.endings()
        prometheus.await_alert("SamestepCoordinatorUnreachable")

        for pod in pods:
            cluster.fail_pod(pod.metadata.name, 137)
        cluster.kubectl("taint", "nodes", *set(hosts) - set(placement(before)), f"{taint}-")
        wait_until(lambda: f"resumed from the checkpoint of step {saved}" in job.notices(), "new pods", every_s=0.5)
        job.finish()
    assert job.final() == oracle(*TRAIN, ranks=2).final()
    assert job.report()["steps_lost"] <= 9 - 4
