"""Makes and deletes the pods that a job borrows. Their PodTemplate has the job's name."""

import time
from http import HTTPStatus

import msgspec
from lightkube.resources.core_v1 import Pod, PodTemplate

from samestep._agent.schedulers.kubernetes import borrowing
from samestep._agent.schedulers.kubernetes.api import Api, api_request, ignoring_status
from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say

_JOB_LABEL = "samestep/job"
_BORROWED_LABEL = "samestep/borrowed"


class Pods:
    """Carries out what `BorrowingPolicy` decides."""

    def __init__(self, api: Api, job: str, spares: int) -> None:
        self._client = api.client
        self._job = job
        self._policy = borrowing.BorrowingPolicy(spares)

    def reconcile(self, census: Census) -> None:
        if self._policy.is_satisfied(census):
            return
        orders = self._policy.decide(census, self._list(), time.monotonic())
        for _ in range(orders.borrow):
            name = self._create()
            self._policy.on_borrowed(name)
            say(f"asked Kubernetes for a spare node, as the pod {name}")
        for name in orders.give_back:
            self._delete(name)
            self._policy.on_given_back(name)
            say(f"gave back the pod {name}")

    def delete_pending(self) -> None:
        """Deletes borrowed pods that have not started, which would preempt others or add nodes for an ended job."""
        for pod in self._list():
            if pod.is_borrowed and not pod.is_running:
                self._delete(pod.name)

    def _list(self) -> list[borrowing.Pod]:
        with api_request("list pods"):
            pods = list(self._client.list(Pod, labels={_JOB_LABEL: self._job}))
        return [
            borrowing.Pod(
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
        with api_request("get podtemplates"):
            template = self._client.get(PodTemplate, self._job)
        assert template.metadata
        body = msgspec.to_builtins(template.template) or {}
        metadata = body.setdefault("metadata", {})
        metadata["generateName"] = f"{self._job}-spare-"
        metadata["labels"] = {**metadata.get("labels", {}), _JOB_LABEL: self._job, _BORROWED_LABEL: "true"}
        # It goes when the release does. And `kubectl drain` refuses a pod that has no controller.
        metadata["ownerReferences"] = [
            {
                "apiVersion": "v1",
                "kind": "PodTemplate",
                "name": self._job,
                "uid": template.metadata.uid,
                "controller": True,
            }
        ]
        with api_request("create pods"):
            made = self._client.create(msgspec.convert(body, Pod))
        assert made.metadata and made.metadata.name
        return made.metadata.name

    def _delete(self, name: str) -> None:
        with ignoring_status(HTTPStatus.NOT_FOUND), api_request("delete pods"):
            self._client.delete(Pod, name)
