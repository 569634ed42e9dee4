"""The job's lease, in an annotation of a Lease."""

from datetime import UTC, datetime
from http import HTTPStatus

import msgspec
from lightkube.resources.coordination_v1 import Lease
from lightkube.types import PatchType

from samestep._agent.schedulers.kubernetes.api import Api, api_request, ignoring_status

_ANNOTATION = "samestep/lease"


class LeaseAnnotation:
    def __init__(self, api: Api, name: str, pod: str) -> None:
        self._client = api.client
        self._name = name
        self._pod = pod
        self.name = f"the Lease {name}"

    def get(self) -> tuple[bytes | None, str]:
        with ignoring_status(HTTPStatus.NOT_FOUND), api_request("get leases"):
            metadata = self._client.get(Lease, self._name).metadata
            assert metadata and metadata.resourceVersion
            return (metadata.annotations or {}).get(_ANNOTATION, "").encode() or None, metadata.resourceVersion
        return None, ""

    def put(self, value: bytes, revision: str) -> bool:
        metadata = {"name": self._name, "annotations": {_ANNOTATION: value.decode()}}
        # Only for people to read.
        spec = {"holderIdentity": self._pod, "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}
        with ignoring_status(HTTPStatus.CONFLICT), api_request("patch leases" if revision else "create leases"):
            if revision:
                patch = {"metadata": {**metadata, "resourceVersion": revision}, "spec": spec}
                self._client.patch(Lease, self._name, patch, patch_type=PatchType.MERGE)
            else:
                self._client.create(msgspec.convert({"metadata": metadata, "spec": spec}, Lease))
            return True
        return False
