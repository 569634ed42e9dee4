"""The runs of a drill."""

import ctypes
import json
import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec

from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.drill import FaultMoment, Strike, strike_name
from samestep._protocol.errors import SamestepError
from samestep._rundir.run_directory import RunDirectory, write_atomically
from samestep._tools.drill.plan import PlannedFault

_log = logging.getLogger(__name__)

_POLL_S = 0.05
_PR_SET_PDEATHSIG = 1
_READ_BYTES = 8192


class ScriptRun:
    """A launcher process whose output goes to a file. It gets SIGTERM when the drill ends, even if that is killed."""

    def __init__(
        self, command: list[str], folder: Path, variables: dict[str, str], on_poll: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._on_poll = on_poll
        self.log = folder / "output.log"
        folder.mkdir(parents=True)
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | variables | {"SAMESTEP_DIGESTS": str(folder.absolute())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._process.terminate()
        self._process.wait()

    def poll(self) -> bool:
        """Waits a moment, and returns whether the process still runs."""
        self._on_poll()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_S)
        return self._process.returncode is None

    def wait(self) -> int:
        while self.poll():
            pass
        return self._process.returncode

    def last_lines(self, count: int) -> list[str]:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _READ_BYTES))
            return log.read().decode(errors="replace").splitlines()[-count:]

    def order_strike(self, rank: int, strike: Strike) -> None:
        write_atomically(self._folder / strike_name(rank), msgspec.json.encode(strike))

    def digests(self) -> dict[str, dict[str, str | int]]:
        return {path.stem: json.loads(path.read_text()) for path in sorted(self._folder.glob("rank*.json"))}


class FaultInjector:
    """Holds the job at each fault's step, so that even a script that would end in a second meets them all."""

    def __init__(
        self, run: ScriptRun, directory: RunDirectory, faults: list[PlannedFault], last_step: int, spares: int
    ) -> None:
        self._run = run
        self._directory = directory
        self._faults = faults
        self._spares = spares
        self._last_step = last_step
        self._step_s = 0.0
        self.status: m.Status | None = None

    def refresh(self) -> None:
        answer = ask(self._directory, m.AskStatus())
        self.status = answer if isinstance(answer, m.Status) else self.status

    def inject_all(self) -> None:
        next_gates = [fault.step for fault in self._faults[1:]] + [self._last_step - 1]
        for fault, next_gate in zip(self._faults, next_gates, strict=True):
            if not self._inject(fault, next_gate):
                break
        ask(self._directory, m.HoldAtStep(None))

    def _await(self, condition: Callable[[m.Status], bool]) -> m.Status | None:
        while self._run.poll():
            self.refresh()
            if self.status and self.status.state == "running" and condition(self.status):
                return self.status
        return None

    def _inject(self, fault: PlannedFault, next_gate: int) -> bool:
        began = time.monotonic()
        first_step = self.status.step if self.status else None
        status = self._await(lambda now: now.step >= fault.step)
        if status and first_step is not None and status.step > first_step:
            self._step_s = (time.monotonic() - began) / (status.step - first_step)
        status = self._await(lambda now: sum(spare.ready for spare in now.spares) >= self._spares)
        if status is None:
            return False
        pid = status.ranks[fault.rank].pid
        if pid is None:
            raise SamestepError(f"rank {fault.rank} has no worker to inject a fault into")
        _log.info("injecting %s into pid %d", fault, pid)
        if fault.kind == "move":
            outcome = ask(self._directory, m.AskMove(fault.rank))
            if isinstance(outcome, m.Outcome) and not outcome.ok:
                return False
        elif fault.moment != FaultMoment.STEP:
            next_gate = max(next_gate, fault.step + 1)
            strike = Strike(fault.moment, fault.step, fault.fraction * fault.moment_s, next_gate)
            self._run.order_strike(fault.rank, strike)
        else:
            if self._step_s and fault.step + 1 < self._last_step:  # or the job might finish before the fault lands
                ask(self._directory, m.HoldAtStep(fault.step + 1))
                time.sleep(fault.fraction * self._step_s)
            os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        ask(self._directory, m.HoldAtStep(next_gate))
        return self._await(lambda now: now.incidents > status.incidents) is not None
