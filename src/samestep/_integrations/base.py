"""What the integrations with Hugging Face's and Lightning's trainers share."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from samestep._import_hooks import FIRST_RELEASES, is_known_release
from samestep._protocol import messages as m
from samestep._snapshots.replay_log import RecordedResult, read_setup_log
from samestep._snapshots.serialization import deserialize, serialize
from samestep._worker import runtime
from samestep._worker.collectives.dispatcher import Mode
from samestep._worker.collectives.ops import Op
from samestep._worker.runtime import script_mentions_samestep
from samestep._worker.state import attributes

T = TypeVar("T")
_MISSING = object()
_is_attached = False  # by an integration, and not by the script


def worker() -> runtime.Runtime:
    assert runtime.current
    return runtime.current


def warn(text: str) -> None:
    worker().control.send(m.WorkerNotice(f"warning: {text}"))


def why_unknown(package: str, release: str, has_seams: bool) -> str:
    if is_known_release(package, release) and has_seams:
        return ""
    major, minor = FIRST_RELEASES[package]
    return f"samestep does not know {package} {release}; it knows {major}.{minor} and the {major}.x that are like it"


def expect(obstacle: object) -> None:
    """A trainer is about to make the process group."""
    if not obstacle:
        worker().expects_trainer = True
    elif not (worker().started_client or script_mentions_samestep()):
        worker().decline()


def agrees_to_protect(trainer: str, obstacle: str) -> bool:
    """Whether to protect the training that is about to begin. If not, says why."""
    client = worker().started_client
    if worker().is_forked_child or (client and client.session and not _is_attached):
        return False  # the script has marks of its own
    if client and client.session:
        obstacle = "only a script's first training is"
        client.session.retire()
    elif worker().has_native_groups:
        obstacle = obstacle or "its process group was made before the script imported the Trainer; import that first"
    elif obstacle and client:
        client.recorder.restart(None)
        client.dispatcher.forget()
    if obstacle:
        worker().decline()
        warn(f"{trainer} is not protected, and runs as under torchrun: {obstacle}")
        return False
    worker().client()
    return True


def attach(**state: Any) -> Any:
    from samestep._worker import api

    global _is_attached
    _is_attached = True
    attributes.on_lost = lambda what: warn(f"{what}, so a replacement goes on without it; keep it in a state_dict()")
    return api.attach(**state)


def is_catching_up() -> bool:
    """In a replacement that has yet to reach the place where the lost rank was."""
    client = worker().client()
    return not client.has_arrived or bool(client.session and client.session.warm_up.is_running)


def as_at_first(key: str, value: T) -> T:
    """In set-up: `value`, but in a replacement what this call returned in the rank's first worker."""
    client = worker().client()
    if client.has_arrived:
        client.recorder.add(RecordedResult(key, serialize(value)))
        return value
    kept = (
        record
        for record in read_setup_log(client.snapshot_store)
        if isinstance(record, RecordedResult) and record.signature == key
    )
    return next((deserialize(record.outputs) for record in kept if record.outputs), value)


@contextmanager
def off_the_record() -> Iterator[None]:
    """For collectives whose results no later code depends on, so that a replacement may skip or make them up."""
    dispatcher = worker().client().dispatcher
    before = dispatcher.listener, dispatcher.answer
    dispatcher.listener, dispatcher.answer = None, Op.fake
    try:
        yield
    finally:
        dispatcher.listener, dispatcher.answer = before


@contextmanager
def replaced(owner: object, **methods: Callable[..., Any]) -> Iterator[None]:
    before = {name: vars(owner).get(name, _MISSING) for name in methods}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name, method in before.items():
            if method is _MISSING:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = method


def callback_states(callbacks: Iterable[Any], model: torch.nn.Module, framework: str) -> dict[str, Any]:
    """By class, since resuming from a checkpoint may change their order."""
    seen: Counter[str] = Counter()
    states = {}
    for callback in callbacks:
        if type(callback).__module__.startswith(framework) and "Progress" in type(callback).__name__:
            continue  # a replacement's bar is a new one
        seen[name := type(callback).__name__] += 1
        states[f"{name}{seen[name]}"] = attributes.CallbackState(callback, model, framework)
    return dict(sorted(states.items()))


class Ledger:
    """What this rank has done to the world outside, which no redo undoes. Rank 0's is a file, for its replacement."""

    def __init__(self) -> None:
        self._client = client = worker().client()
        is_kept = client.assignment.rank == 0
        self._path = Path(client.assignment.muted_log).with_name("rank0-ledger.json") if is_kept else None
        self._entries: dict[str, Any] | None = None
        self.logs = {"made": 0}  # attached, so that it goes back with a redo
        if client.has_arrived:
            self._write({})

    def _read(self) -> dict[str, Any]:
        if self._entries is None:  # no sooner than needed: in a planned move, the old worker is still writing
            self._entries = {}
            with suppress(OSError, ValueError):
                self._entries = json.loads(self._path.read_text()) if self._path else {}
        return self._entries or {}

    def _write(self, entries: dict[str, Any]) -> None:
        self._entries = entries
        if self._path:
            with suppress(OSError):  # at worst, a line is logged twice
                self._path.with_suffix(".new").write_text(json.dumps(entries))
                self._path.with_suffix(".new").replace(self._path)

    def is_doomed(self) -> bool:
        """What is computed now may be made up, and will be computed again."""
        return self._client.dispatcher.mode is Mode.DROPPABLE and self._client.pool.is_cut

    @contextmanager
    def logging(self) -> Iterator[bool]:
        """Yields whether the loggers have yet to hear of the next entry."""
        self.logs["made"] += 1
        is_news = not (is_catching_up() or self.is_doomed()) and self.logs["made"] > self._read().get("logged", 0)
        yield is_news
        if is_news:
            self._write(self._read() | {"logged": self.logs["made"]})

    def was_there(self, path: str, exists: bool) -> bool:
        """Whether a file existed before this call's first try, which may have written it."""
        if is_catching_up():
            return exists
        call, entries = self._client.progress.counters.calls, self._read()
        free = entries.get("free", []) if entries.get("call") == call else []
        if not exists:
            self._write(entries | {"call": call, "free": [*free, path]})
        return exists and path not in free
