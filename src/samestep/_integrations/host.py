"""All that an integration may ask of the worker."""

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from samestep._import_hooks import is_installed as is_installed
from samestep._integrations.succession import Succession
from samestep._protocol import messages as m
from samestep._snapshots.replay_log import RecordedResult, read_setup_log
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker import runtime
from samestep._worker.collectives.dispatcher import Mode
from samestep._worker.committed_call import CommittedCall
from samestep._worker.loop import Loop
from samestep._worker.marked import Marked, name_of
from samestep._worker.state.belongings import Belongings, Reports, WithBelongings
from samestep._worker.state.belongings import Owner as Owner
from samestep._worker.state.frameworks import Adapted as Adapted
from samestep._worker.state.frameworks import FrameworkPart as FrameworkPart
from samestep._worker.state.optimizers import Hooked as Hooked
from samestep._worker.state.optimizers import OptimizerPart as OptimizerPart
from samestep._worker.state.optimizers import ShardedOptimizerPart as ShardedOptimizerPart
from samestep._worker.state.optimizers import StepHook as StepHook
from samestep._worker.state.parts import ModulePart as ModulePart
from samestep._worker.state.parts import StatefulPart as StatefulPart
from samestep._worker.state.registry import INLINE_BYTES as INLINE_BYTES
from samestep._worker.state.variables import is_small as is_small

if TYPE_CHECKING:
    from samestep._worker.api import Job

T = TypeVar("T")

_training: "Training | None" = None  # the latest
_succession = Succession()
_begun = 0  # calls of train() or fit() that we have agreed to protect
_is_training = False
_result: tuple[int, dict[str, Any]] | None = None  # of a drill's plain run


def _runtime() -> runtime.Runtime:
    assert runtime.current
    return runtime.current


def assignment() -> m.Assignment:
    return _runtime().assignment


def is_in_protected_worker() -> bool:
    """False under plain torchrun, and in a script that samestep leaves alone."""
    worker = runtime.current
    return worker is not None and worker.started_driver is not None and not worker.is_forked_child


def say(text: str) -> None:
    """One line on the job's console, however many ranks say it."""
    _runtime().control.send(m.WorkerNotice(text))


def warn(text: str) -> None:
    _runtime().control.warn(text)


def report_inexact(text: str) -> None:
    _runtime().control.report_inexact(text)


# Before training.


def is_in_worker() -> bool:
    """False under plain Python or torchrun."""
    return runtime.current is not None


def will_protect() -> bool:
    """Whether the process groups are ours, or will be."""
    worker = _runtime()
    return not (worker.is_forked_child or worker.has_native_groups) and worker.will_protect()


def is_in_setup() -> bool:
    """Before the script's first loop or marked call."""
    return _runtime().driver().machine.is_in_setup


def has_begun_training() -> bool:
    """Whether a trainer has been protected in this process."""
    return _begun > 0


def is_script_marked() -> bool:
    """Whether the script imports samestep itself."""
    return runtime.script_mentions_samestep()


def announce_trainer(can_protect: bool) -> None:
    """A trainer is about to make the process group, which must be ours if the training is to be protected."""
    worker = _runtime()
    if can_protect:
        worker.expect_trainer()
    elif not (worker.started_driver or runtime.script_mentions_samestep()):
        worker.decline()


def agree_to_protect(trainer: str, obstacle: str) -> bool:
    """Whether to protect the training that is about to begin. If not, the user is told why."""
    global _begun
    worker = _runtime()
    driver = worker.started_driver
    if worker.is_forked_child or (driver and driver.attached and not _training):
        return False  # the script has attached by itself
    if _training:
        return _agree_to_protect_again(_training, trainer, obstacle)
    if worker.has_native_groups:
        obstacle = obstacle or "its process group was made before the script imported the Trainer; import that first"
    elif obstacle and driver:
        driver.stop_recording()
    if obstacle:
        worker.decline()
        warn(f"{trainer} is not protected, and runs as under torchrun: {obstacle}")
        return False
    worker.driver()
    _begun += 1
    return True


def _agree_to_protect_again(earlier: "Training", trainer: str, obstacle: str) -> bool:
    global _begun
    if _is_training:
        obstacle = "it began inside another training"
    elif not earlier.is_in_force:
        obstacle = obstacle or "it follows one that was not protected, or is in another thread"
    if obstacle:
        earlier.retire()
        _runtime().decline()
        _runtime().control.report_uncarried(f"{trainer} is not protected, and runs as under torchrun: {obstacle}")
        return False
    # A replacement that is still catching up after this call will go on into the new training.
    earlier.commit("_begin_training")
    _begun += 1
    return True


@contextmanager
def training_under_way() -> Iterator[None]:
    global _is_training
    _is_training = True
    try:
        yield
    finally:
        _is_training = False
        _succession.watch_copies()


def same_as_first_worker(key: str, value: T) -> T:
    """Before a training's loops: `value`, but in a replacement what it was at first. Checkpoints store `key`."""
    driver = _runtime().driver()
    if _begun > 1:
        key = f"{key} of training {_begun}"
        stored = _runtime().kept.get(key) if driver.machine.is_catching_up else None
        if stored is None:
            _runtime().kept.put(key, serialize(value))
        return deserialize(stored) if stored else value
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

    A later training takes the place of the one before it. Its keywords and functions get its number, so that its
    first steps are protected and recorded as such.
    """

    _job: "Job"

    def __init__(self, steps_done: int, **state: Any) -> None:
        global _training
        earlier = _training
        if earlier and not is_catching_up() and _succession.was_skipped(state):
            report_inexact("a training uses a model or an optimizer whose earlier training this replacement skipped")
        if _succession.was_dropped(state):
            _runtime().control.report_uncarried(
                "a training goes on with a model or an optimizer that was not protected during the training before "
                "it; make a new one, or load it from a file"
            )
        state = _succession.follow_with(state, is_skipping=is_catching_up())
        self._job = earlier._job if earlier else _attach(state)
        assert self._job._session
        self._session = self._job._session
        if earlier:
            self._session.reattach(state)
            if threading.current_thread() is threading.main_thread():
                _runtime().move_on_sigterm()  # Lightning puts the default handler back when a training ends
        else:
            self._job.steps_done = steps_done
        self.is_first = earlier is None
        self._is_committed = self.is_first
        self._suffix = _succession.suffix
        self._first_step = self._job.steps_done
        _training = self

    @property
    def has_stepped(self) -> bool:
        return self._job.steps_done > self._first_step

    @property
    def is_in_force(self) -> bool:
        """Whether a marked call would be protected here."""
        return not self._session.passes_through

    def step(
        self, name: str, body: Callable[..., T], has_small_tail: bool = False, is_partial: bool = False
    ) -> Callable[..., T]:
        """With `has_small_tail`, what follows the update is known to depend on small local values alone."""
        return self._job._mark(Marked(body, name + self._suffix, True, has_small_tail, is_partial))

    def protect(self, body: Callable[..., T], name: str = "") -> Callable[..., T]:
        """A function of the framework's may keep its own name."""
        return self._job._mark(Marked(body, (name or name_of(body)) + self._suffix, is_step=False))

    def commit(self, name: str, result: T | None = None) -> T | None:
        """A call that does nothing. No recovery goes back beyond it, and a replacement gets the true `result`."""
        return self.protect(lambda: result, name)()

    def iterate(self, name: str, iterable: Iterable[T]) -> Iterator[T]:
        """Mark all functions before the first loop."""
        if not self._is_committed:
            self._is_committed = True
            self._session.commit_new_state()
            _report_dropped_models()
        return Loop(self._session, iterable, sys._getframe(1), name)

    @property
    def is_finishing_lost_step(self) -> bool:
        """In a replacement, inside a step that the lost worker had committed."""
        return isinstance(self._session.running_call, CommittedCall)

    def retire(self) -> None:
        self._session.retire()


def _report_dropped_models() -> None:
    if _succession.has_dropped_copies:
        _runtime().control.report_uncarried(
            "a copy of an earlier training's model is too large to be protected along with this training; a "
            "replacement would copy other weights, so save the model to a file, and load the copy from there"
        )
    if _succession.live_dropped_model():
        gc.collect()
    name = _succession.live_dropped_model()
    if name:
        _runtime().control.report_uncarried(
            f"the {name} of an earlier training is still in memory, and is too large to be protected along with this "
            "one; a replacement would not get its weights, so delete it, or load it from a file"
        )


def with_belongings(part: Any, owners: dict[str, Owner], attached: dict[str, Any]) -> Any:
    """`part`, and the modules, schedulers and helpers that hang on `owners`. Checkpoints store the keys of both."""

    def report_if_live(text: str) -> None:
        if not is_catching_up():
            report_inexact(text)

    reports = Reports(is_installed, _runtime().control.report_uncarried, report_if_live)
    return WithBelongings(part, Belongings(owners, attached, reports))


def finished_training() -> Training | None:
    """The latest, between trainings and after the last."""
    return _training if _training and _training.is_in_force and not _is_training else None


def _attach(state: dict[str, Any]) -> "Job":
    # Not at the top: the worker takes this import as the sign that the script uses samestep.
    from samestep._worker.api import attach

    return attach(**state)


def note_beginning() -> None:
    """Before each training in a drill's plain run."""
    _succession.stop_watching()


def note_result(first_step: int, last_step: int, **state: Any) -> None:
    """After each training in a drill's plain run."""
    global _result
    steps_done = _result[0] + last_step - first_step if _result else last_step
    _result = steps_done, _succession.follow_with(state)
    _succession.watch_copies()


def attach_result() -> None:
    """At the end of a drill's plain run, so that its result is compared."""
    if _result:
        _attach(_result[1])._progress.count_steps_from(_result[0])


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
