"""Runs coroutines side by side."""

import asyncio
from collections.abc import Coroutine


async def run_until_first_ends(*works: Coroutine[None, None, object], timeout_s: float | None = None) -> None:
    """Cancels the others once one has ended or the time is up. If that one has failed, its error is raised."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
