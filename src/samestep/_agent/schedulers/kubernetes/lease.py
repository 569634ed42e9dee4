"""The job's lease, in an annotation of a Lease."""

import base64
import zlib
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

import msgspec
from lightkube.resources.coordination_v1 import Lease
from lightkube.types import PatchType

from samestep._agent.schedulers.kubernetes.api import Api, api_request, ignoring_status

_ANNOTATION = "samestep/lease"
# An object's annotations may have 256 KiB in all, and the value has about 100 bytes for each node.
_LONGEST_PLAIN = 16 * 1024
_COMPRESSED = "zlib:"


def _to_text(value: bytes) -> str:
    if len(value) <= _LONGEST_PLAIN:
        return value.decode()
    return _COMPRESSED + base64.b64encode(zlib.compress(value)).decode()


def _from_text(text: str) -> bytes:
    if text.startswith(_COMPRESSED):
        with suppress(ValueError, zlib.error):  # the caller says that it is not a lease
            return zlib.decompress(base64.b64decode(text.removeprefix(_COMPRESSED)))
    return text.encode()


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
            return _from_text((metadata.annotations or {}).get(_ANNOTATION, "")) or None, metadata.resourceVersion
        return None, ""

    def put(self, value: bytes, revision: str) -> bool:
        metadata = {"name": self._name, "annotations": {_ANNOTATION: _to_text(value)}}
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
