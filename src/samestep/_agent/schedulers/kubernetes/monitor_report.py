"""The monitor's verdicts as an annotation of its node, which the jobs there watch anyway."""

from lightkube.resources.core_v1 import Node

from samestep._agent.schedulers.kubernetes.api import Api, api_request

_ANNOTATION = "samestep/verdicts"


def write(api: Api, node: str, report: bytes) -> None:
    """Through the node's status, since a monitor that may not cordon has only that permission."""
    with api_request("patch nodes/status"):
        api.client.patch(Node.Status, node, {"metadata": {"annotations": {_ANNOTATION: report.decode()}}})


def read(node: Node) -> bytes:
    annotations = (node.metadata and node.metadata.annotations) or {}
    return str(annotations.get(_ANNOTATION, "")).encode()
