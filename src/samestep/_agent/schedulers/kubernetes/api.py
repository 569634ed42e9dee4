"""The pod's connection to the API server, with its errors as OSErrors that a person can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import httpx2
import msgspec
from lightkube import ApiError, Client, ConfigError, KubeConfig

from samestep._protocol.errors import UsageError

TIMEOUT = httpx2.Timeout(5.0)


class Unreachable(OSError):
    """The server is down or overloaded."""


class Rejected(OSError):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Api:
    def __init__(self, config: KubeConfig | None = None) -> None:
        try:
            self.config = config or KubeConfig.from_service_account()
        except ConfigError:
            raise UsageError("the pod has no service account token; set automountServiceAccountToken: true") from None
        # Not through a proxy that the image has set for its downloads.
        self.client = Client(self.config, timeout=TIMEOUT, trust_env=False)


@contextmanager
def api_request(to: str) -> Iterator[None]:
    """Turns the errors of a request into ours. `to` is its verb and resource in RBAC, such as "watch nodes"."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        code = (error.status.code if isinstance(error, ApiError) else error.response.status_code) or 0
        message = (error.status.message if isinstance(error, ApiError) else None) or f"status {code}"
        # Quotas and admission rules answer Forbidden too.
        if code == HTTPStatus.FORBIDDEN and (" cannot " in message or not isinstance(error, ApiError)):
            raise Rejected(code, f"the pod's service account may not {to}, so grant it that") from None
        if code >= HTTPStatus.INTERNAL_SERVER_ERROR or code == HTTPStatus.TOO_MANY_REQUESTS:
            raise Unreachable(f"the Kubernetes API server can't {to} now ({message})") from None
        raise Rejected(code, f"the Kubernetes API server refused to {to} ({message})") from None
    except (httpx2.HTTPError, msgspec.DecodeError, ConfigError) as error:
        raise Unreachable(
            f"the Kubernetes API server can't be reached ({str(error) or type(error).__name__})"
        ) from None


@contextmanager
def ignoring_status(*codes: int) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.code not in codes:
            raise
