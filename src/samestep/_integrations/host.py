"""All that an integration may ask of the worker."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from samestep._protocol import messages as m
from samestep._snapshots.replay_log import RecordedResult, read_setup_log
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker import runtime
from samestep._worker.collectives.dispatcher import Mode
from samestep._worker.committed_call import CommittedCall
from samestep._worker.loop import Loop
from samestep._worker.marked import Marked, name_of
from samestep._worker.runtime import is_installed as is_installed
from samestep._worker.state.registry import INLINE_BYTES as INLINE_BYTES
from samestep._worker.state.variables import is_small as is_small

if TYPE_CHECKING:
    from samestep._worker.api import Job

T = TypeVar("T")

_training: "Training | None" = None


def _runtime() -> runtime.Runtime:
    assert runtime.current
    return runtime.current


def assignment() -> m.Assignment:
    return _runtime().assignment


def say(text: str) -> None:
    """One line on the job's console, however many ranks say it."""
    _runtime().control.send(m.WorkerNotice(text))


def warn(text: str) -> None:
    _runtime().control.warn(text)


def report_inexact(text: str) -> None:
    _runtime().control.report_inexact(text)


# Before training.


def announce_trainer(can_protect: bool) -> None:
    """A trainer is about to make the process group, which must be ours if the training is to be protected."""
    worker = _runtime()
    if can_protect:
        worker.expect_trainer()
    elif not (worker.started_driver or runtime.script_mentions_samestep()):
        worker.decline()


def agree_to_protect(trainer: str, obstacle: str) -> bool:
    """Whether to protect the training that is about to begin. If not, the user is told why."""
    worker = _runtime()
    driver = worker.started_driver
    if worker.is_forked_child or (driver and driver.attached and not _training):
        return False  # the script has attached by itself
    if _training:
        obstacle = "only a script's first training is"
        _training.retire()
    elif worker.has_native_groups:
        obstacle = obstacle or "its process group was made before the script imported the Trainer; import that first"
    elif obstacle and driver:
        driver.stop_recording()
    if obstacle:
        worker.decline()
        warn(f"{trainer} is not protected, and runs as under torchrun: {obstacle}")
        return False
    worker.driver()
    return True


def same_as_first_worker(key: str, value: T) -> T:
    """In set-up: `value`, but in a replacement what it was in the rank's first worker. Checkpoints store `key`."""
    driver = _runtime().driver()
    if not driver.machine.is_catching_up:
        driver.recorder.add(RecordedResult(key, serialize(value)))
        return value
    for entry in read_setup_log(driver.snapshot_store):
        if isinstance(entry, RecordedResult) and entry.signature == key and entry.outputs:
            first: T = deserialize(entry.outputs)
            return first
    return value


# During training.


class Training:
    """`samestep.attach` for an integration.

    Checkpoints store the keywords of the state, the names of the steps and loops, and the names of a loop's small
    local variables. So names are given here explicitly, and none of them may change once released.
    """

    def __init__(self, steps_done: int, **state: Any) -> None:
        global _training
        self._job = _attach(state)
        self._job.steps_done = steps_done
        assert self._job._session
        self._session = self._job._session
        _training = self

    def step(
        self, name: str, body: Callable[..., T], has_small_tail: bool = False, is_partial: bool = False
    ) -> Callable[..., T]:
        """With `has_small_tail`, what follows the update is known to depend on small local values alone."""
        return self._job._mark(Marked(body, name, True, has_small_tail, is_partial))

    def protect(self, body: Callable[..., T], name: str = "") -> Callable[..., T]:
        """A function of the framework's may keep its own name."""
        return self._job._mark(Marked(body, name or name_of(body), is_step=False))

    def iterate(self, name: str, iterable: Iterable[T]) -> Iterator[T]:
        return Loop(self._session, iterable, sys._getframe(1), name)

    @property
    def is_finishing_lost_step(self) -> bool:
        """In a replacement, inside a step that the lost worker had committed."""
        return isinstance(self._session.running_call, CommittedCall)

    def retire(self) -> None:
        self._session.retire()


def current_training() -> Training | None:
    return _training


def _attach(state: dict[str, Any]) -> "Job":
    # Not at the top: the worker takes this import as the sign that the script uses samestep.
    from samestep._worker.api import attach

    return attach(**state)


def attach_result(steps_done: int, **state: Any) -> None:
    """After the training in a drill's plain run, so that its result is compared."""
    _attach(state)._progress.count_steps_from(steps_done)


def is_catching_up() -> bool:
    """In a replacement that is repeating what the lost worker has done. It must leave no trace outside."""
    machine = _runtime().driver().machine
    return machine.is_catching_up or machine.is_warming_up


def is_try_dropped() -> bool:
    """What is computed now may rest on placeholders, and will be computed again."""
    driver = _runtime().driver()
    return driver.dispatcher.mode is Mode.DROPPABLE and driver.pool.is_aborted


def call_number() -> int:
    return _runtime().driver().progress.counters.calls


def unrecorded() -> AbstractContextManager[None]:
    """For collectives whose results no later code depends on, so that a replacement may skip them."""
    return _runtime().driver().dispatcher.unrecorded()
