"""The functions under `@job.step` and `@job.protect`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samestep._worker.machine.progress import CallKind


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True, eq=False)
class Marked:
    body: Callable[..., Any]
    name: str  # checkpoints store it
    is_step: bool
    has_small_tail: bool = False  # what follows its update is known to depend on small local values alone
    is_partial: bool = False  # a step that only accumulates gradients

    @property
    def counts_as_step(self) -> bool:
        return self.is_step and not self.is_partial


class MarkedFunctions:
    """Gives each marked function a key, under which its calls are counted and its first steps recorded.

    Two functions may share a name: lambdas, the closures of one factory, a method of two objects. A key must be the
    same in a replacement, which runs the whole set-up but skips most of the loops. So functions that are marked during
    set-up are told apart by their order, and later ones by where they are defined.
    """

    def __init__(self) -> None:
        self._by_key: dict[str, Marked] = {}
        self._from_setup: list[Marked] = []
        self._setup_keys: dict[Marked, str] = {}

    def add(self, marked: Marked, is_in_setup: bool) -> None:
        if not is_in_setup:
            self._by_key[self.kind_of(marked).key] = marked
            return
        self._from_setup.append(marked)
        namesakes = [other for other in self._from_setup if other.name == marked.name]
        bodies = [other.body for other in namesakes]
        for other in namesakes:
            # The last keeps the bare name, since a script that defines a function twice uses the second.
            key = marked.name if other.body == marked.body else f"{marked.name}#{bodies.index(other.body) + 1}"
            self._setup_keys[other] = key
            self._by_key[key] = other

    def get(self, key: str) -> Marked | None:
        return self._by_key.get(key)

    def bodies(self) -> dict[str, Any]:
        return {key: marked.body for key, marked in self._by_key.items()}

    def kind_of(self, marked: Marked) -> CallKind:
        key = self._setup_keys.get(marked) or self._key_after_setup(marked)
        return CallKind(marked.name, key, marked.is_step, marked.counts_as_step)

    def _key_after_setup(self, marked: Marked) -> str:
        for other, key in self._setup_keys.items():
            if other.body == marked.body:
                return key
        place = getattr(marked.body, "__qualname__", "")
        if marked.name == "<lambda>":  # lambdas differ in the names that they use
            code = marked.body.__code__
            place += f"({' '.join(code.co_names + code.co_freevars)})"
        return f"{marked.name}@{place}"

    def keys_in_logs(self, marked: Marked) -> set[str]:
        """Those that its recorded steps may have. Checkpoint format 1 has the bare name for every function."""
        is_name_taken = marked.name in self._setup_keys.values()
        return {self.kind_of(marked).key} | (set() if is_name_taken else {marked.name})
