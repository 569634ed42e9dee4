"""A bad node's condition, event and cordon."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from lightkube import operators
from lightkube.resources.core_v1 import Event, Node

from samestep._agent.schedulers.kubernetes.api import Api, api_request

_CONDITION = "SamestepUnhealthy"
_LABEL = "samestep/cordon"  # "done", or when the node asked for one
_DONE = "done"
_CLAIM_LASTS_S = 120


class KubernetesCordon:
    def __init__(self, api: Api, node: str) -> None:
        self._client = api.client
        self.node = node

    def announce(self, reason: str) -> None:
        self._set_condition("True", "BadVerdict", reason)
        event = {
            "metadata": {"generateName": f"{self.node}.", "namespace": "default"},  # where a node's events must be
            "involvedObject": {"kind": "Node", "name": self.node, "uid": self.node},
            "source": {"component": "samestep", "host": self.node},
            "type": "Warning",
            "reason": _CONDITION,
            "message": reason,
            "firstTimestamp": _now(),
            "lastTimestamp": _now(),
            "count": 1,
        }
        with api_request("create events in the namespace default"):
            self._client.create(msgspec.convert(event, Event))

    def take_out_of_service(self, reason: str, limit: int) -> bool:
        if _is_cordoned(self._get()):
            return True
        if self._count_others() >= limit:
            return False
        # Each node labels itself before it counts, so the later of any two sees the earlier.
        self._patch(str(int(time.time())))
        if self._count_others() >= limit:
            self._patch(None)
            return False
        self._patch(_DONE, spec={"unschedulable": True})
        return True

    def clean_up(self) -> bool:
        node = self._get()
        if _label(node) != _DONE:
            return True
        if _is_cordoned(node):
            return False
        self._set_condition("False", "Uncordoned", "the node was put back in service")
        self._patch(None)
        return True

    def _count_others(self) -> int:
        with api_request("list nodes"):
            nodes = list(self._client.list(Node, labels={_LABEL: operators.exists()}))
        return sum(_counts_towards_limit(node) for node in nodes if node.metadata and node.metadata.name != self.node)

    def _get(self) -> Node:
        with api_request("get nodes"):
            return self._client.get(Node, self.node)

    def _patch(self, label: str | None, **more: Any) -> None:
        with api_request("patch nodes"):
            self._client.patch(Node, self.node, {"metadata": {"labels": {_LABEL: label}}, **more})

    def _set_condition(self, status: str, reason: str, message: str) -> None:
        times = {"lastHeartbeatTime": _now(), "lastTransitionTime": _now()}
        condition = {"type": _CONDITION, "status": status, "reason": reason, "message": message, **times}
        with api_request("patch nodes/status"):
            self._client.patch(Node.Status, self.node, {"status": {"conditions": [condition]}})


def _now() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _label(node: Node) -> str:
    return str((node.metadata.labels or {}).get(_LABEL, "")) if node.metadata else ""


def _is_cordoned(node: Node) -> bool:
    return bool(node.spec and node.spec.unschedulable)


def _counts_towards_limit(node: Node) -> bool:
    with suppress(ValueError):
        return time.time() - int(_label(node)) < _CLAIM_LASTS_S
    return _is_cordoned(node)
