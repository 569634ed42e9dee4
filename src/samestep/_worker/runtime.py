"""What `samestep run` has set up in this process. It imports torch no sooner than the script does."""

import inspect
import os
import random
import signal
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from samestep._compat import probe
from samestep._import_hooks import after_import, mentions_samestep, mentions_trainer, wants_integrations
from samestep._protocol import messages as m
from samestep._protocol.errors import SamestepError
from samestep._worker.console import Console
from samestep._worker.control import Control, flush_files

if TYPE_CHECKING:
    from samestep._worker.recovery_client import RecoveryClient

_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})

current: "Runtime | None" = None


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path


class Runtime:
    def __init__(self, assignment: m.Assignment, control: Control, secret: str) -> None:
        self.assignment, self.control, self.secret = assignment, control, secret
        self.console = Console(assignment.muted_log)
        self.uses_samestep = assignment.uses_samestep
        self.has_native_groups = False
        self.expects_trainer = self._has_declined = False
        self.is_forked_child = False
        self.started_client: RecoveryClient | None = None
        self._environment = dict(os.environ)
        self._reported: set[str] = set()
        self._torch_refusal = ""

    def install(self) -> None:
        os.register_at_fork(after_in_child=self._after_fork)
        # Every process of a rank starts from the same seeds, so a set-up that never seeds still repeats itself.
        random.seed(self.assignment.entropy)
        after_import("numpy.random", lambda module: module.seed(self.assignment.entropy % 2**32))
        after_import("torch", self._on_torch)
        if wants_integrations():
            _watch_for_trainers()
        if self.assignment.start != m.Start.FIRST:
            self.console.mute()

    def client(self) -> "RecoveryClient":
        if self.started_client is None:
            self.uses_samestep = True
            self._check_torch()
            from samestep._worker.recovery_client import RecoveryClient

            self.control.send(m.UsesSamestep())
            self.started_client = RecoveryClient(self)
            self.started_client.join()
        return self.started_client

    def _check_torch(self) -> None:
        release = import_module("torch").__version__
        if self._torch_refusal:
            raise SamestepError(self._torch_refusal)
        if not probe.is_tested(release):
            self.control.send(m.WorkerNotice(probe.describe_untested(release)))

    def decline(self) -> None:
        """For a Trainer that we can't protect. If it is not too late, the script keeps torch's own groups."""
        self.uses_samestep, self._has_declined = False, True
        self.control.send(m.UsesSamestep(after_all=False))

    def _on_torch(self, torch: Any) -> None:
        torch.manual_seed(self.assignment.entropy)
        if self.assignment.numa_binding:
            _bind_to_numa_node(self.assignment.numa_binding)
        self._torch_refusal = probe.why_refused(torch.__version__)
        if self._torch_refusal:
            return  # a script that does not use samestep can still run
        from samestep._compat import parallelism
        from samestep._worker.state import loaders

        parallelism.track_ddp()
        loaders.track()
        loaders.on_inexact = lambda text: self.control.send(m.WorkerNotice(text, inexact=True))
        after_import("torchdata.stateful_dataloader.stateful_dataloader", loaders.track_stateful)
        c10d = torch.distributed.distributed_c10d
        native = c10d._new_process_group_helper

        def choose_helper(*args: Any, **kwargs: Any) -> Any:
            is_expected = self.uses_samestep or self.expects_trainer or script_mentions_samestep()
            is_expected = is_expected or _script_mentions(mentions_trainer)
            if "samestep._worker.api" in sys.modules or (not self._has_declined and is_expected):
                c10d._new_process_group_helper = self.client().install_groups(native)
            else:
                self.has_native_groups, c10d._new_process_group_helper = True, native
            return c10d._new_process_group_helper(*args, **kwargs)

        c10d._new_process_group_helper = choose_helper
        if self.uses_samestep:
            self.report_imports(attached=False)

    def report_imports(self, attached: bool) -> None:
        """Tells the agent what spares should import. The script's own modules may read the rank, so not those."""
        if self.assignment.rank and self.assignment.start == m.Start.FIRST and not attached:
            return
        names = [
            name
            for name, module in list(sys.modules.items())
            if name not in self._reported and not name.startswith("__")
            if name.startswith("samestep.") or is_installed(getattr(module, "__dict__", {}).get("__file__") or "")
        ]
        self._reported.update(names)
        changed = {name: value for name, value in os.environ.items() if self._environment.get(name) != value}
        uses_gpu = attached and import_module("samestep._accelerator").is_in_use()
        self.control.send(m.Imports(tuple(names), changed, attached, uses_gpu))

    def move_on_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, _frame: FrameType | None) -> None:
        if self.control.dismissed:
            flush_files()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.control.send_soon(m.WantsMove())

    def _after_fork(self) -> None:
        self.is_forked_child = True
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _watch_for_trainers() -> None:
    def hook(integration: str, function: str) -> Callable[[Any], None]:
        return lambda module: getattr(import_module(f"samestep._integrations.{integration}"), function)(module)

    after_import("transformers.training_args", hook("huggingface", "watch_arguments"))
    after_import("transformers.trainer", hook("huggingface", "watch_trainer"))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, hook("lightning", "watch_trainer"))


def _bind_to_numa_node(mode: str) -> None:
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    bind: Any = binding._maybe_apply_numa_binding_to_current_process
    keyword = next(iter(inspect.signature(bind).parameters))  # gpu_index until torch 2.13, then device_index
    bind(**{keyword: int(os.environ["LOCAL_RANK"])}, numa_options=options)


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
