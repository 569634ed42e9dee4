"""How a command asks a running job."""

import socket
from contextlib import closing

import msgspec

from samestep._protocol import messages as m
from samestep._protocol.clock import AskClock, ClockReading
from samestep._protocol.errors import SamestepError
from samestep._rundir.run_directory import RunDirectory
from samestep._transport.blocking import Connection, keep_alive
from samestep._transport.frames import HANDSHAKE_TIMEOUT_S, HandshakeRefused

_DIAL_S = 1.5
_ANSWERS = m.Answer | ClockReading


def ask(run: RunDirectory, request: m.Request | AskClock) -> m.Answer | ClockReading | None:
    """None if no job is running there, or its coordinator can't be reached."""
    contact = run.contact()
    if contact is None or not run.is_claimed():
        return None
    for host in filter(None, contact.endpoint.hosts):
        try:
            sock = socket.create_connection((host, contact.endpoint.port), _DIAL_S)
        except OSError:
            continue
        handshake_s = _DIAL_S * 2 if contact.has_successors else None
        try:
            with closing(Connection.as_client(sock, contact.secret, _ANSWERS, handshake_s)) as connection:
                # A move has the job's own --spare-timeout.
                sock.settimeout(None if isinstance(request, m.AskMove) else HANDSHAKE_TIMEOUT_S)
                keep_alive(sock, idle_s=2)
                connection.send(request)
                answer: m.Answer | ClockReading = connection.receive()
                return answer
        except TimeoutError:
            if not contact.has_successors:
                raise SamestepError(
                    f"the job in {run.path} does not answer; is its `samestep run` suspended?"
                ) from None
        except (OSError, HandshakeRefused, msgspec.DecodeError):
            pass
        return None  # not on another path: a move must not be asked for twice
    return None
