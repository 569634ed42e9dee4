"""What a worker has had to parse, so that an idle spare can parse it ahead.

Each result follows from a text alone. So it holds for any rank, and none of the script runs.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from samestep._compat import process
from samestep._import_hooks import is_installed
from samestep._protocol.messages import Parsed
from samestep._worker.state.unattached import bytecode

_LONGEST_PATTERN = 1000


def list_parsed() -> Parsed:
    """In a worker that has attached."""
    from samestep._worker.state.unattached.scopes import script_frames  # which imports torch

    codes = [frame.f_code for frame in script_frames().values()]
    keys = [key for key in list(getattr(re, "_cache", ())) if len(key) == 3 and key[0] is str]
    return Parsed(
        functions=_sendable((code.co_filename, code.co_firstlineno) for code in codes),
        patterns=_sendable((text, int(flags)) for _, text, flags in keys if len(text) <= _LONGEST_PATTERN),
        traced_files=tuple(path for path in process.files_read_by_dynamo() if is_installed(path) and path.isascii()),
    )


def _sendable(pairs: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """A file name or a pattern may have surrogates, which a message can't hold."""
    return tuple(pair for pair in pairs if pair[0].isascii())


def parse_ahead(parsed: Parsed) -> None:
    """In a spare. Whatever fails here is left to the replacement."""
    for path, line in parsed.functions:
        with suppress(Exception):
            _analyse(path, line)
    for text, flags in parsed.patterns:
        with suppress(Exception):
            re.compile(text, flags)
    for path in parsed.traced_files:
        with suppress(Exception):
            process.read_for_dynamo(path)


def _analyse(path: str, line: int) -> None:
    """`bytecode` finds its results by the code's contents, so those for a file that is edited later go unused."""
    whole = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    for code in bytecode.with_nested(whole):
        if code.co_firstlineno == line:
            bytecode.assigned_attributes(code, of_self=False)
            bytecode.live_at(code, 0)
