"""Finds what the script's other threads and its signal handlers change. That belongs to the process.

A redo does not repeat their work, and a replacement has threads of its own.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.kinds import ABSENT, Kind
from samestep._worker.state.unattached.scopes import is_top_level, stack

_WHOLE = object()


class Background:
    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], object] = {}  # with the owners, so that no id is used twice
        self._in_closures: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._places or self._in_closures)

    def changes_member(self, owner: object, key: Any) -> bool:
        return (id(owner), key) in self._places or self.changes_contents(owner)

    def changes_contents(self, owner: object) -> bool:
        return (id(owner), _WHOLE) in self._places

    def changes_in_closure(self, name: str) -> bool:
        return name in self._in_closures

    def look(self) -> None:
        for code, module, variables in _running_elsewhere():
            owners = [
                value for value in variables.values() if kinds.kind_of(value) in (Kind.OBJECT, Kind.LIBRARY_OBJECT)
            ]
            # A thread's loop leaves its work to functions, which are seldom running when we look.
            called: list[Any] = [module.get(name) for name in code.co_names]
            called += [vars(type(owner)).get(name) for owner in owners for name in code.co_names]
            for each in [code, *(function.__code__ for function in called if _is_the_scripts(function))]:
                self._note(each, module, variables, owners)

    def _note(self, code: CodeType, module: dict[str, Any], variables: dict[str, Any], owners: list[Any]) -> None:
        for operation, name, key in bytecode.writes(code):
            holders = {"GLOBAL": [module], "ATTR": owners}.get(operation.rpartition("_")[2], [])
            if operation == "STORE_DEREF":
                self._in_closures.update({name} & set(code.co_freevars))
            elif operation.startswith("STORE_"):
                self._places |= {(id(holder), name): holder for holder in holders}
            else:
                found = [kinds.members(holder).get(name, ABSENT) for holder in holders or [variables]]
                self._places |= {
                    (id(each), _WHOLE if key is None else key): each for each in found if each is not ABSENT
                }


def _is_the_scripts(function: Any) -> bool:
    return type(function) is FunctionType and kinds.is_script_module(function.__module__)


def _running_elsewhere() -> Iterator[tuple[CodeType, dict[str, Any], dict[str, Any]]]:
    """Each function with its globals and its other variables."""
    for thread, top in sys._current_frames().items():
        for frame in stack(top) if thread not in (threading.get_ident(), threading.main_thread().ident) else ():
            if kinds.is_script_frame(frame) and not is_top_level(frame):
                yield frame.f_code, frame.f_globals, dict(frame.f_locals)
    for number in signal.valid_signals():
        handler: Any = signal.getsignal(number)
        function = getattr(handler, "__func__", handler)
        if _is_the_scripts(function):
            variables = {"self": getattr(handler, "__self__", None)}
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):
                    variables[name] = cell.cell_contents
            yield function.__code__, function.__globals__, variables
