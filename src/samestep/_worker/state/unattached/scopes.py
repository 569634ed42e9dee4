"""The variables of the script's running functions. Only those that a later iteration may read are state.

The others, such as a batch or its logits, are set again by the iteration that a replacement repeats.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from samestep._worker.state import variables
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.kinds import ABSENT

Names = dict[CodeType, frozenset[str]]
Place = tuple[CodeType, int]  # with an offset in the bytecode


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def script_frames() -> dict[str, FrameType]:
    """By a name that is the same in every process, outermost first."""
    found: dict[str, FrameType] = {}
    for frame in reversed([frame for frame in stack(sys._getframe()) if kinds.is_script_frame(frame)]):
        name = frame.f_globals["__name__"] if is_top_level(frame) else f"{frame.f_code.co_qualname}()"
        found[name if name not in found else f"{name}({len(found)})"] = frame
    return found


def is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


@dataclass
class Scope:
    name: str
    frame: FrameType
    needed: frozenset[str]
    helpful: frozenset[str]  # carried if they are small, since a replacement would compute them from later weights

    def read(self) -> dict[str, Any]:
        found = self.frame.f_locals
        return {name: found[name] for name in self.needed | self.helpful if name in found}

    def read_all(self) -> dict[str, Any]:
        return dict(self.frame.f_locals)

    def write(self, values: dict[str, Any]) -> None:
        found = self.frame.f_locals
        for name, value in values.items():
            if value is not ABSENT:
                found[name] = value
            elif is_top_level(self.frame):
                found.pop(name, None)
        variables.write_back(self.frame)


@dataclass(eq=False)
class OpenLoop:
    head: Place


class Scopes:
    def __init__(self) -> None:
        self._loops: dict[OpenLoop, Names] = {}
        self._in_while: Names = {}
        self._after_call: Names = {}
        self._after_loops: Names = {}  # what a replacement can't compute, since it skips the loops that have ended

    @property
    def innermost_loop(self) -> OpenLoop | None:
        return next(reversed(self._loops), None)

    def open_loop(self, head: Place) -> OpenLoop:
        """At the first item of a `job.iterate` loop. Returns what `close_loop` takes."""
        loop = OpenLoop(head)
        self._loops[loop] = _live_names()
        return loop

    def note_exit(self, loop: OpenLoop) -> None:
        """From now on, what the code after the loop may read is needed too."""
        names = self._loops.get(loop, {})
        for code, live in [*_live_names().items(), (loop.head[0], bytecode.live_after_loop(*loop.head))]:
            names[code] = names.get(code, frozenset()) | live

    def close_loop(self, loop: OpenLoop) -> None:
        for code, live in self._loops.pop(loop, {}).items():
            self._after_loops[code] = self._after_loops.get(code, frozenset()) | live

    @contextmanager
    def in_call(self, while_loops: list[Place]) -> Iterator[None]:
        """Takes the start of each `while` loop around a marked call."""
        self._after_call = _live_names()
        for code, start in while_loops:
            self._in_while[code] = self._in_while.get(code, frozenset()) | bytecode.live_at(code, start)
        try:
            yield
        finally:
            self._after_call = {}
            self._in_while = {}

    def needed_in(self, code: CodeType) -> frozenset[str]:
        sets = [names.get(code, frozenset()) for names in (*self._loops.values(), self._in_while)]
        from_loops = self._after_loops.get(code, frozenset()) & self._after_call.get(code, frozenset())
        return bytecode.written_by_nested(code).union(from_loops, *sets)

    def running(self) -> Iterator[Scope]:
        for name, frame in script_frames().items():
            needed = self.needed_in(frame.f_code)
            yield Scope(name, frame, needed, self._after_call.get(frame.f_code, frozenset()) - needed)


def _live_names() -> Names:
    return {frame.f_code: bytecode.live_after(frame.f_code, frame.f_lasti) for frame in script_frames().values()}
