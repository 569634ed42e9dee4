"""What workers printed, on the job's time base: a file for each agent, with one JSON object a line."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from samestep._rundir.run_directory import RunDirectory
from samestep._text import decode


class OutputLine(msgspec.Struct):
    """One line of a worker's output."""

    time_ns: int
    bound_ns: int | None  # None: it is the node's own time
    node: str
    rank: int
    stream: str
    text: str


def folder_of(run: RunDirectory) -> Path:
    return run.path / "lines"


def read_lines(run: RunDirectory) -> Iterator[OutputLine]:
    """The lines of all agents, file by file. Torn lines are skipped."""
    decoder = msgspec.json.Decoder(OutputLine, strict=False)
    for path in sorted(folder_of(run).glob("*.jsonl")):
        with suppress(FileNotFoundError):  # a running job has just begun a new one
            # As bytes, because `str.splitlines` also splits at characters that a JSON string may hold.
            for line in decode(path.read_bytes()).encode().splitlines():
                with suppress(msgspec.DecodeError):
                    yield decoder.decode(line.strip(b"\0\x1a"))
