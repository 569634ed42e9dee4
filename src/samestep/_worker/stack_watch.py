"""Watches the script's Python stacks while a worker makes no progress, to tell work from a hang, and to explain one."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice
from types import CodeType

from samestep._protocol.messages import Activity
from samestep._protocol.stacks import MAIN_THREAD, MOST_FRAMES, NATIVE_THREAD, StackFrame, ThreadStack
from samestep._transport.stack_file import DumpTrigger, publish_trigger

_MOST_FRAMES = 25
_OUR_THREADS = "samestep"
# Libraries count theirs from either end of the real-time signals.
_DUMP_SIGNALS = range(signal.SIGRTMAX - 8, signal.SIGRTMIN + 12, -1)

Stack = list[tuple[CodeType, int]]  # with line numbers, the innermost call first


def _take_stacks() -> list[Stack]:
    """The main thread's first. No frame is kept, since that would keep the script's variables alive."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    threads = [threading.main_thread(), *(thread for thread in others if not thread.name.startswith(_OUR_THREADS))]
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # this very frame, which would make a cycle
    starts = [frames.get(thread.ident or 0) for thread in threads]
    return [[(frame.f_code, line) for frame, line in traceback.walk_stack(start)] if start else [] for start in starts]


def take_thread_stacks() -> tuple[ThreadStack, ...]:
    """Of all threads that run Python code, except for samestep's own."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    names[threading.main_thread().ident] = MAIN_THREAD
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = []
    for ident, start in frames.items():
        name = names.get(ident, NATIVE_THREAD)
        if not name.startswith(_OUR_THREADS):
            calls = [(frame.f_code, line or 0) for frame, line in islice(traceback.walk_stack(start), MOST_FRAMES)]
            shown = tuple(StackFrame(_valid(code.co_filename), line, _valid(code.co_name)) for code, line in calls)
            stacks.append(ThreadStack(_valid(name), shown))
    return tuple(stacks)


def _valid(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()


def _without_last_line(stack: Stack) -> Stack:
    """So that a loop which calls no Python function counts as standing still."""
    return [(code, line if depth else 0) for depth, (code, line) in enumerate(stack)]


def _describe(stack: Stack) -> str:
    lines = [f'  File "{code.co_filename}", line {line} in {code.co_name}\n' for code, line in stack[:_MOST_FRAMES]]
    return "".join(["It was last seen at (most recent call first):\n", *lines])


class GilFreeDump:
    """Lets the agent have the stacks while a long call holds the GIL, so that the control thread can't answer.

    faulthandler writes them from a signal handler in C. The signal goes to the control thread alone, so no system call
    of the script is interrupted. It is one that has no handler: if the script takes it, another is chosen.
    """

    def __init__(self, path: str) -> None:
        """In the main thread, since faulthandler gives its alternate signal stack to the first thread that calls it."""
        self._path = path
        self._fd: int | None = None
        self._candidates = iter(_DUMP_SIGNALS)
        self._signal = 0
        self._published: int | None = None
        with suppress(OSError):
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
            self._choose_signal(self._fd)

    def _choose_signal(self, fd: int) -> None:
        self._signal = next((number for number in self._candidates if signal.getsignal(number) == signal.SIG_DFL), 0)
        if self._signal:
            faulthandler.register(self._signal, fd, all_threads=True)

    def keep_ready(self) -> None:
        """In the control thread, before each message that it sends."""
        if self._fd is not None and self._signal and signal.getsignal(self._signal) != signal.SIG_DFL:
            self._choose_signal(self._fd)
        if self._signal != self._published:
            self._published = self._signal
            main_ident = threading.main_thread().ident or 0
            publish_trigger(self._path, DumpTrigger(self._signal, threading.get_native_id(), main_ident))


class StackWatch:
    """Used by the control thread, at each heartbeat."""

    def __init__(self) -> None:
        self._ticks = -1
        self._stacks: list[Stack] | None = None
        self._changes = 0
        self._fd: int | None = None
        self._written = ""

    def leave_last_words_in(self, path: str) -> None:
        """The agent reads that file after this process has died. It gets the stack of a crash, or of a stall."""
        with suppress(OSError):
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
            if not faulthandler.is_enabled():
                faulthandler.enable(self._fd, all_threads=False)

    def count_changes(self, activity: Activity) -> int:
        is_stalled = activity.ticks == self._ticks and not activity.waiting
        self._ticks = activity.ticks
        if not is_stalled:
            self._stacks = None
            self._write("")
            return self._changes
        stacks = _take_stacks()
        calls = [_without_last_line(stack) for stack in stacks]
        self._changes += self._stacks is not None and calls != self._stacks
        self._stacks = calls
        if self._fd is not None:
            self._write(_describe(stacks[0]))
        return self._changes

    def _write(self, text: str) -> None:
        if self._fd is not None and text != self._written:
            self._written = text
            with suppress(OSError):
                os.ftruncate(self._fd, 0)
                os.write(self._fd, text.encode(errors="replace"))
