"""Makes and deletes the pods that a job borrows, and removes those that a dead node leaves behind."""

import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec
from lightkube.resources.core_v1 import ConfigMap, Pod, PodTemplate

from samestep._agent.schedulers.base import FailureWarning, location_of
from samestep._agent.schedulers.kubernetes import borrowing
from samestep._agent.schedulers.kubernetes.api import Api, Rejected, api_request, ignoring_status
from samestep._coordinator.core.departures import Census
from samestep._coordinator.recording import say

_JOB_LABEL = "samestep/job"
_BORROWED_LABEL = "samestep/borrowed"
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
_TEMPLATE_KEY = "pod.json"
_LIST_EVERY_S = 30.0  # while the job has all the nodes that it wants, but some are borrowed
_OVERDUE_S = 60.0  # after the end of its grace period, a pod that is still there has no kubelet


class Pods:
    """Carries out what `BorrowingPolicy` decides."""

    def __init__(self, api: Api, job: str, spares: int) -> None:
        self._client = api.client
        self._job = job
        self._policy = borrowing.BorrowingPolicy(spares)
        self._list_at: float | None = 0.0  # None while no pod is borrowed
        self._warning = FailureWarning("the Job can't replace the pod of a dead node until you delete that node")

    def reconcile(self, census: Census) -> None:
        now = time.monotonic()
        is_due = census.size and self._list_at is not None and now >= self._list_at
        if self._policy.is_satisfied(census) and not is_due:
            return
        found = self._list()
        pods = _describe_living(found)
        orders = self._policy.decide(census, pods, now)
        is_borrowing = orders.borrow or any(pod.is_borrowed for pod in pods)
        self._list_at = now + _LIST_EVERY_S if is_borrowing else None
        for _ in range(orders.borrow):
            name = self._create()
            self._policy.on_borrowed(name)
            say(f"asked Kubernetes for a spare node, as the pod {name}")
        for name in orders.give_back:
            self._delete(name)
            self._policy.on_given_back(name)
            say(f"gave back the pod {name}")
        with self._warning.tolerated():
            self._remove_overdue(found, census)

    def _remove_overdue(self, pods: list[Pod], census: Census) -> None:
        """A dead node's pod stays Terminating, and the Job makes no other for its index while it is there.

        If the node is only cut off, fencing keeps the pod from doing harm.
        """
        in_use = set(map(location_of, census.working | census.spares))
        for pod in pods:
            metadata = pod.metadata
            if not (metadata and metadata.name and metadata.deletionTimestamp) or metadata.name in in_use:
                continue
            if not _is_alive(pod) or (datetime.now(UTC) - metadata.deletionTimestamp).total_seconds() < _OVERDUE_S:
                continue
            if _JOB_FINALIZER in (metadata.finalizers or []):
                patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [_JOB_FINALIZER]}}
                with ignoring_status(HTTPStatus.NOT_FOUND), api_request("patch pods"):
                    self._client.patch(Pod, metadata.name, patch)
            if metadata.deletionGracePeriodSeconds:
                self._delete(metadata.name, grace_s=0)
                say(f"removed the pod {metadata.name}, which its node has not ended")

    def delete_pending(self) -> None:
        """Deletes borrowed pods that have not started, which would preempt others or add nodes for an ended job."""
        for pod in _describe_living(self._list()):
            if pod.is_borrowed and not pod.is_running:
                self._delete(pod.name)

    def _list(self) -> list[Pod]:
        with api_request("list pods"):
            return list(self._client.list(Pod, labels={_JOB_LABEL: self._job}))

    def _get_template(self) -> tuple[dict[str, Any], PodTemplate | ConfigMap]:
        """With the object that holds it, which has the job's name. A namespace's admin may not make a PodTemplate."""
        try:
            with api_request("get podtemplates"):
                template = self._client.get(PodTemplate, self._job)
            return msgspec.to_builtins(template.template) or {}, template
        except Rejected:
            with ignoring_status(HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN), api_request("get configmaps"):
                holder = self._client.get(ConfigMap, self._job)
                if holder.data and _TEMPLATE_KEY in holder.data:
                    return msgspec.json.decode(holder.data[_TEMPLATE_KEY]), holder
            raise

    def _create(self) -> str:
        body, owner = self._get_template()
        assert owner.metadata
        metadata = body.setdefault("metadata", {})
        metadata["generateName"] = f"{self._job}-spare-"
        metadata["labels"] = {**metadata.get("labels", {}), _JOB_LABEL: self._job, _BORROWED_LABEL: "true"}
        # It goes when the release does. And `kubectl drain` refuses a pod that has no controller.
        metadata["ownerReferences"] = [
            {
                "apiVersion": "v1",
                "kind": type(owner).__name__,
                "name": self._job,
                "uid": owner.metadata.uid,
                "controller": True,
            }
        ]
        with api_request("create pods"):
            made = self._client.create(msgspec.convert(body, Pod))
        assert made.metadata and made.metadata.name
        return made.metadata.name

    def _delete(self, name: str, grace_s: int | None = None) -> None:
        with ignoring_status(HTTPStatus.NOT_FOUND), api_request("delete pods"):
            self._client.delete(Pod, name, grace_period=grace_s)


def _is_alive(pod: Pod) -> bool:
    return bool(pod.status and pod.status.phase in ("Pending", "Running"))


def _describe_living(pods: list[Pod]) -> list[borrowing.Pod]:
    return [
        borrowing.Pod(
            name=pod.metadata.name or "",
            is_borrowed=_BORROWED_LABEL in (pod.metadata.labels or {}),
            is_placed=bool(pod.spec.nodeName),
            is_running=pod.status.phase == "Running",
            is_queued=_QUEUE_LABEL in (pod.metadata.labels or {}),
        )
        for pod in pods
        if pod.metadata and pod.spec and pod.status and _is_alive(pod) and not pod.metadata.deletionTimestamp
    ]
