"""How `samestep monitor` passes its verdicts to the jobs on its node, which may lack its privileges."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from samestep import _text
from samestep._agent.health.readings import SourceUnavailable
from samestep._protocol.health import Action, HealthVerdict
from samestep._protocol.phrases import printable

_RENEW_S = 300.0
_VALID_S = 3 * _RENEW_S  # so that a monitor that is removed leaves no node unhealthy for ever
_MOST_VERDICTS = 32
_MOST_BYTES = 1 << 20
# A restart is for the processes that ran at the time, which the monitor does not know.
_PASSED_ON = (Action.MOVE, Action.LEAVE)


class _VerdictList(Struct, frozen=True):
    """Monitors and jobs are upgraded apart, so add only fields that have defaults."""

    valid_until: float  # Unix time, on the node that both run on
    verdicts: tuple[HealthVerdict, ...]


class VerdictPublisher:
    """Writes the verdicts when they change, and now and then while there are any. Calls block, and raise OSError."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._written: tuple[HealthVerdict, ...] | None = None
        self._written_at = 0.0

    def update(self, active: Sequence[HealthVerdict]) -> None:
        worst_first = sorted((v for v in active if v.action in _PASSED_ON), key=lambda v: -v.action.severity)
        verdicts = tuple(worst_first[:_MOST_VERDICTS])
        now = time.time()
        if verdicts != self._written or (verdicts and abs(now - self._written_at) > _RENEW_S):
            self._write(msgspec.json.encode(_VerdictList(now + _VALID_S, verdicts)))
            self._written = verdicts
            self._written_at = now


def write_file(path: Path, data: bytes) -> None:
    """Atomically, and for every user to read."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(data)
    draft.chmod(0o644)
    draft.replace(path)


def read_file(path: str) -> bytes:
    """Empty if no monitor writes it."""
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise SourceUnavailable(f"the monitor's verdicts ({path}: {error.strerror})") from None


def parse(data: bytes, node: str) -> list[HealthVerdict]:
    """`node` is the job's name for this node."""
    text = _text.decode(data).strip()
    if not text:
        return []
    try:
        found = msgspec.json.decode(text, type=_VerdictList)
    except msgspec.DecodeError as error:
        raise SourceUnavailable(f"the monitor's verdicts ({error})") from None
    if time.time() > found.valid_until:
        return []
    return [
        structs.replace(verdict, node=node, reason=printable(verdict.reason))
        for verdict in found.verdicts
        if verdict.action in _PASSED_ON
    ]
