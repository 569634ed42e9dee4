"""Makes and deletes the pods that a job borrows. Their PodTemplate has the job's name."""

import time
from http import HTTPStatus

import msgspec
from lightkube.resources.core_v1 import Pod, PodTemplate

from samestep._agent.schedulers.kubernetes import lending
from samestep._agent.schedulers.kubernetes.api import Api, asking, unless
from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say

_JOB_LABEL, _BORROWED_LABEL = "samestep/job", "samestep/borrowed"


class Pods:
    def __init__(self, api: Api, job: str, spares: int) -> None:
        self._client, self._job, self._lending = api.client, job, lending.Lending(spares)

    def tend(self, census: Census) -> None:
        if self._lending.is_content(census):
            return
        orders = self._lending.decide(census, self._list(), time.monotonic())
        for _ in range(orders.borrow):
            name = self._create()
            self._lending.on_borrowed(name)
            say(f"asked Kubernetes for a spare node, as the pod {name}")
        for name in orders.give_back:
            self._delete(name)
            self._lending.on_given_back(name)
            say(f"gave back the pod {name}")

    def call_off(self) -> None:
        """Or they would yet preempt others, or bring new nodes, for a job that has ended."""
        for pod in self._list():
            if pod.is_borrowed and not pod.is_running:
                self._delete(pod.name)

    def _list(self) -> list[lending.Pod]:
        with asking("list pods"):
            pods = list(self._client.list(Pod, labels={_JOB_LABEL: self._job}))
        return [
            lending.Pod(
                name=pod.metadata.name or "",
                is_borrowed=_BORROWED_LABEL in (pod.metadata.labels or {}),
                is_placed=bool(pod.spec.nodeName),
                is_running=pod.status.phase == "Running",
            )
            for pod in pods
            if pod.metadata and pod.spec and pod.status
            if pod.status.phase in ("Pending", "Running") and not pod.metadata.deletionTimestamp
        ]

    def _create(self) -> str:
        with asking("get podtemplates"):
            template = self._client.get(PodTemplate, self._job)
        assert template.metadata
        body = msgspec.to_builtins(template.template) or {}
        metadata = body.setdefault("metadata", {})
        metadata["generateName"] = f"{self._job}-spare-"
        metadata["labels"] = {**metadata.get("labels", {}), _JOB_LABEL: self._job, _BORROWED_LABEL: "true"}
        # It goes when the release does. And `kubectl drain` refuses a pod that has no controller.
        metadata["ownerReferences"] = [
            {"apiVersion": "v1", "kind": "PodTemplate", "name": self._job, "uid": template.metadata.uid}
            | {"controller": True}
        ]
        with asking("create pods"):
            made = self._client.create(msgspec.convert(body, Pod))
        assert made.metadata and made.metadata.name
        return made.metadata.name

    def _delete(self, name: str) -> None:
        with unless(HTTPStatus.NOT_FOUND), asking("delete pods"):
            self._client.delete(Pod, name)
