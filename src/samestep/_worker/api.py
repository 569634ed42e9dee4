"""The names that a training script uses."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from samestep._protocol.errors import SamestepError
from samestep._protocol.messages import Start
from samestep._worker import runtime
from samestep._worker.drill_probe import DrillProbe
from samestep._worker.loop import Loop
from samestep._worker.machine.progress import RankProgress
from samestep._worker.marked import Marked, name_of
from samestep._worker.other_launchers import warn_if_unprotected
from samestep._worker.session import Session
from samestep._worker.state.registry import Registry

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Job:
    """The state that must survive a failure, and the functions and loops that use it. Made by `attach`."""

    def __init__(self, _session: Session | None) -> None:
        self._session = _session
        self._progress = _session.driver.progress if _session else RankProgress()
        self._in_plain_step = False
        self._probe: DrillProbe | None = None

    @property
    def steps_done(self) -> int:
        """How many step calls have returned in this job. A script that resumes by itself may set it."""
        return self._progress.counters.steps_done

    @steps_done.setter
    def steps_done(self, count: int) -> None:
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise ValueError(f"job.steps_done must be a whole number from 0, not {count!r}")
        if self._probe:
            self._probe.on_first_step(int(count))
        self._progress.count_steps_from(int(count))

    def step(self, function: Callable[P, R]) -> Callable[P, R]:
        """Marks one whole optimizer step. The call returns once, with the result of an undisturbed step.

        The body may run more than once, so printing and saving belong outside it.
        """
        return self._mark(Marked(function, name_of(function), is_step=True))

    def protect(self, function: Callable[P, R]) -> Callable[P, R]:
        """Marks a function that communicates but changes no attached state, such as an evaluation or a save.

        All ranks call it. After a failure it runs again, whole, on every rank.
        """
        return self._mark(Marked(function, name_of(function), is_step=False))

    def iterate(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yields the iterable's items. On a replacement it goes on from where the lost rank was."""
        if self._session is None:
            if self._probe:
                self._probe.on_loop_begun()
            return _PlainLoop(iterable)
        return Loop(self._session, iterable, sys._getframe(1))

    def _mark(self, marked: Marked) -> Callable[..., Any]:
        if not callable(marked.body):
            raise TypeError("@job.step and @job.protect take a function; write them without parentheses")
        session = self._session
        if session:
            session.mark(marked)

        @functools.wraps(marked.body)
        def call(*args: Any, **kwargs: Any) -> Any:
            run = session.run if session else self._run_plain
            if self._probe is None:
                return run(marked, args, kwargs)
            with self._probe.watching(marked):
                return run(marked, args, kwargs)

        return call

    def _run_plain(self, marked: Marked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not marked.is_step or self._in_plain_step:
            return marked.body(*args, **kwargs)
        if runtime.current is None:
            warn_if_unprotected()
        self._in_plain_step = True
        try:
            result = marked.body(*args, **kwargs)
        finally:
            self._in_plain_step = False
        self._progress.count_steps_from(self.steps_done + 1)
        return result


class _PlainLoop(Iterator[T]):
    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable: Any = iterable
        self._iterator: Iterator[T] | None = None

    def __len__(self) -> int:
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = iter(self._iterable)  # no sooner than under `samestep run`: it draws random numbers
        return next(self._iterator)


def attach(**state: Any) -> Job:
    """Registers what must survive a failure, under any keywords. All of it is restored in place.

    Takes modules, optimizers, anything with `state_dict` and `load_state_dict`, tensors, the random generators of
    torch, Python and NumPy, the state of a DDP comm hook, lists of these, a dict of plain values, and None. The global
    RNG states of torch, CUDA, Python and NumPy are always included.
    """
    registry = Registry(state)
    worker = runtime.current
    if worker is None:
        warn_if_unprotected()
    if worker is None or worker.is_forked_child:
        job = Job(None)
    elif worker.has_native_groups:
        raise SamestepError("samestep was imported after init_process_group(); import it at the top of the script")
    elif worker.driver().attached:
        raise SamestepError("samestep.attach() was called twice; attach everything in one call")
    else:
        if worker.assignment.last_words:
            worker.control.stack_watch.leave_last_words_in(worker.assignment.last_words)
        job = Job(Session(worker, registry))
    folder = os.environ.get("SAMESTEP_DIGESTS")
    if folder:
        machine = job._session.driver.machine if job._session else None
        job._probe = DrillProbe(Path(folder), registry, job._progress, machine)
    return job


def is_replacement() -> bool:
    """Whether the script is running from its top for other than this rank's first time."""
    worker = runtime.current
    return worker is not None and (worker.assignment.start != Start.FIRST or worker.assignment.is_rerun)
