"""Keeps a trainer from logging an entry twice, or from saving beside the first try of a save that is done again."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samestep._integrations import host


class SideEffects:
    """What this rank has done outside, which no redo undoes. Rank 0 keeps it in a file, for its replacement."""

    def __init__(self) -> None:
        assignment = host.assignment()
        self._path = Path(assignment.muted_log).with_name("rank0-ledger.json") if assignment.rank == 0 else None
        self._entries: dict[str, Any] | None = None
        self.logs = {"made": 0}  # to be attached, so that it goes back with a redo
        if not host.is_catching_up():
            self._write({})

    def _read(self) -> dict[str, Any]:
        if self._entries is None:  # no sooner than needed: in a planned move, the old worker is still writing
            self._entries = {}
            with suppress(OSError, ValueError):
                self._entries = json.loads(self._path.read_text()) if self._path else {}
        return self._entries or {}

    def _write(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        if self._path:
            with suppress(OSError):  # at worst, a line is logged twice
                self._path.with_suffix(".new").write_text(json.dumps(entries))
                self._path.with_suffix(".new").replace(self._path)

    @contextmanager
    def logging(self, number: int | None = None) -> Iterator[bool]:
        """Yields whether the loggers have yet to hear of the next entry. A trainer may number its entries itself."""
        self.logs["made"] = self.logs["made"] + 1 if number is None else number
        is_real = not (host.is_catching_up() or host.is_try_dropped())
        is_new = is_real and self.logs["made"] > self._read().get("logged", 0)
        yield is_new
        if is_new:
            self._write(self._read() | {"logged": self.logs["made"]})

    def existed_before_call(self, path: str, exists: bool) -> bool:
        """Whether a file existed before this call's first try, which may have written it."""
        if host.is_catching_up():
            return exists
        call = host.call_number()
        entries = self._read()
        free = entries.get("free", []) if entries.get("call") == call else []
        if not exists:
            self._write(entries | {"call": call, "free": [*free, path]})
        return exists and path not in free


@functools.cache
def of_this_rank() -> SideEffects:
    """One for all of a script's trainings, so that the count of entries only grows."""
    return SideEffects()
