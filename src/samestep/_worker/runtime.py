"""What `samestep run` has set up in this process."""

import os
import random
import signal
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from importlib import import_module
from itertools import filterfalse
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import msgspec

from samestep._compat import probe
from samestep._compat.process import bind_to_numa_node
from samestep._import_hooks import after_import, is_installed, mentions_samestep, mentions_trainer
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._worker import first_uses, spare
from samestep._worker.console import Console
from samestep._worker.control import Control, flush_files
from samestep._worker.files.guard import FileGuard
from samestep._worker.files.overlay import Overlay, SetupMarks
from samestep._worker.kept import KeptValues

if TYPE_CHECKING:
    from samestep._worker.driver import Driver

_SETUP_MARKS = "set-up marks"  # checkpoints store it
_CLOCK_TICK_S = 0.01  # of the clock that stamps files

current: "Runtime | None" = None  # None under plain Python or torchrun


class Runtime:
    """Exists before the script starts, and imports torch no sooner than the script does.

    A script that never uses samestep must run as under torchrun. So the driver starts only at the first process group
    or at `attach`, and only if the script or its trainer will be protected.
    """

    def __init__(self, assignment: m.Assignment, control: Control, secret: str) -> None:
        self.assignment = assignment
        self.control = control
        self.kept = KeptValues(assignment.snapshot_store, is_first=assignment.start == m.Start.FIRST)
        self.files = FileGuard(self._place_in_replay, control.warn, is_installed)
        self.console = Console(assignment.muted_log, self._guard_files, self._release_files)
        self.uses_samestep = assignment.uses_samestep
        self.has_native_groups = False
        self.is_forked_child = False
        self.started_driver: Driver | None = None
        self._secret = secret
        self._expects_trainer = False
        self._has_declined = False
        self._environment = dict(os.environ)
        self._reported_modules = spare.modules_known_to_agent
        self._torch_refusal = ""
        self._has_marked_setup = assignment.start == m.Start.FROM_SNAPSHOT
        self._at_end: list[Callable[[], None]] = []

    def install(self) -> None:
        global current
        current = self
        os.register_at_fork(after_in_child=self._after_fork)
        # Every process of a rank starts from the same seeds, so a set-up that never seeds still repeats itself.
        random.seed(self.assignment.entropy)
        after_import("numpy.random", lambda module: module.seed(self.assignment.entropy % 2**32))
        after_import("torch", self._on_torch)
        if self.assignment.start != m.Start.FIRST:
            self.console.mute()

    def driver(self) -> "Driver":
        if self.started_driver is None:
            self.uses_samestep = True
            self._check_torch()
            from samestep._worker import torch_caches
            from samestep._worker.driver import Driver

            self.control.send(m.UsesSamestep())
            self.started_driver = Driver(self.assignment, self.control, self.console, self._secret)
            with nullcontext() if self.is_catching_up else self.kept.outlasting_clear():
                self.started_driver.start()
            torch_caches.current = torch_caches.TorchCaches(self.started_driver.snapshot_store, self.files.lifted)
            torch_caches.current.start(is_replacement=self.assignment.start == m.Start.FROM_SNAPSHOT)
        return self.started_driver

    @property
    def is_catching_up(self) -> bool:
        if self.started_driver:
            return self.started_driver.machine.is_catching_up
        return self.assignment.start == m.Start.FROM_SNAPSHOT

    def _guard_files(self) -> None:
        """Not while the job is in its set-up: the lost worker may have got only half way through that."""
        if self.assignment.start != m.Start.FROM_SNAPSHOT:
            return
        marks = msgspec.json.decode(self.kept.get(_SETUP_MARKS) or b"{}", type=SetupMarks)
        folder = Path(self.assignment.muted_log).parent
        ours = (folder, folder.with_name("once"), self.assignment.stdout, self.assignment.stderr)
        exempt = [os.path.realpath(path) for path in ours if path]
        # In a warm-up after it has joined, the other threads are doing new work.
        self.files.begin(Overlay(marks, lambda: self._save_marks(marks), exempt), in_all_threads=self.is_catching_up)

    def _release_files(self) -> None:
        self.files.end()
        if not self._has_marked_setup:
            self._has_marked_setup = True
            self._save_marks(SetupMarks(time.time_ns()))
            time.sleep(_CLOCK_TICK_S)  # so that whatever training writes is stamped later

    def _save_marks(self, marks: SetupMarks) -> None:
        with suppress(OSError):  # without them, a replacement leaves every file as it is
            self.kept.put(_SETUP_MARKS, msgspec.json.encode(marks))

    def _place_in_replay(self) -> Hashable:
        driver = self.started_driver
        if driver is None or (driver.machine.is_in_setup and not driver.machine.is_warming_up):
            return None
        return driver.progress.counters.loops, driver.progress.counters.calls

    def _check_torch(self) -> None:
        release = import_module("torch").__version__
        if self._torch_refusal:
            raise SamestepError(self._torch_refusal)
        if not probe.is_tested(release):
            self.control.send(m.WorkerNotice(probe.describe_untested(release)))

    def expect_trainer(self) -> None:
        """A trainer that we can protect is about to make the process group."""
        self._expects_trainer = True

    def decline(self) -> None:
        """For a trainer that we can't protect. If it is not too late, the script keeps torch's own groups."""
        self.uses_samestep = False
        self._has_declined = True
        self.control.send(m.UsesSamestep(after_all=False))

    def call_at_end(self, check: Callable[[], None]) -> None:
        self._at_end.append(check)

    def finish(self) -> None:
        """The script has ended well."""
        if self.started_driver and not self.is_forked_child:
            for check in self._at_end:
                check()
            self.started_driver.finish()

    def _on_torch(self, torch: Any) -> None:
        torch.manual_seed(self.assignment.entropy)
        if self.assignment.numa_binding:
            bind_to_numa_node(self.assignment.numa_binding)
        self._torch_refusal = probe.why_refused(torch.__version__)
        if self._torch_refusal:
            return  # a script that does not use samestep can still run
        from samestep._compat import c10d, parallelism
        from samestep._worker.state import loaders

        parallelism.track_ddp()
        loaders.track(self.control.report_inexact, self.control.report_uncarried)
        loaders.replays().report_to(self.control.send, self.assignment.rank)
        c10d.before_first_group(self._choose_groups)
        if self.assignment.node_size < self.assignment.world_size:
            c10d.route_store_clients(self._follow_job_store)
        if self.uses_samestep:
            self.report_imports(attached=False)

    def _follow_job_store(self, host: str, port: int, timeout: timedelta) -> Any:
        """A client that outlives rank 0's node. The script may have read the store's address at any time."""
        at_start = self._environment.get("MASTER_ADDR"), int(self._environment.get("MASTER_PORT", 0))
        is_job_store = (host, port) in (at_start, self.control.routes.store)
        if is_job_store and not (self.is_forked_child or self.has_native_groups) and self.will_protect():
            return self.driver().job_store.new_store(timeout)
        return None

    def will_protect(self) -> bool:
        return "samestep._worker.api" in sys.modules or (not self._has_declined and self._expects_protection())

    def _choose_groups(self) -> None:
        if self.will_protect():
            self.driver().install_groups()
        else:
            self.has_native_groups = True

    def _expects_protection(self) -> bool:
        is_announced = self.uses_samestep or self._expects_trainer
        return is_announced or script_mentions_samestep() or _script_mentions(mentions_trainer)

    def report_imports(self, attached: bool) -> None:
        """Tells the agent what spares should import. The script's own modules may read the rank, so not those."""
        if self.assignment.rank and self.assignment.start == m.Start.FIRST and not attached:
            return
        names = [
            name
            for name in filterfalse(self._reported_modules.__contains__, list(sys.modules))
            if not name.startswith("__")
            if name.startswith("samestep.") or is_installed(_file_of(sys.modules.get(name)))
        ]
        self._reported_modules.update(names)
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        uses_gpu = attached and import_module("samestep._accelerator").is_in_use()
        parsed = first_uses.list_parsed() if attached and names else m.Parsed()  # only news reaches the spares
        self.control.send(m.Imports(tuple(names), changed, attached, uses_gpu, parsed))

    def move_on_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, _frame: FrameType | None) -> None:
        if self.control.is_terminating:
            flush_files()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.control.send_soon(m.WantsMove())

    def _after_fork(self) -> None:
        self.is_forked_child = True
        self.files.leave_in_child()
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _file_of(module: object) -> str:
    return getattr(module, "__dict__", {}).get("__file__") or ""


def script_mentions_samestep() -> bool:
    holds_it = (variables.get("samestep") is sys.modules["samestep"] for variables in _foreign_modules())
    return any(holds_it) or _script_mentions(mentions_samestep)


def _script_mentions(is_in: Callable[[Path], bool]) -> bool:
    paths = (variables["__file__"] for variables in _foreign_modules())
    return any(not is_installed(path) and os.path.isfile(path) and is_in(Path(path)) for path in paths)


def _foreign_modules() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        variables = getattr(module, "__dict__", {})
        if name.partition(".")[0] != "samestep" and (variables.get("__file__") or "").endswith(".py"):
            yield variables
