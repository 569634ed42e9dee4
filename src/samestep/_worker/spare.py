"""A process with no rank yet. It imports what the workers did, and forks more like itself on request.

A used spare is replaced by a fork in milliseconds, where importing torch again would take seconds of CPU from training.
A spare never runs the script: what that left in libraries' globals, a rank or a group, would reach the real run unseen.
"""

import gc
import importlib
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from samestep._compat.process import fill_compiler_tables, has_started_cuda
from samestep._protocol import messages as m
from samestep._protocol import rank_variables
from samestep._transport.blocking import Connection
from samestep._worker import first_uses
from samestep._worker.console import Console
from samestep._worker.files import guard

# Slurm's and Open MPI's count only under those launchers. Elsewhere, a library that asks for one rightly finds none.
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", *(rank_variables.OF_ONE_RANK & os.environ.keys())}
# torch only asks whether there is one, and the integration with Lightning corrects the others.
_TOLD_RANK_LATER = ("torch", "lightning", "lightning_fabric", "torchmetrics")
_IDLE_AFTER_FORK_S = 0.5  # a spare may be wanted at once, and the recovery that used the last one comes first
_BLOCK_BYTES = 30 << 20

modules_known_to_agent: set[str] = set()  # so that a replacement does not report them all again
_has_chosen_gpu = False


class _NeedsRank(BaseException):
    pass


def await_assignment(
    address: tuple[str, int], secret: str, name: str, prepare_frameworks: Callable[[], None]
) -> tuple[Connection, str, m.Assignment]:
    """Returns the connection to the agent, the name of this process, which may be a fork, and its rank."""
    connection = _introduce(address, secret, name)
    while True:
        message = connection.receive()
        match message:
            case m.Assignment():
                return connection, name, message
            case m.Imports():
                _import_ahead(message, prepare_frameworks)
                connection.send(m.Warmed())
            case m.StartGpu():
                _start_gpu(message)
                connection.send(m.Warmed())
            case m.Fork():
                pid = _fork_for_agent()
                if pid:
                    connection.send(m.Forked(message.worker, pid))
                else:
                    connection.close()
                    connection = _introduce(address, secret, message.worker)
                    name = message.worker
                    if not select.select([connection.socket], [], [], _IDLE_AFTER_FORK_S)[0]:
                        _touch_heap()


def _introduce(address: tuple[str, int], secret: str, name: str) -> Connection:
    connection = Connection.open(address, secret, m.ToWorker)
    connection.send(m.Hello(name, os.getpid()))
    return connection


def _fork_for_agent() -> int:
    """Forks twice, so that the agent inherits the child and sees its exit status. Returns 0 in the child."""
    gc.freeze()  # or the child's first collection would copy every page
    reader, writer = os.pipe()
    middle = os.fork()
    if middle:
        os.close(writer)
        with open(reader) as pipe:
            pid = int(pipe.read())
        os.waitpid(middle, 0)
        return pid
    if os.fork():
        os._exit(0)
    os.setsid()
    os.write(writer, str(os.getpid()).encode())
    os.close(reader)
    os.close(writer)
    return 0


def _import_ahead(imports: m.Imports, prepare_frameworks: Callable[[], None]) -> None:
    for name in rank_variables.OF_ONE_RANK:
        os.environ.pop(name, None)  # the agent's; the assignment brings the rank's
    # With this set, asking whether CUDA is there doesn't start it, which would tie us to a GPU.
    variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **imports.environment}
    console = Console(os.devnull)
    console.mute()
    gc.disable()  # imports leave little garbage, and looking for it takes a quarter of their time
    with _environment(_without_rank(variables)), _refusing_rank():
        for name in imports.modules:
            if name not in sys.modules:
                with suppress(Exception, SystemExit, _NeedsRank):  # the script will import it itself
                    importlib.import_module(name)
        fill_compiler_tables()
        first_uses.parse_ahead(imports.parsed)
        if imports.attached:
            with suppress(Exception, SystemExit, _NeedsRank):
                prepare_frameworks()
    modules_known_to_agent.update(imports.modules)
    guard.survey_modules()
    gc.freeze()
    gc.enable()
    console.unmute()


def _touch_heap() -> None:
    """Saves the first steps their page faults. Once glibc has freed a block, it keeps up to twice that for reuse."""
    bytearray(_BLOCK_BYTES)
    [b"1" * (_BLOCK_BYTES - (1 << 20)) for _ in range(2)]


def _start_gpu(order: m.StartGpu) -> None:
    import torch

    global _has_chosen_gpu
    os.environ.update(order.variables)
    with _environment(_without_rank(order.script_variables)):
        try:
            torch.zeros(1, device=torch.device("cuda", order.index)).item()
        except RuntimeError:
            os._exit(1)  # the GPU may admit only one process, and a plain spare will do
    _has_chosen_gpu = True


def has_started_gpu_blindly() -> bool:
    """Whether some import started CUDA before this process knew its GPU."""
    return not _has_chosen_gpu and has_started_cuda()


def _without_rank(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _RANK_VARIABLES}


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _refusing_rank() -> Iterator[None]:
    """A library that reads the rank as it is imported must wait until there is one."""
    mapping: Any = type(os.environ)
    native = mapping.__getitem__

    def get_item(self: Any, name: str) -> Any:
        if name in _RANK_VARIABLES:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _TOLD_RANK_LATER:
                raise _NeedsRank
        return native(self, name)

    mapping.__getitem__ = get_item
    try:
        yield
    finally:
        mapping.__getitem__ = native
