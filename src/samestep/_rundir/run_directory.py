"""What a run keeps on disk, and how commands find it."""

import fcntl
import logging
import os
import secrets
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from samestep._protocol.cluster import Endpoint
from samestep._protocol.errors import SamestepError
from samestep._protocol.events import AnyEvent, RunEnded
from samestep._protocol.settings import History
from samestep._rundir.event_log import EventReader, read_events
from samestep._rundir.log_summary import read_summary, read_tail
from samestep._text import decode

_log = logging.getLogger(__name__)

RUNS = Path("samestep-runs")
RUN_VARIABLE = "SAMESTEP_RUN_DIR"  # stands in for --run-dir and RUN
_LOCK = struct.Struct("hhqqi")  # struct flock


class Contact(msgspec.Struct, frozen=True):
    """How a command reaches the coordinator of a running job."""

    endpoint: Endpoint = msgspec.field(name="door")
    secret: str
    has_successors: bool = msgspec.field(name="has_heirs")  # another node may become the coordinator


def write_atomically(path: Path, data: bytes, replace: bool = True) -> None:
    """Writes a file atomically, readable by its owner alone.

    Without `replace` it is an atomic create, also on NFS, and raises FileExistsError if the file exists.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        if replace:
            draft.replace(path)
        else:
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class RunDirectory:
    """The files of one run: its event log, checkpoints, leases and secret.

    A job holds a lock on the directory while it runs. A stopped run resumes from it, and a finished one is refused.
    """

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def muted_logs(self) -> Path:
        return self.path / "replacements"

    @property
    def leases(self) -> Path:
        return self.path / "leases"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    def checkpoint_step(self) -> int | None:
        steps = (path.name.removeprefix("step-").partition(".")[0] for path in self.checkpoints.glob("step-*"))
        return max((int(step) for step in steps if step.isdigit() and len(step) >= 9), default=None)

    @property
    def _contact(self) -> Path:
        return self.path / "contact.json"

    @classmethod
    def new(cls) -> "RunDirectory":
        return cls(RUNS.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    @classmethod
    def find(cls, named: str | None) -> "RunDirectory":
        """The run that is named, or else the one in SAMESTEP_RUN_DIR, or else the newest."""
        named = named or os.environ.get(RUN_VARIABLE)
        if not named:
            runs = [log.parent for log in RUNS.glob("*/events.jsonl")]
            if not runs:
                raise SamestepError(f"there is no run under ./{RUNS}/; name a run directory, or use `samestep run`")
            return max(map(cls, runs), key=RunDirectory._started_at)
        run = cls(Path(named))
        if not run.log.is_file():
            raise SamestepError(f"{named} is not a run directory (it has no events.jsonl); name the job's --run-dir")
        return run

    def _started_at(self) -> float:
        return (self.lock if self.lock.exists() else self.log).stat().st_mtime

    def events(self) -> list[AnyEvent]:
        """All of them, which takes seconds for a long job. Nothing that a recovery waits for may call this."""
        return read_events(self.log) if self.log.exists() else []

    def has_events(self) -> bool:
        return self.log.exists() and any(EventReader(self.log).read())

    def claim(self, is_shared: bool) -> None:
        """Takes the directory for as long as this process lives: alone, or with the job's other nodes."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o644)
            fcntl.lockf(lock, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SamestepError(f"a job is running in {self.path}; stop it, or choose another --run-dir") from None
        except OSError as error:
            raise SamestepError(f"can't write to {self.path} ({error.strerror}); choose another --run-dir") from None
        last_events = read_tail(self.log) if self.log.exists() else ()
        if any(isinstance(event, RunEnded) and event.state == "finished" for event in last_events):
            raise SamestepError(f"the run in {self.path} has finished; choose another --run-dir to train again")
        os.utime(lock)
        _log.debug("claimed %s (shared: %s)", self.path, is_shared)

    def token(self) -> str:
        """The secret of a job whose nodes share this directory. The first to ask makes it."""
        path = self.path / "token"
        if not path.exists():
            with suppress(FileExistsError):
                write_atomically(path, secrets.token_hex(32).encode(), replace=False)
        try:
            if path.stat().st_mode & 0o077:
                raise SamestepError(f"others can read {path}; make it owner-only with chmod 600, or set SAMESTEP_TOKEN")
            token = decode(path.read_bytes()).strip()
        except PermissionError:
            raise SamestepError(f"{path} belongs to another user; run every node as the same one") from None
        if not token:
            raise SamestepError(f"{path} is empty; remove it, and one will be made")
        return token

    def history(self, known: History | None = None) -> History:
        return read_summary(self.log, known) if self.log.exists() else History()

    def is_claimed(self) -> bool:
        """Whether a job holds the lock. It is only tested: taking it would turn away a job that is just starting."""
        try:
            with self.lock.open("rb") as lock:
                answer = fcntl.fcntl(lock, fcntl.F_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        except FileNotFoundError:
            return False
        return bool(_LOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    def publish(self, contact: Contact) -> None:
        write_atomically(self._contact, msgspec.json.encode(contact))

    def withdraw(self) -> None:
        with suppress(OSError):  # the directory may be gone or read-only by now
            self._contact.unlink()

    def contact(self) -> Contact | None:
        try:
            return msgspec.json.decode(self._contact.read_bytes(), type=Contact)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        except PermissionError:
            raise SamestepError(f"{self._contact} is for the job's owner only; run this as that user") from None
