"""A job whose nodes are pods."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from lightkube.resources.core_v1 import Node

from samestep._agent.schedulers.base import FailureWarning, Scheduler
from samestep._agent.schedulers.detection import pod_field
from samestep._agent.schedulers.draining import LIMIT_VARIABLE, Drainer
from samestep._agent.schedulers.kubernetes import monitor_report, node_watch, secret
from samestep._agent.schedulers.kubernetes.api import Api, Unreachable, ignoring_status
from samestep._agent.schedulers.kubernetes.cordon import KubernetesCordon
from samestep._agent.schedulers.kubernetes.lease import LeaseAnnotation
from samestep._agent.schedulers.kubernetes.pods import Pods
from samestep._coordinator.core.departures import Census
from samestep._protocol.messages import Reclaimed

_PODS_LISTED_EACH_S = 100
_SECRET_VARIABLE = "SAMESTEP_TOKEN_SECRET"
_DOMAIN_LABEL_VARIABLE = "SAMESTEP_DOMAIN_LABEL"
# NVLink domains first, and then the smallest group that each kind of cluster names.
_DOMAIN_LABELS = (
    "nvidia.com/gpu.clique",
    "network.topology.nvidia.com/accelerator",
    "cloud.google.com/gce-topology-subblock",
    "topology.k8s.aws/network-node-layer-4",
    "topology.k8s.aws/network-node-layer-3",
    "oci.oraclecloud.com/host.rack_id",
    "network.topology.nvidia.com/leaf",
    "network.topology.nvidia.com/tier-0",
)


def domain_in(labels: dict[str, str], chosen_label: str) -> str:
    if not chosen_label:
        return next((labels[label] for label in _DOMAIN_LABELS if labels.get(label)), "")
    if not labels.get(chosen_label):
        raise OSError(f"the node has no label {chosen_label}, which {_DOMAIN_LABEL_VARIABLE} names")
    return labels[chosen_label]


class Kubernetes(Scheduler):
    restarts_agents = True

    def __init__(self, job: str, spares: int | None) -> None:
        """With no number of spares, it borrows no pods."""
        self.node = pod_field("NODE_NAME", "spec.nodeName")
        self.location = pod_field("POD_NAME", "metadata.name")
        self._api = Api()
        self.lease = LeaseAnnotation(self._api, job, self.location)
        self.reconcile_every_s = 1.0
        self._pods = None if spares is None else Pods(self._api, job, spares)
        # A job's pods seldom have the right to change nodes.
        self._drainer = Drainer(KubernetesCordon(self._api, self.node)) if LIMIT_VARIABLE in os.environ else None
        self._warning = FailureWarning("training goes on, but for now no spare is asked for")

    def find_token(self, patience_s: float) -> str | None:
        name = os.environ.get(_SECRET_VARIABLE)
        return secret.await_token(self._api, name, patience_s) if name else None

    def find_domain(self) -> str:
        chosen_label = os.environ.get(_DOMAIN_LABEL_VARIABLE, "").strip()
        # Unless the user has asked for a domain, the watch's own warning is enough.
        with ignoring_status(*([] if chosen_label else [HTTPStatus.FORBIDDEN])):
            return domain_in(asyncio.run(node_watch.read_labels(self._api, self.node)), chosen_label)
        return ""

    async def watch(self, on_change: Callable[[Reclaimed], None]) -> None:
        await node_watch.watch(self._api, self.node, on_change, self._on_node)

    def _on_node(self, node: Node) -> None:
        self.monitor_report = monitor_report.read(node)

    def reconcile(self, census: Census) -> dict[str, Reclaimed]:
        self.reconcile_every_s = max(1.0, census.size / _PODS_LISTED_EACH_S)
        with self._warning.tolerated(), suppress(Unreachable):  # the lease's renewal has said so
            if self._pods:
                self._pods.reconcile(census)
        return {}

    def release_nodes(self, census: Census) -> None:
        if self._pods:
            self._pods.delete_pending()

    def on_bad_node(self, reason: str) -> None:
        if self._drainer:
            self._drainer.drain(reason)
