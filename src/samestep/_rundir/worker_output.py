"""What workers printed, on the job's time base: a file for each agent, with one JSON object a line."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from samestep._rundir.run_directory import RunDirectory


class Printed(msgspec.Struct):
    time_ns: int
    bound_ns: int | None  # None: it is the node's own time
    node: str
    rank: int
    stream: str
    text: str


def folder_of(run: RunDirectory) -> Path:
    return run.path / "lines"


def read_lines(run: RunDirectory) -> Iterator[Printed]:
    """Torn lines are passed over."""
    decoder = msgspec.json.Decoder(Printed, strict=False)
    for path in sorted(folder_of(run).glob("*.jsonl")):
        with suppress(FileNotFoundError):  # a running job has just begun a new one
            data = path.read_bytes()
            if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
                data = data.decode("utf-16", errors="replace").encode()
            for line in data.removeprefix(b"\xef\xbb\xbf").splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    yield decoder.decode(line.strip(b"\0\x1a"))
