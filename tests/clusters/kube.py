"""A Kubernetes cluster with real kubelets, and a job that the chart installs on it."""

import hashlib
import io
import json
import os
import secrets
import shutil
import sys
import tarfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx2
from lightkube import Client, KubeConfig
from lightkube.config.models import User
from lightkube.resources.core_v1 import Node, Pod, ServiceAccount
from lightkube.types import PatchType

from samestep._agent.schedulers.kubernetes.api import Api
from tests.clusters.machines import PATH, ScheduledJob, Site, need_programs
from tests.harness import ROOT, SCRIPTS, wait_until
from tests.hosts import ip, need

CHARTS = ROOT / "deploy" / "charts"
IMAGE = "localhost/empty:1"
DEVICE = "example.com/device"  # each node has one
_CNI = Path("/usr/lib/cni")
_PORT = 6443


def write_image(path):
    """Only a program that sleeps. All else comes from the host."""

    def pack(file, entries):
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, content in entries.items():
                entry = tarfile.TarInfo(name)
                entry.mode = 0o777
                if isinstance(content, bytes):
                    entry.size = len(content)
                else:
                    entry.type, entry.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
                archive.addfile(entry, io.BytesIO(content) if entry.size else None)
        return file

    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    layer = pack(io.BytesIO(), {"sleep": Path(shutil.which("busybox")).read_bytes(), "tmp": "", **links}).getvalue()
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "config": {"Cmd": ["/sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    with open(path, "wb") as file:
        pack(
            file,
            {"layer": layer, "config": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()},
        )


def from_this_host(*more):
    """Chart values that give a pod this Python and this checkout."""
    paths = sorted({"/usr", sys.prefix, sys.base_prefix, str(ROOT), *map(str, more)})
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin",
        "PYTHONPATH": str(ROOT / "src"),
        "USER": "root",
        "KUBERNETES_SERVICE_PORT": str(_PORT),
    }
    return {
        "image": IMAGE,
        "pod": {"volumes": [{"name": f"host-{n}", "hostPath": {"path": path}} for n, path in enumerate(paths)]},
        "container": {
            "volumeMounts": [{"name": f"host-{n}", "mountPath": path} for n, path in enumerate(paths)],
            "env": as_env(variables),
        },
    }


def as_env(variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


class Kubernetes(Site):
    def __init__(self, folder, hosts):
        need_programs(
            "etcd", "kube-apiserver", "kubelet", "kubectl", "helm", "containerd", "crun", "busybox", "openssl"
        )
        need((_CNI / "bridge").exists(), "this needs containernetworking-plugins")
        super().__init__(folder, hosts)
        self.variables |= {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def build(self):
        folder = self.folder
        token = secrets.token_hex()
        certificate = self.folder / "server.crt"
        write_image(folder / "image.tar")
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", folder / "server.key"]
        name = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{self.address}"]
        self.call("openssl", "req", "-x509", *key, *name, "-out", certificate)
        cluster = {"server": f"https://{self.address}:{_PORT}", "certificate-authority": str(certificate)}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.config = KubeConfig.from_dict(config)
        self.api = Client(self.config, trust_env=False)
        self.start("etcd", "etcd")
        self.start_api_server()
        alone = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self.start("scheduler", "kube-scheduler", *alone)
        used = "job,daemonset,disruption,garbagecollector,nodelifecycle,podgc,serviceaccount,root-ca-cert-publisher"
        used += ",clusterrole-aggregation"
        self.start(
            "controllers", "kube-controller-manager", *alone, f"--controllers={used}", "--root-ca-file=server.crt"
        )
        wait_until(lambda: list(self.api.list(ServiceAccount)), "the controllers", every_s=0.2)
        for host in ["switch", *self.network.hosts]:
            others = [other for other in self.network.hosts if other != host]
            routes = [f"route add {self._subnet(other)} via {self.network.address(other)}" for other in others]
            ip(self.network.namespace(host), *routes)

    def _subnet(self, host):
        return f"10.78.{self.network.hosts.index(host)}.0/24"

    def start_api_server(self):
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": self.address,
            "secure-port": _PORT,
            "tls-cert-file": "server.crt",
            "tls-private-key-file": "server.key",
            "token-auth-file": "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://test.invalid",
            "service-account-key-file": "server.key",
            "service-account-signing-key-file": "server.key",
            "service-cluster-ip-range": "10.79.0.0/24",
            "kubelet-preferred-address-types": "InternalIP",
            "allow-privileged": "true",
        }
        server = self.start("api", "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()))

        def is_ready():
            assert server.poll() is None, (self.folder / "api.log").read_text()[-2000:]
            return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0

        wait_until(is_ready, "the API server", every_s=0.5)

    def add_nodes(self, *hosts):
        for host in hosts:
            folder = self.folder / host
            self._configure(host, folder)
            self.boot(host, "bash", Path(__file__).with_name("kube_node.sh"), host, folder, self.network.address(host))
        for host in hosts:
            wait_until(lambda host=host: self.condition(host, "Ready") == "True", f"node {host}", every_s=0.2)
            self.api.patch(Node.Status, host, {"status": {"capacity": {DEVICE: "1"}, "allocatable": {DEVICE: "1"}}})

    def _configure(self, host, folder):
        for name in ("logs", "cni"):
            (folder / name).mkdir(parents=True)
        network = {"type": "bridge", "isGateway": True, "isDefaultGateway": True}
        network["ipam"] = {"type": "host-local", "subnet": self._subnet(host)}
        (folder / "cni/pods.conf").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", **network}))
        (folder / "runtime").write_text(
            f'#!/bin/sh\nexec {shutil.which("crun", path=PATH)} --cgroup-manager=disabled "$@"'
        )
        (folder / "runtime").chmod(0o755)
        (folder / "containerd.toml").write_text(f"""
            version = 2
            root = "{folder}/containerd"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{ bin_dir = "{_CNI}", conf_dir = "{folder}/cni" }}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            options = {{ BinaryName = "{folder}/runtime" }}
        """)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "evictionHard": {"memory.available": "0%"},
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "resolvConf": "",
            "volumePluginDir": "/var/lib/plugins",
        }
        (folder / "kubelet.json").write_text(json.dumps(kubelet))

    def kubectl(self, *arguments, **options):
        return self.call("kubectl", *arguments, **options)

    def apply(self, manifest):
        self.kubectl("apply", "-f", "-", input=json.dumps(manifest))

    def make_namespace_admin(self, user):
        self.kubectl("create", "rolebinding", user, "--clusterrole=admin", f"--user={user}")
        asking = ("auth", "can-i", "create", "jobs", f"--as={user}")
        wait_until(lambda: self.kubectl(*asking, check=False).stdout == "yes\n", "the admin's rights", every_s=0.2)

    def api_of(self, account):
        """What the pods of that service account have."""
        user = User(token=self.kubectl("create", "token", account).strip())
        return Api(KubeConfig.from_one(cluster=self.config.get().cluster, user=user, namespace="default"))

    def fail_pod(self, name, status):
        """In place of a kubelet, or of the controller that clears up after a node that is gone."""
        ended = {"exitCode": status, "finishedAt": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        container = {"name": "samestep", "image": IMAGE, "ready": False, "state": {"terminated": ended}}
        patch = {"status": {"phase": "Failed", "containerStatuses": [container]}}
        self.api.patch(Pod.Status, name, patch, patch_type=PatchType.MERGE)

    def install(self, chart, name, values, user=None):
        # With no kube-proxy, the service's address leads nowhere.
        values["container"]["env"] += as_env({"KUBERNETES_SERVICE_HOST": self.address})
        who = [f"--kube-as-user={user}"] if user else []
        self.call("helm", "install", name, CHARTS / chart, "--values", "-", *who, input=json.dumps(values))

    def condition(self, host, kind):
        with suppress(httpx2.HTTPStatusError):
            return next((c.status for c in self.api.get(Node, host).status.conditions or [] if c.type == kind), None)

    def pods(self, **labels):
        return list(self.api.list(Pod, labels={f"samestep/{name}": value for name, value in labels.items()}))

    def logs(self, name, host="*"):
        paths = sorted(self.folder.glob(f"{host}/logs/pods/default_{name}-*/*/*.log"))
        texts = []
        for path in paths:
            with suppress(FileNotFoundError):
                texts.append(f"--- {path.relative_to(self.folder)}\n{path.read_text()}")
        return "".join(texts)


class Release(ScheduledJob):
    def __init__(self, out, cluster, name, script, *arguments, nodes, gate=None, plan=(), user=None, **values):
        super().__init__(out, nodes, gate, plan)
        self.cluster = cluster
        self.name = name
        self.user = user
        self.run = type(self.run)(self.out / name)
        self.values = from_this_host(self.out) | {"nodes": nodes, "runVolume": {"hostPath": {"path": str(self.out)}}}
        self.values |= {"args": [str(SCRIPTS / script), *map(str, arguments)], **values}
        self.values["container"]["env"] += as_env(self.variables)
        self.values["container"]["resources"] = {"limits": {DEVICE: 1}}

    def __enter__(self):
        self.cluster.install("job", self.name, self.values, self.user)
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(
                self.console,
                *self.notices(),
                self.cluster.kubectl("get", "pods", "-owide", check=False).stdout,
                sep="\n",
            )
        self.cluster.call("helm", "uninstall", self.name, check=False)

    @property
    def console(self):
        return self.cluster.logs(self.name)

    def pod_on(self, host):
        [pod] = [p for p in self.cluster.pods(job=self.name) if p.spec.nodeName == host and p.status.phase == "Running"]
        return pod.metadata.name
