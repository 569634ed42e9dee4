"""A job whose nodes are pods."""

import os
from collections.abc import Callable
from contextlib import suppress

from samestep._agent.schedulers.base import FailureWarning, Scheduler
from samestep._agent.schedulers.detection import pod_field
from samestep._agent.schedulers.draining import LIMIT_VARIABLE, Drainer
from samestep._agent.schedulers.kubernetes import node_watch
from samestep._agent.schedulers.kubernetes.api import Api, Unreachable
from samestep._agent.schedulers.kubernetes.cordon import KubernetesCordon
from samestep._agent.schedulers.kubernetes.lease import LeaseAnnotation
from samestep._agent.schedulers.kubernetes.pods import Pods
from samestep._coordinator.core.departures import Census
from samestep._protocol.messages import Reclaimed

_PODS_LISTED_EACH_S = 100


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

    async def watch(self, on_change: Callable[[Reclaimed], None]) -> None:
        await node_watch.watch(self._api, self.node, on_change)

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
