"""Patches the ways in which one thread gives work to another, so that a note travels with the work."""

import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary


class Way(Enum):
    THREAD = auto()  # `Thread.start`
    QUEUE = auto()
    TASK = auto()  # `ThreadPoolExecutor.submit`


_taken = threading.local()
_at_start: WeakKeyDictionary[threading.Thread, Any] = WeakKeyDictionary()


def current_note() -> Any:
    """That of the work which this thread has taken last, or None."""
    return getattr(_taken, "note", None) or _at_start.get(threading.current_thread())


def follow(make_note: Callable[[Way], Any]) -> None:
    """`make_note` is called in the thread that gives the work."""
    _follow_threads(make_note)
    _follow_queues(make_note)
    _follow_simple_queues(make_note)
    _follow_tasks(make_note)


def _follow_threads(make_note: Callable[[Way], Any]) -> None:
    native = threading.Thread.start

    @functools.wraps(native)
    def start(self: threading.Thread) -> None:
        if type(self).__hash__ is not None:
            _at_start[self] = make_note(Way.THREAD)
        native(self)

    threading.Thread.start = start  # type: ignore[method-assign]


def _follow_queues(make_note: Callable[[Way], Any]) -> None:
    """Both methods run under the queue's lock. Queues with another order override them."""
    fifo: Any = queue.Queue
    native_put = fifo._put
    native_get = fifo._get

    def put(self: Any, item: Any) -> None:
        native_put(self, item)
        vars(self).setdefault("_samestep_notes", deque()).append(make_note(Way.QUEUE))

    def get(self: Any) -> Any:
        notes: deque[Any] = getattr(self, "_samestep_notes", deque())
        while len(notes) > len(self.queue):  # the script has emptied it by hand
            notes.popleft()
        if len(notes) == len(self.queue):
            _taken.note = notes.popleft()
        return native_get(self)

    fifo._put = put
    fifo._get = get


def _follow_simple_queues(make_note: Callable[[Way], Any]) -> None:
    """That class is written in C, so only queues that are made from here on can be followed."""

    class SimpleQueue(queue.SimpleQueue[Any]):
        def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
            super().put((make_note(Way.QUEUE), item))

        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            _taken.note, item = super().get(block, timeout)
            return item

        def put_nowait(self, item: Any) -> None:
            self.put(item)

        def get_nowait(self) -> Any:
            return self.get(block=False)

    queue.SimpleQueue = SimpleQueue  # type: ignore[misc]


def _follow_tasks(make_note: Callable[[Way], Any]) -> None:
    native: Any = ThreadPoolExecutor.submit

    def run(note: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _taken.note = note
        return function(*args, **kwargs)

    @functools.wraps(native)
    def submit(self: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return native(self, run, make_note(Way.TASK), function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]
