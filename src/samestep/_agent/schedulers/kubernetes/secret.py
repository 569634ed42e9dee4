"""The job's secret, which its first pod makes. A chart that made it would make another at each render."""

import base64
import secrets
import time
from http import HTTPStatus

from lightkube.resources.core_v1 import Secret
from lightkube.types import PatchType

from samestep._agent.schedulers.base import FailureWarning
from samestep._agent.schedulers.kubernetes.api import Api, api_request, ignoring_status
from samestep._protocol.errors import SamestepError

_KEY = "token"
_RETRY_S = 1.0


def await_token(api: Api, name: str, patience_s: float) -> str:
    deadline = time.monotonic() + patience_s
    warning = FailureWarning(f"trying to read the Secret {name} for {patience_s:g} s")
    while True:
        with warning.tolerated():
            token = _read_or_make(api, name)
            if token:
                return token
        if time.monotonic() > deadline:
            raise SamestepError(f"can't read the Secret {name}; check that it exists, and the pod's Role")
        time.sleep(_RETRY_S)


def _read_or_make(api: Api, name: str) -> str | None:
    """None if another pod has just made it."""
    with api_request("get secrets"):
        secret = api.client.get(Secret, name)
    assert secret.metadata
    if secret.data and secret.data.get(_KEY):
        return base64.b64decode(secret.data[_KEY]).decode().strip()
    token = secrets.token_hex(32)
    patch = {"metadata": {"resourceVersion": secret.metadata.resourceVersion}, "stringData": {_KEY: token}}
    with ignoring_status(HTTPStatus.CONFLICT), api_request("patch secrets"):
        api.client.patch(Secret, name, patch, patch_type=PatchType.MERGE)
        return token
    return None
