"""A worker's part in `samestep drill`: it notes what each step leaves, and dies at the moment that the drill chose."""

import atexit
import inspect
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType

import msgspec

from samestep._protocol import drill
from samestep._protocol.drill import FaultMoment, Strike
from samestep._snapshots import digests
from samestep._snapshots.device_reads import DeviceReads
from samestep._worker.machine.machine import WorkerMachine
from samestep._worker.machine.progress import RankProgress
from samestep._worker.marked import Marked
from samestep._worker.state.registry import Registry
from samestep._worker.state.sources import Source

_DIGEST_MASK = (1 << 8 * drill.DIGEST_BYTES) - 1


class DrillProbe:
    """`machine` is None in the plain run. Each step's digests cost one read of the state, where that lies."""

    def __init__(self, folder: Path, registry: Registry, progress: RankProgress, machine: WorkerMachine | None) -> None:
        self._rank = int(os.environ.get("RANK", 0))
        self._folder = folder
        self._strike_path = folder / drill.strike_name(self._rank)
        self._registry = registry
        self._progress = progress
        self._machine = machine
        self._pid = os.getpid()
        self._names: list[str] = []
        self._is_in_call = False
        self._returned_at = time.monotonic()
        self._first_step = 0
        atexit.register(self._write_result)

    @property
    def _steps_done(self) -> int:
        return self._progress.counters.steps_done

    @property
    def _is_training(self) -> bool:
        is_offline = self._machine and (self._machine.is_catching_up or self._machine.is_warming_up)
        return not is_offline and os.getpid() == self._pid

    def on_first_step(self, step: int) -> None:
        self._first_step = step

    def on_loop_begun(self) -> None:
        if not self._is_in_call:
            self._write(drill.LoopBegun(self._steps_done))

    @contextmanager
    def watching(self, marked: Marked) -> Iterator[None]:
        if self._is_in_call:
            yield
            return
        began_at = time.monotonic()
        self._strike_in_call(marked)
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False
        if self._is_training and marked.counts_as_step:
            self._write(drill.StepDone(self._steps_done, self._digest_tensors(), began_at - self._returned_at))
        elif self._is_training and not marked.is_step:
            self._write(drill.Evaluated(self._steps_done, time.monotonic() - began_at))
        strike = self._due_strike()
        if strike and strike.moment == FaultMoment.LOADING:
            self._die_after(Source.take.__code__, strike.delay_s)
        self._returned_at = time.monotonic()

    # The trace.

    def _digest_tensors(self) -> bytes:
        registry = self._registry
        if self._machine is None and (self._steps_done - self._first_step).bit_count() == 1:
            registry.scan()  # as a protected run does
        named = {entry.name: entry.tensor for entry in registry.entries(registry.units.values())} | registry.buffers()
        if list(named) != self._names:
            self._names = list(named)
            self._write(drill.TensorNames(self._names))
        reads = DeviceReads()
        pending = [digests.digest_later([tensor], reads) for tensor in named.values()]
        return b"".join((digest() & _DIGEST_MASK).to_bytes(drill.DIGEST_BYTES) for digest in pending)

    def _write(self, line: drill.TraceLine) -> None:
        with (self._folder / drill.trace_name(self._rank)).open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(line))  # apart from a line that a kill has torn

    def _write_result(self) -> None:
        if os.getpid() == self._pid:
            digest = self._registry.final_digest()
            result = {"digest": digest, "first_step": self._first_step, "steps": self._steps_done}
            (self._folder / f"rank{self._rank}.json").write_text(json.dumps(result))

    # The faults.

    def _due_strike(self) -> Strike | None:
        if not (self._machine and self._is_training and self._strike_path.exists()):
            return None
        strike = msgspec.json.decode(self._strike_path.read_bytes(), type=Strike)
        return strike if self._steps_done > strike.after_step else None

    def _strike_in_call(self, marked: Marked) -> None:
        strike = self._due_strike()
        if strike is None:
            return
        if marked.is_step and (strike.moment == FaultMoment.LOADING or self._steps_done >= strike.last_step):
            self._die()
        if not marked.is_step and strike.moment == FaultMoment.EVALUATION:
            self._die_after(getattr(inspect.unwrap(marked.body), "__code__", None), strike.delay_s)

    def _die_after(self, code: CodeType | None, delay_s: float) -> None:
        """That long after the next call of this code has begun, or as it returns. A timer's thread could be late."""
        entered: FrameType | None = None
        due_at = float("inf") if code else time.monotonic() + delay_s

        def on_event(frame: FrameType, event: str, _argument: object) -> None:
            nonlocal entered, due_at
            if entered is None and frame.f_code is code:
                entered = frame
                due_at = time.monotonic() + delay_s
            if time.monotonic() >= due_at or (frame is entered and event == "return"):
                self._die()

        sys.setprofile(on_event)

    def _die(self) -> None:
        if os.getpid() == self._pid:  # and not in a loader's worker that was forked meanwhile
            self._strike_path.unlink()
            os.kill(self._pid, signal.SIGKILL)
