"""Runs a blocking call beside an event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Unlike `asyncio.to_thread`, a call that hangs on a dead device or file server does not hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, name="samestep-blocking-call", daemon=True).start()
    except RuntimeError as error:  # out of threads
        future.set_exception(error)
    awaitable = asyncio.wrap_future(future)
    # The process may end before it has read the result, and asyncio would print the error.
    awaitable.add_done_callback(lambda done: done.cancelled() or done.exception())
    return awaitable
