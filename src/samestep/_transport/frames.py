"""The wire format: a version, a length and a MessagePack body, after both ends have proved the job's secret."""

import hmac
import struct

import msgspec

from samestep._protocol.errors import SamestepError

WIRE_VERSION = 1
MAX_FRAME_BYTES = 64 << 20
NONCE_BYTES = 16
PROOF_BYTES = 32
HANDSHAKE_TIMEOUT_S = 10.0
MAGIC = b"samestep"
GREETING_BYTES = len(MAGIC) + 1 + NONCE_BYTES
LENGTH = struct.Struct("!I")


class HandshakeRefused(SamestepError):
    """The peer does not belong to this job, or does not speak its protocol."""


def encode(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def body_length(header: bytes) -> int:
    length: int = LENGTH.unpack(header)[0]
    if length > MAX_FRAME_BYTES:
        raise HandshakeRefused(f"the peer sent a frame of {length} bytes, over the limit of {MAX_FRAME_BYTES}")
    return length


def greeting(nonce: bytes) -> bytes:
    return MAGIC + bytes([WIRE_VERSION]) + nonce


def check_greeting(data: bytes) -> None:
    if not data.startswith(MAGIC):
        raise HandshakeRefused("the peer is not samestep; check the address")
    if data[len(MAGIC)] != WIRE_VERSION:
        raise HandshakeRefused(
            f"the peer speaks protocol {data[len(MAGIC)]} and this side {WIRE_VERSION}; use one samestep version"
        )


def proof(secret: str, is_server: bool, own_greeting: bytes, peer_greeting: bytes) -> bytes:
    # The role keeps a peer from handing our own proof back to us.
    role = b"server" if is_server else b"client"
    return hmac.digest(secret.encode(), role + own_greeting + peer_greeting, "sha256")


def check_proof(data: bytes, secret: str, is_server: bool, own_greeting: bytes, peer_greeting: bytes) -> None:
    if not hmac.compare_digest(data, proof(secret, not is_server, peer_greeting, own_greeting)):
        raise HandshakeRefused(
            "the peer has another secret; give all of a job's nodes one SAMESTEP_TOKEN, or one shared --run-dir"
        )
