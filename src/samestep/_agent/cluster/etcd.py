"""A client of the JSON gateway of etcd's v3 API. Calls block, and raise OSError."""

import http.client
import json
import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import closing
from http import HTTPStatus
from typing import Any

from samestep._protocol.cluster import Address
from samestep._protocol.errors import UsageError
from samestep._protocol.phrases import printable
from samestep._transport.addresses import name_address
from samestep._transport.frames import HandshakeRefused

PASSWORD_VARIABLE = "SAMESTEP_ETCD_PASSWORD"
_TIMEOUT_S = 2.0
_LOGIN_TIMEOUT_S = 10.0  # etcd hashes the password slowly, and all nodes ask at once
_LONGEST_ANSWER = 16 << 20
# By what etcd says. Its status codes don't tell these apart.
_CURES = {
    "authentication failed": f"check user in --rdzv-conf, and {PASSWORD_VARIABLE}",
    "permission denied": "give the user the right to read and write the keys under etcd_prefix",
    "CommonName of client": "with users on, etcd's gateway takes only a client certificate that has no common name",
}


class EtcdRefused(OSError, HandshakeRefused):
    """The settings are wrong. A node that is starting gives up at once, and one in a job goes on trying."""


class _NeedsLogin(OSError):
    pass


class EtcdClient:
    """Stays with one member of the cluster while it answers, and then tries the others in turn."""

    def __init__(self, endpoints: Sequence[Address], conf: Mapping[str, str], timeout_s: float = _TIMEOUT_S) -> None:
        self.name = f"etcd at {','.join(map(name_address, endpoints))}"
        self.prefix = conf.get("etcd_prefix", "/samestep")
        self._endpoints = endpoints
        self._timeout_s = timeout_s
        self._current = 0
        self._tls = _make_tls_context(conf)
        self._login = _read_login(conf)
        self._token: str | None = None if self._login else ""

    def call(self, method: str, request: dict[str, Any]) -> dict[str, Any]:
        """A write whose answer was lost may be made twice, so it must be a compare-and-set."""
        errors = []
        first = self._current
        for index in [*range(first, len(self._endpoints)), *range(first)]:
            try:
                answer = self._call_member(self._endpoints[index], method, request)
            except OSError as error:
                errors.append(error)
            else:
                self._current = index
                return answer
        raise next((error for error in errors if isinstance(error, EtcdRefused)), errors[0])

    def _call_member(self, address: Address, method: str, request: dict[str, Any]) -> dict[str, Any]:
        if self._token is None:
            self._log_in(address)
        try:
            return self._post(address, method, request, self._token)
        except _NeedsLogin:
            self._log_in(address)
            return self._post(address, method, request, self._token)

    def _log_in(self, address: Address) -> None:
        try:
            self._token = self._post(address, "auth/authenticate", self._login, None).get("token", "")
        except OSError as error:
            if "authentication is not enabled" not in str(error):
                raise
            self._token = ""

    def _post(self, address: Address, method: str, request: dict[str, Any], token: str | None) -> dict[str, Any]:
        timeout_s = max(self._timeout_s, _LOGIN_TIMEOUT_S) if request is self._login else self._timeout_s
        connection = (
            http.client.HTTPSConnection(*address, timeout=timeout_s, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(*address, timeout=timeout_s)
        )
        headers = {"Authorization": token} if token else {}
        try:
            with closing(connection):
                connection.request("POST", f"/v3/{method}", json.dumps(request), headers)
                response = connection.getresponse()
                body = response.read(_LONGEST_ANSWER)
            if response.status != HTTPStatus.OK:
                raise self._explain(response.status, body)
            # A streaming call has one object on each line, and may report its error with status 200.
            answer = dict(json.JSONDecoder().raw_decode(body.decode())[0])
            if "error" in answer:
                raise self._explain(response.status, json.dumps(answer["error"]).encode())
            return answer
        except ssl.SSLCertVerificationError as error:
            raise EtcdRefused(f"its certificate is refused ({error.verify_message}); check cacert") from None
        except (http.client.HTTPException, ValueError, TypeError):
            raise OSError("it does not answer like etcd 3.4 or later; for TLS, give protocol=https") from None

    def _explain(self, status: int, body: bytes) -> OSError:
        text = body.decode(errors="replace")
        try:
            text = str(json.loads(text)["message"])
        except (ValueError, KeyError, TypeError):
            text = f"it answered {status} {text}"
        text = printable(" ".join(text.split()))[:200]
        # A token expires, and one from before a change of users or roles is void.
        is_token_bad = status == HTTPStatus.UNAUTHORIZED or "revision of auth store" in text
        is_anonymous = "user name is empty" in text or ("permission denied" in text and not self._token)
        if self._login and (is_token_bad or is_anonymous):
            return _NeedsLogin(text)
        if is_anonymous:
            return EtcdRefused(f"{text}; give user=NAME in --rdzv-conf, and set {PASSWORD_VARIABLE}")
        for phrase, cure in _CURES.items():
            if phrase in text:
                return EtcdRefused(f"{text}; {cure}")
        return OSError(text)


def _read_login(conf: Mapping[str, str]) -> dict[str, str]:
    if "password" in conf:
        raise UsageError(f"every user of a node can read its command lines; put etcd's password in {PASSWORD_VARIABLE}")
    if "user" not in conf:
        return {}
    password = os.environ.get(PASSWORD_VARIABLE, "").rstrip("\r\n")
    if not password:
        raise UsageError(f"etcd's user needs a password; set {PASSWORD_VARIABLE}")
    return {"name": conf["user"], "password": password}


def _make_tls_context(conf: Mapping[str, str]) -> ssl.SSLContext | None:
    protocol = conf.get("protocol", "http").lower()
    if protocol not in ("http", "https"):
        raise UsageError(f"protocol in --rdzv-conf is {conf['protocol']!r}; give http or https")
    if protocol == "http":
        return None
    authority = conf.get("cacert") or conf.get("ca_cert")
    certificate = conf.get("cert") or conf.get("ssl_cert")
    key = conf.get("key") or conf.get("ssl_cert_key")
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise UsageError(f"can't read {authority} ({error.strerror}); give cacert a PEM file") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # or OpenSSL would ask for one
    except OSError as error:
        files = " and ".join(filter(None, (certificate, key)))
        raise UsageError(f"can't read {files} ({error.strerror}); give cert and key unencrypted PEM files") from None
    return context
