"""`samestep.once`. It needs no process group, and does not import torch."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from samestep._protocol.errors import SamestepError
from samestep._protocol.phrases import name_bytes, name_error
from samestep._rundir.run_directory import write_atomically
from samestep._worker import runtime

T = TypeVar("T")

_MOST_BYTES = 16 << 20
# By module: the functions that get and set the state of its global generator.
_GENERATORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
    "torch.cuda": ("get_rng_state", "set_rng_state"),
}

_results: dict[str, tuple[object, Any]] = {}  # by name: what made it, and the result


class _OnceResult(NamedTuple):
    """Checkpoints store it, as a plain tuple."""

    result: Any
    random_states: dict[str, Any]  # of the generators that `make` drew from, as it left them
    has_communicated: bool


def once(name: str, make: Callable[[], T]) -> T:
    """Calls `make()` in the rank's first process. A replacement or a resumed run gets the stored result instead.

    For a small value that must not change, such as an output folder or a tracker's run id. Each rank has its own.
    """
    if not isinstance(name, str) or not callable(make):
        raise TypeError('samestep.once() takes a name and a function, as in once("folder", tempfile.mkdtemp)')
    worker = runtime.current
    if worker is None:
        return make()
    maker = _identify(make)
    if name not in _results:
        _results[name] = maker, _recall_or_make(worker, name, make)
    if _results[name][0] != maker:
        raise SamestepError(f"samestep.once({name!r}, ...) was called with two functions; give each its own name")
    result: T = _results[name][1]
    return result


def _identify(make: Any) -> object:
    """The same for two lambdas that differ only in their place."""
    function = getattr(make, "func", make)
    code = getattr(function, "__code__", None)
    if code is None:
        return getattr(function, "__qualname__", type(function))
    return code.co_code, code.co_names, code.co_consts


def _recall_or_make(worker: runtime.Runtime, name: str, make: Callable[[], Any]) -> Any:
    key = f"once {name}"
    # The snapshot store leaves the node only with the first step, and is emptied if the script starts from scratch.
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
    copy = Path(worker.assignment.muted_log).parent.with_name("once") / f"rank{worker.assignment.rank}-{digest}"
    stored = worker.kept.get(key)
    if stored is None:
        with suppress(OSError):
            stored = copy.read_bytes()
            worker.kept.put(key, stored)
    if stored:
        return _recall(worker, _OnceResult(*pickle.loads(stored)), make)
    made = _make(worker, make)
    if not worker.is_forked_child:
        stored = _pickle(name, made)
        worker.kept.put(key, stored)
        with suppress(OSError):
            copy.parent.mkdir(exist_ok=True)
            write_atomically(copy, stored)
    return made.result


def _make(worker: runtime.Runtime, make: Callable[[], Any]) -> _OnceResult:
    before = _random_states()
    collectives = _count_collectives(worker)
    result = make()
    after = _random_states()
    drawn = {module: after[module] for module in before if _differ(before[module], after[module])}
    return _OnceResult(result, drawn, _count_collectives(worker) != collectives)


def _recall(worker: runtime.Runtime, made: _OnceResult, make: Callable[[], Any]) -> Any:
    if made.has_communicated and not worker.is_catching_up:
        make()  # the other ranks are repeating its collectives, and would wait for this one
    for module, state in made.random_states.items():
        getattr(sys.modules[module], _GENERATORS[module][1])(
            state
        )  # or the rest of the set-up would draw other numbers
    return made.result


def _count_collectives(worker: runtime.Runtime) -> int:
    return worker.started_driver.dispatcher.issued_count if worker.started_driver else 0


def _random_states() -> dict[str, Any]:
    modules = {name: sys.modules[name] for name in _GENERATORS if name in sys.modules}
    return {
        name: getattr(module, _GENERATORS[name][0])()
        for name, module in modules.items()
        if name != "torch.cuda" or module.is_initialized()
    }


def _differ(first: Any, second: Any) -> bool:
    return not first.equal(second) if hasattr(first, "equal") else pickle.dumps(first) != pickle.dumps(second)


def _pickle(name: str, made: _OnceResult) -> bytes:
    cure = "return a plain value, such as a path or an id"
    try:
        stored = pickle.dumps(tuple(made))
    except Exception as error:
        raise SamestepError(
            f"samestep.once({name!r}, ...) can't pickle its result ({name_error(error)}); {cure}"
        ) from None
    if len(stored) > _MOST_BYTES:
        raise SamestepError(f"the result of samestep.once({name!r}, ...) is over {name_bytes(_MOST_BYTES)}; {cure}")
    return stored
