"""The two runs of a drill."""

import ctypes
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from samestep._coordinator.client import ask
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._rundir.run_directory import RunDirectory
from samestep._tools.drill.plan import Fault

_POLL_S = 0.05
_PR_SET_PDEATHSIG = 1
_READ_BYTES = 8192


class Run:
    def __init__(
        self, command: list[str], folder: Path, variables: dict[str, str], on_poll: Callable[[], None]
    ) -> None:
        self._folder, self._on_poll = folder, on_poll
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

    def pause(self) -> bool:
        """Returns whether it still runs."""
        self._on_poll()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_S)
        return self._process.returncode is None

    def wait(self) -> int:
        while self.pause():
            pass
        return self._process.returncode

    def last_lines(self, count: int) -> list[str]:
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _READ_BYTES))
            return log.read().decode(errors="replace").splitlines()[-count:]

    def digests(self) -> dict[str, dict[str, str | int]]:
        return {path.stem: json.loads(path.read_text()) for path in sorted(self._folder.glob("rank*.json"))}


class Injector:
    """Places each fault with a gate, so that even a script that would be over in a second meets them all."""

    def __init__(self, run: Run, directory: RunDirectory, faults: list[Fault], last_step: int, spares: int) -> None:
        self._run, self._directory, self._faults, self._spares = run, directory, faults, spares
        self._last_step, self._step_s = last_step, 0.0
        self.status: m.Status | None = None

    def refresh(self) -> None:
        answer = ask(self._directory, m.AskStatus())
        self.status = answer if isinstance(answer, m.Status) else self.status

    def inject_all(self) -> None:
        for index, fault in enumerate(self._faults):
            next_gate = self._faults[index + 1].step if index + 1 < len(self._faults) else None
            if not self._inject(fault, next_gate):
                break
        ask(self._directory, m.HoldAtStep(None))

    def _await(self, condition: Callable[[m.Status], bool]) -> m.Status | None:
        while self._run.pause():
            self.refresh()
            if self.status and self.status.state == "running" and condition(self.status):
                return self.status
        return None

    def _inject(self, fault: Fault, next_gate: int | None) -> bool:
        began, first_step = time.monotonic(), self.status.step if self.status else None
        status = self._await(lambda now: now.step >= fault.step)
        if status and first_step is not None and status.step > first_step:
            self._step_s = (time.monotonic() - began) / (status.step - first_step)
        status = status and self._await(lambda now: sum(spare.ready for spare in now.spares) >= self._spares)
        if status is None:
            return False
        pid = status.ranks[fault.rank].pid
        if pid is None:
            raise SamestepError(f"rank {fault.rank} has no worker to strike")
        if fault.kind == "move":
            outcome = ask(self._directory, m.AskMove(fault.rank))
            if isinstance(outcome, m.Outcome) and not outcome.ok:
                return False
        else:
            if self._step_s and fault.step + 1 < self._last_step:  # or the job might finish before the fault lands
                ask(self._directory, m.HoldAtStep(fault.step + 1))
                time.sleep(fault.fraction * self._step_s)
            os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        ask(self._directory, m.HoldAtStep(self._last_step - 1 if next_gate is None else next_gate))
        return self._await(lambda now: now.incidents > status.incidents) is not None
