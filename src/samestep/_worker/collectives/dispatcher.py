"""What becomes of a collective when the groups are cut. That depends on the mode that it was issued in.

LOGGED    Its inputs are kept. After a recovery every rank issues again all that it issued since the chosen point, so
          a rank that waits gets the true result. For set-up, the first steps, and everything after a commit.
DROPPABLE It returns at once with made-up outputs, so that the call runs out and leaves DDP and FSDP clean. The call
          never commits, and is done again.
ALONE     A replacement that has not joined yet gets what the lost rank got, or made-up outputs.

An aborted NCCL kernel looks like success and leaves garbage. Its result is known to be valid only once the host has
waited for it and has then found the groups uncut. That wait is made at once, unless the result is floating point and
inside a step: such a result can reach nothing but the step's own tensors, and the commit waits for the whole device.
"""

import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from samestep import _accelerator as accelerator
from samestep._protocol.errors import SamestepError
from samestep._protocol.points import START, Point
from samestep._worker.collectives import nccl
from samestep._worker.collectives.ops import Op, count_bytes
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import Cut, GroupSpec, Link
from samestep._worker.collectives.stopwatch import Stopwatch

LOG_BYTES = 1 << 30
LOG_ENTRIES = 100_000
SCRATCH_BYTES = 64 << 20
_LINK_ERROR = re.compile(
    r"gloo/transport|[Cc]onnection|[Ss]ocket|[Tt]imed out|Broken pipe|[Aa]bort"
    r"|NCCL (error|communicator|timeout|could not connect)"
)
_LOST_IN_A_THREAD = "samestep is replacing a rank, and can't resume a collective of this thread"
_MID_MODEL = ("torch.nn.modules", "torch.autograd", "torch.distributed.fsdp", "torch.distributed.pipelining")


class Mode(Enum):
    LOGGED = auto()
    DROPPABLE = auto()
    ALONE = auto()


class Dropped(BaseException):
    """Unwinds a call that will be done again. Not an Exception, so that the script's handlers let it through."""


class Dispatcher:
    def __init__(self, pool: CommunicatorPool, mode: Mode, recover: Callable[[], None]) -> None:
        self.pool = pool
        self.mode = mode
        self.owner = threading.current_thread()
        self.listener: Callable[[Op], None] | None = None  # hears of each logged collective as it is issued
        self.answer: Callable[[Op], None] = Op.fake  # in ALONE mode
        self.drop_at_once = False  # in a protected function, which may write files with what it gets
        self.inputs_stand_still = False  # so the log can refer to them instead of copying
        self._error, self._failed_ns = "", 0
        self.issued = 0
        self.ticks = 0
        self.waits = 0
        self.stopwatch = Stopwatch()
        self._recover = recover
        self._log: list[Op] = []
        self._log_bytes = 0
        self._sections: dict[Point, int] = {START: 0}
        self._open: dict[Op, None] = {}
        self._scratch: deque[Op] = deque()
        self._busy_streams: set[torch.Stream] = set()  # they may be waiting for a collective that the host is not
        self._ticks_at_last_look = -1

    @property
    def error(self) -> str:
        return self._error

    @error.setter
    def error(self, text: str) -> None:
        self._failed_ns, self._error = self.failed_ns, text

    @property
    def failed_ns(self) -> int:
        """The monotonic time of the first error since the last recovery, or now."""
        return self._failed_ns if self._error else time.monotonic_ns()

    def issue(self, op: Op) -> None:
        self.ticks += 1
        self.issued += not self._is_foreign_thread()
        if op.is_cuda and torch.cuda.is_current_stream_capturing():
            raise SamestepError(
                "a collective is being captured in a CUDA graph, which would keep using a group that a recovery "
                "replaces; keep collectives outside the graph"
            )
        if op.is_nccl:
            op.carrier = self.pool.nccl_spec(op.spec, op.device, op.peer)
        if self.mode is Mode.ALONE:
            self.answer(op)
            op.done = True
            return
        if self._is_foreign_thread():
            # An asynchronous save, say. It has no place in the order of collectives, so a failure is its own.
            try:
                op.run(self._link_for(op))
            except Cut:
                raise RuntimeError(_LOST_IN_A_THREAD) from None
            return
        if self.mode is Mode.LOGGED:
            self._keep(op)
        elif self._must_check(op):
            op.prepare_undo()
        self._open[op] = None
        try:
            self.start(op)
        except BaseException:
            del self._open[op]
            if self._log and self._log[-1] is op:
                self._log.pop()
            raise

    def _link_for(self, op: Op) -> Link:
        return self.pool.connected_by_nccl(op.carrier) if op.is_nccl else self.pool.connected(op.spec)

    def _must_check(self, op: Op) -> bool:
        """Whether the host must know that an NCCL result is valid before the script gets it."""
        if not (op.is_nccl and op.outputs):
            return False
        if op.is_logged or self.drop_at_once or nccl.checks_every_result():
            return True
        # A wrong index or size is a device-side assert, which no process survives. FSDP gathers weights as bytes.
        kinds = {output.dtype for output in op.outputs if not output.is_floating_point()}
        return bool(kinds) and not (kinds == {torch.uint8} and _is_called_from("torch.distributed.fsdp"))

    def start(self, op: Op) -> None:
        self.waits += 1
        if op.is_nccl:
            self.stopwatch.pause(op)  # a synchronous collective runs on the caller's stream
            self._busy_streams.add(torch.accelerator.current_stream(op.device))
        try:
            op.run(self._link_for(op))
        except Cut:
            pass
        except RuntimeError as error:
            self._blame_link_or_raise(error)
        finally:
            self.stopwatch.resume()
            self.waits -= 1

    def succeeds(self, op: Op, on_host: bool) -> bool:
        """Waits for a collective. On NCCL only `on_host` waits long enough to know."""
        self.waits += 1
        self.stopwatch.pause(op)
        try:
            op.wait_native()
            if op.is_nccl and op.issued:
                if on_host:
                    self._busy_streams.discard(_await_stream(op))
                else:
                    self._busy_streams.add(torch.accelerator.current_stream(op.device))
                op.issued = not self.pool.is_cut
        except RuntimeError as error:
            op.issued = False
            self._blame_link_or_raise(error)
        finally:
            self.stopwatch.resume()
            self.waits -= 1
            self.ticks += 1
        return op.issued

    def add_up(self, spec: GroupSpec, numbers: Sequence[int]) -> Sequence[int] | None:
        """Over a lane with no backend. Returns None if the groups were cut first."""
        self.waits += 1
        try:
            tree = self.pool.connected(spec).tree
            return tree.add_up(numbers) if tree else None
        except (Cut, OSError, RuntimeError) as error:
            if not self.pool.is_cut:
                self.error = f"the vote failed: {error}"
            self.pool.cut()
            return None
        finally:
            self.waits -= 1
            self.ticks += 1

    def wait(self, op: Op) -> None:
        if op.done:
            return
        if op not in self._open:
            self._wait_outside_log(op)
            return
        must_check = self._must_check(op)
        try:
            while not self.succeeds(op, on_host=must_check):
                if not op.is_logged:
                    if must_check:
                        op.undo()
                    op.fake()
                    if self.drop_at_once and not is_inside_model():
                        raise Dropped
                    break
                self._recover()
            if op.on_done:
                op.on_done(op)
        finally:
            op.done = True
            self._open.pop(op, None)
            if op.is_logged:
                op.let_go()

    def _wait_outside_log(self, op: Op) -> None:
        op.wait_native()
        op.done = True
        if op.is_nccl:
            _await_stream(op)
            if op.link.abandoned.is_set():
                raise RuntimeError(_LOST_IN_A_THREAD)

    def future(self, op: Op, outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
        devices: Any = list({tensor.device for tensor in outputs if tensor.is_cuda})
        is_unchecked = op in self._open and not (op.is_p2p or self._must_check(op))
        if op.done or op.is_logged or len(op.works) != 1 or (op.is_nccl and not is_unchecked):
            self.wait(op)  # a recovery needs a thread that it can block
            ready: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            ready.set_result(outputs)
            return ready
        op.has_future = True
        self.stopwatch.hand_off(op)
        native: torch.futures.Future[Any] = op.works[0].get_future()
        if op not in self._open or op.is_nccl:
            return native  # NCCL's never fails: an abort completes it
        ours: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        link, once = op.link, threading.Lock()

        def complete(future: torch.futures.Future[Any] | None = None) -> None:
            if not once.acquire(blocking=False):
                return
            link.on_rest.pop(once, None)
            self.ticks += 1
            try:
                ours.set_result(future.value() if future else outputs)
            except RuntimeError as error:
                if self._is_link_failure(error):
                    ours.set_result(outputs)
                else:
                    ours.set_exception(error)

        link.on_rest[once] = complete
        native.add_done_callback(complete)
        if link.at_rest.is_set():
            complete()
        return ours

    def settle(self) -> None:
        """Waits for every collective that is still open."""
        self.drop_at_once = False
        for op in list(self._open):
            self.wait(op)
        while self._scratch:
            self.succeeds(self._scratch.popleft(), on_host=True)

    def abandon_open(self) -> None:
        """After an exception: peers may never join what the call had begun."""
        self._open.clear()

    def await_device(self) -> None:
        """Only after this does `is_cut` say whether all went well, and do tensors stand still for other streams."""
        self.waits += 1
        try:
            accelerator.synchronize()
            self._busy_streams.clear()
        finally:
            self.waits -= 1

    def is_waiting(self) -> bool:
        """Whether this rank waits for others. Called from the heartbeat's thread, which must never block."""
        is_stalled = self.ticks == self._ticks_at_last_look
        self._ticks_at_last_look = self.ticks
        if self.waits:
            return True
        try:
            # NCCL's Work can't be asked: that holds the GIL, and needs a lock that an abort holds.
            if is_stalled and not self.pool.is_cut and not all(stream.query() for stream in self._busy_streams.copy()):
                return True
            with_futures = [op for op in list(self._open) if op.has_future and not op.is_nccl]
            return any(not work.is_completed() for op in with_futures for work in op.works)
        except RuntimeError:
            return False

    # The log.

    def reach(self, point: Point) -> None:
        self._sections[point] = len(self._log)

    def is_quiet_since(self, point: Point) -> bool:
        return self._sections.get(point) == len(self._log)

    def forget(self) -> None:
        self._log, self._log_bytes, self._sections = [], 0, {}

    def repeats_from(self) -> Point | None:
        return min(self._sections, default=None)

    def _keep(self, op: Op) -> None:
        op.is_logged = True
        if self.listener:
            self.listener(op)
        if op.needs_inputs_saved() and self._sections:
            if self.inputs_stand_still:
                op.saved_inputs = op.inputs
            elif (self._log_bytes + count_bytes(op.inputs)) <= LOG_BYTES:
                self._log_bytes += count_bytes(op.inputs)
                op.saved_inputs = [tensor.detach().to("cpu", copy=True) for tensor in op.inputs]
            else:
                self.forget()
        if len(self._log) >= LOG_ENTRIES:
            self.forget()
        if self._sections:
            self._log.append(op)

    def drain(self) -> None:
        """After a cut: makes sure that no backend still writes to a tensor."""
        for op in list(self._open):
            if not op.is_logged:
                continue
            self.succeeds(op, on_host=True)
            op.issued = False  # even if it got through, it is issued again with the rest
        while self._scratch:
            self.succeeds(self._scratch.popleft(), on_host=True)

    def repeat(self, point: Point) -> None:
        scratch_bytes = 0
        for op in self._log[self._sections[point] :]:
            if self.pool.is_cut:
                return
            if not op.done:
                op.restore_inputs()
                self.start(op)
                continue
            replica = op.replica()
            self.start(replica)
            self._scratch.append(replica)
            scratch_bytes += count_bytes(replica.outputs + replica.inputs)
            # Its peer may have yet to issue the other half of a send or a receive, so those are left open.
            if scratch_bytes > SCRATCH_BYTES and not replica.is_p2p:
                for waited in [queued for queued in self._scratch if not queued.is_p2p]:
                    self._scratch.remove(waited)
                    self.succeeds(waited, on_host=True)
                scratch_bytes = 0

    def _blame_link_or_raise(self, error: RuntimeError) -> None:
        if not self._is_link_failure(error):
            raise error  # a wrong argument, say: the script's to see

    def _is_link_failure(self, error: RuntimeError) -> bool:
        if not self.pool.is_cut:
            if not _LINK_ERROR.search(str(error)):
                return False
            self.error = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0])[:200]
        self.pool.cut()
        return True

    def _is_foreign_thread(self) -> bool:
        thread = threading.current_thread()
        # Autograd's and the backends' threads are not Python's, and work on behalf of the owner.
        return thread is not self.owner and not isinstance(thread, threading._DummyThread)


def _await_stream(op: Op) -> torch.Stream:
    stream = torch.accelerator.current_stream(op.device)
    stream.record_event().synchronize()  # the stream's own synchronize() keeps the GIL, and so keeps off the abort
    return stream


def is_inside_model() -> bool:
    return isinstance(threading.current_thread(), threading._DummyThread) or _is_called_from(*_MID_MODEL)


def _is_called_from(*packages: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith(packages):
            return True
        frame = frame.f_back
    return False
