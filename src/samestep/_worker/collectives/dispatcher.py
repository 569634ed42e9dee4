"""Issues collectives and waits for them, so that an abort never reaches the script as an error or a wrong result.

What an abort does to a collective depends on the mode that it was issued in:

LOGGED    Its inputs are kept. After a recovery every rank issues again all that it issued since the chosen point, so
          a rank that waits gets the true result. For set-up, the first steps, and everything after a commit.
DROPPABLE It returns at once with placeholder outputs, so that the call runs to its end and leaves DDP and FSDP clean.
          The call never commits, and is done again.
OFFLINE   It reaches no other rank. A replacement that has not joined yet gets recorded results, or placeholders.

An aborted NCCL kernel looks like success and leaves garbage. Its result is known to be valid only once the host has
waited for it and has then found the groups not aborted. That wait is made at once, unless the result is floating point
and inside a step: such a result reaches only the step's own tensors, and the commit waits for it.

Most collectives are DROPPABLE and succeed. They take a short path, `issue_directly`, which only notes that they are
open. Whatever else a failure needs is worked out from their arguments once it has happened.
"""

import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from types import FrameType
from typing import Any, Protocol

import torch

from samestep import _accelerator as accelerator
from samestep._compat.c10d import is_connection_error
from samestep._compat.internals import count_bytes
from samestep._compat.parallelism import is_syncing_only_counters
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import Point
from samestep._snapshots.device_reads import DeviceReads
from samestep._worker.collectives import nccl
from samestep._worker.collectives.link import Aborted, Link
from samestep._worker.collectives.log import CollectiveLog
from samestep._worker.collectives.ops import Op
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import GroupSpec
from samestep._worker.collectives.stopwatch import Stopwatch

SCRATCH_BYTES = 64 << 20
_POLL_S = 0.001
_ABANDONED = "samestep is replacing a rank, and can't resume a collective that was begun before an exception"
_MODEL_PACKAGES = ("torch.nn.modules", "torch.autograd", "torch.distributed.fsdp", "torch.distributed.pipelining")

OpHandler = Callable[[Op], None]


class Mode(Enum):
    LOGGED = auto()
    DROPPABLE = auto()
    OFFLINE = auto()


class Dropped(BaseException):
    """Unwinds a call that will be done again. Not an Exception, so that the script's handlers let it through."""


class OtherThreads(Protocol):
    """Takes the collectives that have no place in the order of the script's thread."""

    @property
    def is_in_whole_turn(self) -> bool: ...
    def issue(self, op: Op) -> None: ...
    def has(self, op: Op) -> bool: ...
    def wait(self, op: Op) -> None: ...
    def ask_peers(self, spec: GroupSpec, ask: Callable[[], None]) -> None: ...


class Dispatcher:
    """One for all groups of a worker, since a recovery must repeat their collectives in one order.

    `recover` blocks until the job goes on. `recorder` hears of each logged collective as it is issued.
    """

    def __init__(self, pool: CommunicatorPool, recover: Callable[[], None], recorder: OpHandler | None) -> None:
        self.pool = pool
        self.log = CollectiveLog()
        self.stopwatch = Stopwatch()
        self.mode = Mode.LOGGED
        self.owner = threading.current_thread()
        self._owner_id = threading.get_ident()
        self.threads: OtherThreads | None = None
        self.error = ""  # the latest since the last recovery
        self.issued_count = 0
        self.ticks = 0
        self.try_count = 0  # of marked calls that can be dropped, and of warm-up steps
        self.recover = recover
        self._recorder = recorder
        self._listener = recorder
        self.answer: OpHandler = Op.fill_placeholders  # in OFFLINE mode
        self._taps: list[OpHandler] = []
        self.drops_at_once = False
        self._first_error_ns = 0
        self._wait_count = 0
        self._blocking_op: Op | None = None
        self._open: dict[Op, None] = {}  # in the order of issue
        self._scratch: deque[Op] = deque()
        self._busy_streams: set[torch.Stream] = set()  # they may be waiting for a collective that the host is not
        self._ticks_at_last_look = -1

    def serve_other_threads(self, threads: OtherThreads) -> None:
        self.threads = threads

    # The mode.

    @property
    def needs_no_results(self) -> bool:
        """Whether the script's thread runs code only to get past it."""
        return self.mode is Mode.OFFLINE and self.answer is Op.fill_placeholders

    def bind_to_this_thread(self) -> None:
        self.owner = threading.current_thread()
        self._owner_id = threading.get_ident()

    def use_droppable_mode(self, drops_at_once: bool) -> None:
        """A protected function may write files with what it gets, so it is unwound before it sees a placeholder."""
        self.mode = Mode.DROPPABLE
        self.try_count += 1
        self.drops_at_once = drops_at_once

    def use_logged_mode(self, listener: OpHandler | None = None) -> None:
        """`listener` takes the recorder's place."""
        self.mode = Mode.LOGGED
        self.drops_at_once = False
        self._listener = listener or self._recorder

    def go_offline(self, answer: OpHandler) -> None:
        self.mode = Mode.OFFLINE
        self.answer = answer

    @contextmanager
    def offline(self, answer: OpHandler) -> Iterator[None]:
        mode_before = self.mode
        answer_before = self.answer
        self.try_count += 1
        self.go_offline(answer)
        try:
            yield
        finally:
            self.mode = mode_before
            self.answer = answer_before

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For collectives whose results no later code depends on. A replacement gets placeholders for them."""
        listener_before = self._listener
        answer_before = self.answer
        self._listener = None
        self.answer = Op.fill_placeholders
        try:
            yield
        finally:
            self._listener = listener_before
            self.answer = answer_before

    @contextmanager
    def tapped(self, tap: OpHandler) -> Iterator[None]:
        """`tap` sees each of this thread's collectives before it runs, in any mode."""
        self._taps.append(tap)
        try:
            yield
        finally:
            self._taps.pop()

    # Issuing and waiting.

    def issue_directly(self, op: Op) -> bool:
        """For a collective of a whole group from the set-up. Returns False, and does nothing, if it needs `issue`."""
        if self.mode is not Mode.DROPPABLE or self._taps:
            return False
        if threading.get_ident() != self._owner_id and self.is_in_other_thread():
            return False
        link = self.pool.ready_link(op)
        if link is None or (op.is_cuda and (torch.cuda.is_current_stream_capturing() or self._must_check(op))):
            return False
        self.ticks += 1
        self.issued_count += 1
        self._wait_count += 1
        try:
            if op.is_nccl:
                self._begin_nccl(op)
            op.run_directly(link)
        except RuntimeError as error:
            if not self.is_link_failure(error):
                raise
        finally:
            if op.is_nccl:
                self.stopwatch.resume()
            self._wait_count -= 1
        self._open[op] = None
        return True

    def issue(self, op: Op) -> None:
        is_foreign = self.is_in_other_thread()
        self.ticks += 1
        self.issued_count += not is_foreign
        for tap in () if is_foreign else self._taps:
            tap(op)
        if op.is_cuda and torch.cuda.is_current_stream_capturing():
            raise SamestepError(
                "a collective is being captured in a CUDA graph, which would keep using a group that a recovery "
                "replaces; keep collectives outside the graph"
            )
        if is_foreign and self.threads:
            self.threads.issue(op)
            return
        if op.is_nccl:
            peer = op.peer if op.spec.identity else None  # a group that was made offline has no name for a pair yet
            op.send_through(self.pool.nccl_carrier(op.spec, op.device, peer))
        if self.mode is Mode.OFFLINE:
            self.answer(op)
            op.finish()
            return
        if self.mode is Mode.LOGGED:
            op.mark_logged()
            if self._listener:
                self._listener(op)
            self.log.append(op)
        elif self._must_check(op):
            op.prepare_undo()
        self._open[op] = None
        try:
            self._start(op)
        except BaseException:
            del self._open[op]
            self.log.remove_if_last(op)
            raise

    def ask_peers(self, spec: GroupSpec, ask: Callable[[], None]) -> None:
        """For what must be known before a collective can be issued. `ask` raises Aborted after a failure."""
        if self.threads and self.is_in_other_thread():
            return self.threads.ask_peers(spec, ask)
        while self.mode is not Mode.OFFLINE:
            try:
                with self.waiting():
                    return ask()
            except Aborted:
                if self.mode is Mode.DROPPABLE:
                    return
            self.recover()

    def _must_check(self, op: Op) -> bool:
        """Whether the host must know that an NCCL result is valid before the script gets it."""
        if op.is_direct or not (op.is_nccl and op.outputs):
            return False
        if op.is_logged or self.drops_at_once or nccl.checks_every_result():
            return True
        # A wrong index or size is a device-side assert, which no process survives. FSDP gathers weights as bytes.
        kinds = {output.dtype for output in op.outputs if not (output.is_floating_point() or output.is_complex())}
        if not kinds or (kinds == {torch.uint8} and _is_called_from("torch.distributed.fsdp")):
            return False
        return not (op.name == "broadcast" and is_syncing_only_counters())

    def _begin_nccl(self, op: Op) -> None:
        self.stopwatch.pause(op)  # a synchronous collective runs on the caller's stream
        self._busy_streams.add(torch.accelerator.current_stream(op.device))

    def _start(self, op: Op) -> None:
        self._wait_count += 1
        if op.is_nccl:
            self._begin_nccl(op)
        try:
            op.run(self.pool.link_for(op))
        except Aborted:
            pass
        except RuntimeError as error:
            if not self.is_link_failure(error):
                raise  # a wrong argument, say: the script's to see
        finally:
            self.stopwatch.resume()
            self._wait_count -= 1

    def _succeeds(self, op: Op, on_host: bool) -> bool:
        """Waits for a collective. On NCCL only `on_host` waits long enough to know."""
        self._wait_count += 1
        self.stopwatch.pause(op)
        self._blocking_op = op
        try:
            op.wait_native()
            if op.is_nccl and op.is_valid:
                if on_host:
                    self._busy_streams.discard(await_stream(op))
                else:
                    self._busy_streams.add(torch.accelerator.current_stream(op.device))
                if self.pool.is_aborted:
                    op.invalidate()
        except RuntimeError as error:
            op.invalidate()
            if not self.is_link_failure(error):
                raise
        finally:
            self._blocking_op = None
            self.stopwatch.resume()
            self._wait_count -= 1
            self.ticks += 1
        return op.is_valid

    def await_idle_network(self) -> None:
        """For the backup thread: a collective that holds up the script has the links to itself.

        A pipeline stage waits on an idle link. With NCCL, the host does not know what the GPU waits for.
        """
        while (op := self._blocking_op) and not (op.is_p2p or op.is_nccl or self.pool.is_aborted):
            time.sleep(_POLL_S)

    def wait(self, op: Op) -> None:
        if op.is_done:
            return
        if op.is_direct and not self.stopwatch.is_running:
            self._blocking_op = op
            try:
                if op.finishes_soon():
                    self.ticks += 1
                    self._open.pop(op, None)
                    return
            finally:
                self._blocking_op = None
        if op not in self._open and self.threads and self.threads.has(op):
            self.threads.wait(op)
            return
        if op not in self._open:
            _wait_unprotected(op)
            return
        must_check = self._must_check(op)
        try:
            while not self._succeeds(op, on_host=must_check):
                if op.is_logged:
                    self.recover()
                    continue
                if must_check:
                    op.undo()
                op.fill_placeholders()
                if self.drops_at_once and not is_inside_model():
                    raise Dropped
                break
            op.announce_result()
        finally:
            op.finish()
            self._open.pop(op, None)

    def completes_by(self, op: Op, deadline: float) -> bool:
        """False if the deadline passes first. An abort counts as completion, since `wait` then deals with it."""
        self._make_pollable(op)
        with self.waiting():
            self.stopwatch.pause(op)
            while not (is_over := self.pool.is_aborted or op.has_completed()) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            self.stopwatch.resume()
        return is_over

    def _make_pollable(self, op: Op) -> None:
        op.make_pollable()

    def future(self, op: Op, outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
        is_unchecked = op in self._open and not (op.is_p2p or self._must_check(op))
        if (
            op.is_done
            or op.is_logged
            or self.is_in_other_thread()
            or len(op.works) != 1
            or (op.is_nccl and not is_unchecked)
        ):
            self.wait(op)  # a recovery needs a thread that it can block
            return finished_future(outputs)
        self.stopwatch.hand_off(op)
        native = op.native_future()
        if op not in self._open or op.is_nccl:
            return native  # NCCL's never fails: an abort completes it
        return self._shielded(native, op.link, outputs)

    def _shielded(
        self, native: torch.futures.Future[Any], link: Link, outputs: list[torch.Tensor]
    ) -> torch.futures.Future[Any]:
        """A future that follows `native`, but that an abort completes without an error."""
        ours = _new_future(outputs)
        once = threading.Lock()

        def complete(future: "torch.futures.Future[Any] | None" = None) -> None:
            if not once.acquire(blocking=False):
                return
            link.cancel_callback(once)
            self.ticks += 1
            try:
                ours.set_result(future.value() if future else outputs)
            except RuntimeError as error:
                if self.is_link_failure(error):
                    ours.set_result(outputs)
                else:
                    ours.set_exception(error)

        link.call_when_quiet(once, complete)
        native.add_done_callback(complete)
        return ours

    def sum_over_ranks(self, spec: GroupSpec, numbers: Sequence[int]) -> Sequence[int] | None:
        """Over a group with no backend. Returns None if the groups were aborted first."""
        self._wait_count += 1
        try:
            tree = self.pool.connected(spec).tree
            return tree.sum(numbers) if tree else None
        except (Aborted, OSError, RuntimeError) as error:
            if not self.pool.is_aborted:
                self.fail(f"the vote failed: {error}")
            return None
        finally:
            self._wait_count -= 1
            self.ticks += 1

    def wait_for_all(self) -> None:
        self.drops_at_once = False
        for op in list(self._open):
            self.wait(op)
        self._wait_for_scratch()

    def _wait_for_scratch(self) -> None:
        while self._scratch:
            self._succeeds(self._scratch.popleft(), on_host=True)

    def abandon_open(self) -> None:
        """After an exception: peers may never join what the call had begun, and a replacement would not repeat it."""
        self._open.clear()
        self.log.clear()

    @contextmanager
    def reading_results(self) -> Iterator[DeviceReads]:
        """A batch of reads that follows every collective issued so far, and whose one wait is for those too.

        Only after the block does `is_aborted` say whether their results, and so what was read, can be trusted.
        """
        self.wait_for_all()
        reads = DeviceReads(self.waiting)
        if accelerator.is_in_use():
            # Each NCCL kernel has now either run on a busy stream, or been waited for by one.
            stream = accelerator.current_stream()
            for busy in self._busy_streams - {stream}:
                stream.wait_stream(busy)
            reads.include(stream)
        yield reads
        reads.wait()
        self._busy_streams.clear()

    def await_device(self) -> None:
        """After a failure: waits until no kernel on any stream writes to a tensor."""
        self._wait_count += 1
        try:
            accelerator.synchronize()
            self._busy_streams.clear()
        finally:
            self._wait_count -= 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for another process, so that this rank is not taken for stuck."""
        self._wait_count += 1
        try:
            yield
        finally:
            self._wait_count -= 1

    def is_waiting(self) -> bool:
        """Whether this rank waits for others. Called from the control thread, which must never block."""
        is_stalled = self.ticks == self._ticks_at_last_look
        self._ticks_at_last_look = self.ticks
        if self._wait_count or self._blocking_op:
            return True
        try:
            # NCCL's Work can't be asked: that holds the GIL, and needs a lock that an abort holds.
            may_query = is_stalled and not self.pool.is_aborted
            if may_query and not all(stream.query() for stream in self._busy_streams.copy()):
                return True
            return not all(op.has_completed() for op in list(self._open) if op.has_future and not op.is_nccl)
        except RuntimeError:
            return False

    # A failure, and the recovery from it.

    @property
    def failed_ns(self) -> int:
        """The monotonic time of the first error since the last recovery, or now."""
        return self._first_error_ns if self.error else time.monotonic_ns()

    def fail(self, error: str) -> None:
        self._first_error_ns = self.failed_ns
        self.error = error
        self.pool.abort()

    def clear_error(self) -> None:
        self.error = ""

    def is_link_failure(self, error: RuntimeError) -> bool:
        """If so, the groups are aborted."""
        if not self.pool.is_aborted and is_connection_error(error):
            first_line = str(error).partition("\n")[0]
            self.fail(re.sub(r"^\[.*?\] ", "", first_line)[:200])
        return self.pool.is_aborted

    def drain(self) -> None:
        """After an abort: makes sure that no backend still writes to a tensor."""
        for op in list(self._open):
            if op.is_logged:
                self._succeeds(op, on_host=True)
                op.invalidate()  # even if it got through, it is issued again with the rest
        self._wait_for_scratch()

    def repeat_from(self, point: Point) -> None:
        """Issues the log again. What has already finished here runs on scratch tensors, for the peers' sake."""
        scratch_bytes = 0
        for op in self.log.since(point):
            if self.pool.is_aborted:
                return
            if not op.is_done:
                op.restore_inputs()
                self._start(op)
                continue
            copy = op.on_scratch_tensors()
            self._start(copy)
            self._scratch.append(copy)
            scratch_bytes += count_bytes(copy.outputs + copy.inputs)
            # Its peer may have yet to issue the other half of a send or a receive, so those are left open.
            if scratch_bytes > SCRATCH_BYTES and not copy.is_p2p:
                for waited in [queued for queued in self._scratch if not queued.is_p2p]:
                    self._scratch.remove(waited)
                    self._succeeds(waited, on_host=True)
                scratch_bytes = 0

    def is_in_other_thread(self) -> bool:
        thread = threading.current_thread()
        # Autograd's and the backends' threads are not Python's, and work on behalf of the owner.
        return thread is not self.owner and not isinstance(thread, threading._DummyThread)


def _new_future(outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
    devices: Any = list({tensor.device for tensor in outputs if tensor.is_cuda})
    return torch.futures.Future(devices=devices)


def finished_future(outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
    future = _new_future(outputs)
    future.set_result(outputs)
    return future


def _wait_unprotected(op: Op) -> None:
    op.wait_native()
    op.finish()
    if op.is_nccl:
        await_stream(op)
        if op.link.aborted.is_set():
            raise RuntimeError(_ABANDONED)


def await_stream(op: Op) -> torch.Stream:
    stream = torch.accelerator.current_stream(op.device)
    accelerator.await_stream(stream)
    return stream


def is_inside_model() -> bool:
    return isinstance(threading.current_thread(), threading._DummyThread) or _is_called_from(*_MODEL_PACKAGES)


def _is_called_from(*packages: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith(packages):
            return True
        frame = frame.f_back
    return False
