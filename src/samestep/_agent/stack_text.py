"""Reads faulthandler's text, and cuts stacks down to what tells one worker from another."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

import xxhash

from samestep._protocol.phrases import printable
from samestep._protocol.stacks import MAIN_THREAD, NATIVE_THREAD, StackFrame, ThreadStack, WorkerStack

_MOST_THREADS = 16
_MOST_NAME_CHARS = 240
_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))")
_OURS = re.compile(r"/samestep/_\w+(/|\.py$)")
_STANDARD_LIBRARY = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")


def parse_dump(text: str, main_thread_ident: int) -> list[ThreadStack]:
    frames_by_ident: dict[int, list[StackFrame]] = {}
    frames: list[StackFrame] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            frames = frames_by_ident.setdefault(int(thread[1], 16), [])
        elif frame := _FRAME.fullmatch(line):
            number = int(frame[2]) if frame[2].isdigit() else 0
            frames.append(StackFrame(_unescape(frame[1]), number, _unescape(frame[3])))
    return [
        ThreadStack(MAIN_THREAD if ident == main_thread_ident else f"{ident:#x}", tuple(frames))
        for ident, frames in frames_by_ident.items()
        if ident == main_thread_ident or not _is_our_thread(frames)
    ]


def _unescape(text: str) -> str:
    with suppress(ValueError):
        return _ESCAPE.sub(lambda escape: chr(int(escape[escape.lastindex or 0], 16)), text)
    return text


def _is_our_thread(frames: Sequence[StackFrame]) -> bool:
    targets = [frame for frame in frames if not frame.file.endswith("/threading.py")]
    return bool(targets) and targets[-1] is not frames[-1] and _is_ours(targets[-1])


def _is_ours(frame: StackFrame) -> bool:
    return _OURS.search(frame.file) is not None


def _is_plumbing(frame: StackFrame) -> bool:
    return _is_ours(frame) or _STANDARD_LIBRARY.search(frame.file) is not None


def _is_native(thread: ThreadStack) -> bool:
    return thread.name == NATIVE_THREAD or thread.name.startswith("Dummy-")


def tidy(threads: Iterable[ThreadStack]) -> tuple[ThreadStack, ...]:
    """The script's thread first, and then those that work for it. Names can't steer a terminal, and are bounded."""
    ordered = sorted(threads, key=lambda thread: (thread.name != MAIN_THREAD, not _is_native(thread), thread.name))
    with_frames = [thread for thread in ordered if thread.frames][:_MOST_THREADS]
    return tuple(ThreadStack(_clean(thread.name), _tidy_frames(thread.frames)) for thread in with_frames)


def _tidy_frames(frames: Sequence[StackFrame]) -> tuple[StackFrame, ...]:
    """samestep's frames stay only where they are the most recent, since they then say what it waits for."""
    inner = list(takewhile(_is_plumbing, frames))
    outer = [frame for frame in frames[len(inner) :] if not (_is_ours(frame) or frame.file == "<frozen runpy>")]
    return tuple(StackFrame(_clean(frame.file), frame.line, _clean(frame.function)) for frame in inner + outer)


def _clean(text: str) -> str:
    text = text if len(text) <= _MOST_NAME_CHARS else f"...{text[-_MOST_NAME_CHARS:]}"
    return text if text.isprintable() else printable(text)


def digests(stack: WorkerStack) -> tuple[int, int]:
    """Of the place in the code, and of the last collectives.

    They leave out what varies among those: the line at which a wait polls, the script's background threads, and which
    of a mesh's groups a rank is in.
    """
    working = [thread for thread in stack.threads if thread.name == MAIN_THREAD or _is_native(thread)]
    places = [[frame for frame in thread.frames if not _is_plumbing(frame)] for thread in working]
    collectives = [(last.name, last.count) for last in stack.collectives]
    return _digest((stack.note, places)), _digest(collectives)


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())
