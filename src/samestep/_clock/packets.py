"""A probe. All have one size, so that both directions take as long. Stamps travel in later probes."""

import hashlib
import hmac
import struct
from typing import NamedTuple

_BODY = struct.Struct("!8s8sQQQB" + "Qqqq" + "Qqq")
_MAC_BYTES = 16
PACKET_BYTES = _BODY.size + _MAC_BYTES


class Sent(NamedTuple):
    """When the two probes of a pair left, on the sender's clock."""

    pair: int = 0  # counted from 1
    first_ns: int = 0
    second_ns: int = 0
    queued_ns: int = 0  # how long the first waited in its own host, before its stamp


class Received(NamedTuple):
    """When the two probes of a pair arrived, on the receiver's clock."""

    pair: int = 0
    first_ns: int = 0
    second_ns: int = 0


class Probe(NamedTuple):
    """One packet. `sent` and `received` report the timestamps of earlier pairs."""

    source: bytes
    target: bytes
    era: int
    echo: int  # the target's era, as far as the source knows
    pair: int
    position: int  # in the pair: 0 or 1
    sent: Sent
    received: Received


def tag_of(name: str) -> bytes:
    return hashlib.blake2s(name.encode(errors="replace"), digest_size=8).digest()


def identify(packet: bytes) -> tuple[bytes, int, int]:
    """The target, pair and position of a packet that this node sent."""
    _, target, _, _, pair, position, *_ = _BODY.unpack_from(packet)
    return target, pair, position


class ProbeCodec:
    """Encodes probes with a MAC, and drops those whose MAC is wrong."""

    def __init__(self, secret: str) -> None:
        key = hmac.digest(secret.encode(errors="replace"), b"samestep probe 1", "sha256")
        self._keyed = hashlib.blake2s(key=key, digest_size=_MAC_BYTES)

    def _mac(self, body: bytes) -> bytes:
        digest = self._keyed.copy()
        digest.update(body)
        return digest.digest()

    def pack(self, probe: Probe) -> bytes:
        body = _BODY.pack(*probe[:6], *probe.sent, *probe.received)
        return body + self._mac(body)

    def unpack(self, packet: bytes) -> Probe | None:
        body = packet[: _BODY.size]
        if len(packet) != PACKET_BYTES or not hmac.compare_digest(packet[_BODY.size :], self._mac(body)):
            return None
        source, target, era, echo, pair, position, *stamps = _BODY.unpack(body)
        return Probe(source, target, era, echo, pair, position, Sent(*stamps[:4]), Received(*stamps[4:]))
