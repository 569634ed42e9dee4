"""The thread that copies large tensors while the script computes."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from samestep import _accelerator as accelerator
from samestep._worker.driver import Driver
from samestep._worker.protection import Protection
from samestep._worker.transfers.channel import ChannelBroken

Work = Callable[[], None]


class BackupThread:
    """Does its work in order. Weights and optimizer state stand still through forward and backward, so it reads them in
    place. A failure never reaches the script: it becomes a recovery, or a reported gap in the protection.
    """

    def __init__(self, driver: Driver, protection: Protection) -> None:
        self._driver = driver
        self._protection = protection
        self._queue: queue.Queue[Work] = queue.Queue()
        self._thread: threading.Thread | None = None

    def submit(self, work: Work) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="samestep-backup", daemon=True)
            self._thread.start()
        initialize = accelerator.thread_initializer()

        def run() -> None:
            initialize()
            work()

        self._queue.put(run)

    def _run(self) -> None:
        while True:
            try:
                with self._failing_groups():
                    self._queue.get()()
            except Exception as error:  # no one waits for a result, so the job must be told
                self._protection.on_copy_failed(error)
            self._queue.task_done()

    def finish(self) -> None:
        if self._queue.unfinished_tasks:
            self._queue.join()

    def await_work(self) -> None:
        """As `finish`, where a step is held up by it."""
        if self._queue.unfinished_tasks:
            with self._waiting():
                self.finish()

    def run_and_wait(self, work: Work, copies_chunks: bool) -> None:
        """On a GPU each chunk takes a wait, so that work is left to the thread and the script waits once."""
        if copies_chunks and accelerator.is_in_use():
            self.submit(work)
            self.await_work()
            return
        self.await_work()
        with self._waiting(), self._failing_groups():
            work()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began_at = time.monotonic()
        with self._driver.dispatcher.waiting() if self._driver.replicator.holder is not None else nullcontext():
            yield
        self._protection.on_waited(time.monotonic() - began_at)

    @contextmanager
    def _failing_groups(self) -> Iterator[None]:
        """A broken connection to another node is a failure like that of a collective."""
        try:
            yield
        except ChannelBroken as error:
            if not self._driver.pool.is_aborted:
                self._driver.dispatcher.fail(f"the connection for a backup failed: {error}"[:200])
