"""The variables of the script's running functions. Only those that a later iteration may read are state.

The others, such as a batch or its logits, are set again by the iteration that a replacement repeats.
"""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from msgspec import Struct

from samestep._worker.state import variables
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.kinds import ABSENT
from samestep._worker.state.unattached.watches import changed_items

Names = dict[int, frozenset[str]]  # by the id of the code, which `bytecode` keeps alive; its hash is slow
Place = tuple[CodeType, int]  # with an offset in the bytecode

_NO_NAMES: frozenset[str] = frozenset()
_MOST_KNOWN_STACKS = 256
_code_of = operator.attrgetter("f_code")


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _callers() -> list[FrameType]:
    """Of the function that asks, innermost first. If that held its own frame, it would keep all of them alive."""
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _find_script_frames(frames: list[FrameType]) -> dict[str, int]:
    """The place of each in `frames`."""
    found: dict[str, int] = {}
    for place, frame in reversed(list(enumerate(frames))):
        if kinds.is_script_frame(frame):
            name = frame.f_globals["__name__"] if is_top_level(frame) else f"{frame.f_code.co_qualname}()"
            found[name if name not in found else f"{name}({len(found)})"] = place
    return found


def script_frames() -> dict[str, FrameType]:
    """By a name that is the same in every process, outermost first."""
    frames = _callers()
    return {name: frames[place] for name, place in _find_script_frames(frames).items()}


def is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


class Scope(Struct):
    name: str
    frame: FrameType
    needed: frozenset[str]
    helpful: frozenset[str]  # carried if they are small, since a replacement would compute them from later weights
    names: frozenset[str]  # both kinds

    def differences(self, before: dict[str, Any]) -> dict[str, Any]:
        return dict(changed_items(before, self.frame.f_locals, self.names)) if self.names else {}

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
        # What `_names_in` has worked out since a loop last began or ended.
        self._known: dict[tuple[Any, ...], tuple[frozenset[str], frozenset[str], frozenset[str]]] = {}
        self._codes: dict[int, CodeType] = {}  # so that no id in it is used twice
        # The script's frames in each stack that has been seen, by the ids of its code. Again with the code.
        self._stacks: dict[tuple[int, ...], tuple[dict[str, int], list[CodeType]]] = {}

    @property
    def innermost_loop(self) -> OpenLoop | None:
        return next(reversed(self._loops), None)

    def open_loop(self, head: Place) -> OpenLoop:
        """At the first item of a `job.iterate` loop. Returns what `close_loop` takes."""
        loop = OpenLoop(head)
        self._loops[loop] = self._live_names()
        self._known = {}
        return loop

    def note_exit(self, loop: OpenLoop) -> None:
        """From now on, what the code after the loop may read is needed too."""
        names = self._loops.get(loop, {})
        for code, live in [*self._live_names().items(), (id(loop.head[0]), bytecode.live_after_loop(*loop.head))]:
            names[code] = names.get(code, _NO_NAMES) | live
        self._codes[id(loop.head[0])] = loop.head[0]
        self._known = {}

    def close_loop(self, loop: OpenLoop) -> None:
        for code, live in self._loops.pop(loop, {}).items():
            self._after_loops[code] = self._after_loops.get(code, _NO_NAMES) | live
        self._known = {}

    @contextmanager
    def in_call(self, while_loops: list[Place]) -> Iterator[None]:
        """Takes the start of each `while` loop around a marked call."""
        self._after_call = self._live_names()
        for code, start in while_loops:
            self._in_while[id(code)] = self._in_while.get(id(code), _NO_NAMES) | bytecode.live_at(code, start)
        try:
            yield
        finally:
            self._after_call = {}
            self._in_while = {}

    def needed_in(self, code: CodeType) -> frozenset[str]:
        return self._names_in(code)[0]

    def _names_in(self, code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
        """Those that are needed, those that are helpful, and both."""
        number = id(code)
        after_call = self._after_call.get(number, _NO_NAMES)
        in_while = self._in_while.get(number, _NO_NAMES)
        key = number, after_call, in_while
        if key not in self._known:
            in_loops = [names.get(number, _NO_NAMES) for names in self._loops.values()]
            from_loops = self._after_loops.get(number, _NO_NAMES) & after_call
            needed = bytecode.written_by_nested(code).union(from_loops, in_while, *in_loops)
            self._codes[number] = code
            self._known[key] = needed, after_call - needed, needed | after_call
        return self._known[key]

    def _script_frames(self) -> list[tuple[str, FrameType]]:
        frames = _callers()
        codes = list(map(_code_of, frames))
        key = tuple(map(id, codes))
        if key not in self._stacks:
            if len(self._stacks) >= _MOST_KNOWN_STACKS:
                self._stacks = {}
            self._stacks[key] = _find_script_frames(frames), codes
        return [(name, frames[place]) for name, place in self._stacks[key][0].items()]

    def running(self) -> list[Scope]:
        return [Scope(name, frame, *self._names_in(frame.f_code)) for name, frame in self._script_frames()]

    def _live_names(self) -> Names:
        return {
            id(frame.f_code): bytecode.live_after(frame.f_code, frame.f_lasti) for _, frame in self._script_frames()
        }
