"""Where the script's thread is, as far as groups and other threads need to know."""

from enum import Enum, auto
from typing import NamedTuple


class Stretch(Enum):
    SETUP = auto()
    BETWEEN_CALLS = auto()
    BEFORE_VOTE = auto()
    VOTING = auto()
    AFTER_COMMIT = auto()
    WARM_UP = auto()


class ScriptPlace(NamedTuple):
    calls: int  # marked calls that have ended
    stretch: Stretch
    is_catching_up: bool

    @property
    def is_in_call(self) -> bool:
        return self.stretch in (Stretch.BEFORE_VOTE, Stretch.VOTING, Stretch.AFTER_COMMIT)

    @property
    def is_offline(self) -> bool:
        return self.is_catching_up or self.stretch is Stretch.WARM_UP
