"""torchrun's log files: `<log dir>/<run id>_<random>/attempt_<n>/<local rank>/`, and their echo on the console."""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template

from samestep._agent.settings import STDERR, STDOUT, LogSettings
from samestep._protocol.errors import SamestepError

_NAMES = {STDOUT: "stdout.log", STDERR: "stderr.log"}


@dataclass
class _Echo:
    path: Path
    stream: int
    local_rank: int
    offset: int = 0


class Logs:
    """Says where each worker's output goes, and copies the files of `--tee` to the console."""

    def __init__(self, settings: LogSettings, role: str, run_id: str, fallback: Path) -> None:
        self._first_rank = 0  # of this node
        self.line_pipe = ""  # set if workers are to send stamped copies of their lines
        self._settings = settings
        self._role = role
        self._root: Path | None = None
        self._attempt = Path()
        self._echoes: list[_Echo] = []
        if settings.directory != os.devnull:
            parent = Path(settings.directory or fallback).absolute()
            try:
                parent.mkdir(parents=True, exist_ok=True)
                self._root = Path(tempfile.mkdtemp(prefix=f"{run_id.replace('/', '_')}_", dir=parent))
            except OSError as error:
                raise SamestepError(
                    f"can't write logs to {parent} ({error.strerror}); choose another --log-dir"
                ) from None
        self.begin_attempt(0)

    def number_ranks_from(self, first_rank: int) -> None:
        self._first_rank = first_rank

    def copy_lines_to(self, pipe: str) -> None:
        """Workers that start from here on send a stamped copy of each line that they print to this pipe."""
        self.line_pipe = pipe

    def begin_attempt(self, number: int) -> None:
        self.echo(to_the_end=True)
        self._echoes = []
        if self._root is None:
            return
        self._attempt = self._root / f"attempt_{number}"
        for rank, streams in enumerate(self._settings.tee):
            (self._attempt / str(rank)).mkdir(parents=True)
            for stream in _NAMES:
                if streams & stream and self._is_shown(rank):
                    self._echoes.append(_Echo(self._attempt / str(rank) / _NAMES[stream], stream, rank))

    def _is_shown(self, rank: int) -> bool:
        return not self._settings.shown_ranks or rank in self._settings.shown_ranks

    def destination(self, rank: int, stream: int) -> str | None:
        """None for the console."""
        if self._root is None:
            return None
        if (self._settings.redirects[rank] | self._settings.tee[rank]) & stream:
            return str(self._attempt / str(rank) / _NAMES[stream])
        return None if self._is_shown(rank) else os.devnull

    def error_file(self, rank: int) -> str:
        return str(self._attempt / str(rank) / "error.json") if self._root else ""

    def echo(self, to_the_end: bool = False) -> None:
        for echo in self._echoes:
            with suppress(OSError), echo.path.open("rb") as file:
                file.seek(echo.offset)
                data = file.read()
                if not to_the_end:  # an unfinished line waits for its end
                    data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                echo.offset += len(data)
                if data:
                    self._write(echo, data.splitlines())

    def _write(self, echo: _Echo, lines: list[bytes]) -> None:
        template = Template(self._settings.prefix_template or "[${role_name}${local_rank}]:")
        ranks = {"rank": self._first_rank + echo.local_rank, "local_rank": echo.local_rank}
        prefix = template.safe_substitute(ranks, role_name=self._role, hostname=socket.gethostname()).encode()
        console = (sys.stdout if echo.stream == STDOUT else sys.stderr).buffer
        console.write(b"".join(prefix + line + b"\n" for line in lines))
        console.flush()
        filters = self._settings.filters[echo.stream]
        if filters:
            with (self._attempt / f"filtered_{_NAMES[echo.stream]}").open("ab") as file:
                file.writelines(prefix + line + b"\n" for line in lines if any(f.encode() in line for f in filters))
