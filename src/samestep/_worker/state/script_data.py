"""What the loaders of a process share, and the data sets and samplers that the script holds outside them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from samestep._worker.state import contents
from samestep._worker.state.contents import Contents, Iteration
from samestep._worker.state.replays import Replays


@dataclass
class Shared:
    """What all the loaders of a process have in common."""

    on_inexact: Callable[[str], None] = print
    on_uncarried: Callable[[str], None] = print
    replays: Replays = field(default_factory=Replays)
    iteration: Iteration | None = None  # of the innermost loop; None where a replacement repeats all code
    attached: set[int] = field(default_factory=set)
    random_sites: set[str] = field(default_factory=set)  # never forgets, so that an earlier state can't hide a draw
    unwrapped_sites: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)

    def name_uncarried(self, text: str) -> None:
        if text not in self.named:
            self.named.add(text)
            self.on_uncarried(text)

    def name_lost(self, names: Iterable[str]) -> None:
        for name in names:
            self.name_uncarried(
                f"`{name}` changes during training, and is too large or too complex to be carried with its data "
                "set; set it afresh at the start of each epoch, or give its object state_dict() and "
                "load_state_dict() and attach that"
            )


class ScriptData:
    """The data sets and samplers in the script's variables. They may outlive their loaders, or have none."""

    def __init__(self, roots: dict[str, Any], shared: Shared) -> None:
        self._shared = shared
        self.contents = Contents(roots, lambda obj: owns_state(obj, False, shared.attached))
        self._captures = 0
        self._lost: dict[str, Iteration] = {}

    def capture(self) -> contents.State:
        self._captures += 1
        if is_power_of_two(self._captures):
            self.contents.look(self._shared.iteration)
            before = self._lost
            self._lost = self.contents.find_lost(without_loader=True)
            # A single look may fall between the end of an epoch and the code that sets the attribute afresh.
            self._shared.name_lost(name for name, iteration in self._lost.items() if before.get(name) is iteration)
        return self.contents.capture(self._shared.iteration)


def owns_state(obj: object, is_in_stateful_loader: bool, attached: set[int]) -> bool:
    """Whether the object's own `state_dict()` answers for its attributes."""
    if type(obj).__module__.startswith("datasets."):  # Hugging Face's begin afresh with each pass
        return True
    return id(obj) in attached or (is_in_stateful_loader and hasattr(type(obj), "load_state_dict"))


def is_power_of_two(count: int) -> bool:
    return count > 0 and not count & (count - 1)
