"""Few of a script's objects ever change, so all that have not are checked together."""

import gc
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from samestep._worker.state import dict_versions
from samestep._worker.state.dict_versions import DictVersion, DictVersions
from samestep._worker.state.unattached.watches import are_identical

Key = TypeVar("Key", bound=Hashable)


class QuietObjects(Generic[Key]):
    """Each object is given as the containers that hold its members.

    A dict is checked by its version where Python has one. Any other container is checked by the identity of what the
    garbage collector finds in it.
    """

    def __init__(self) -> None:
        self._versions: dict[Key, DictVersion] = {}
        self._others: dict[Key, tuple[list[Any], list[Any]]] = {}  # the containers, and what they held
        # The same two as flat lists, made when they are first needed.
        self._all_versions: tuple[list[Key], DictVersions] | None = None
        self._all_others: tuple[list[Any], list[Any]] | None = None

    def add(self, key: Key, containers: list[Any]) -> None:
        if len(containers) == 1 and dict_versions.can_watch(containers[0]):
            self._versions[key] = DictVersion(containers[0])
            self._all_versions = None
        else:
            self._others[key] = containers, gc.get_referents(*containers)
            self._all_others = None

    def remove(self, key: Key) -> None:
        if self._versions.pop(key, None):
            self._all_versions = None
        elif self._others.pop(key, None):
            self._all_others = None

    def take_changed(self) -> list[Key]:
        """Those that may have changed since this was last asked."""
        if self._all_versions is None:
            self._all_versions = list(self._versions), DictVersions(self._versions.values())
        if self._all_others is None:
            self._all_others = (
                [container for containers, _ in self._others.values() for container in containers],
                [item for _, held in self._others.values() for item in held],
            )
        keys, versions = self._all_versions
        changed = [keys[place] for place in versions.take_changes()]
        containers, held = self._all_others
        if not are_identical(gc.get_referents(*containers), held):
            changed += self._take_changed_others()
        return changed

    def _take_changed_others(self) -> list[Key]:
        changed = []
        for key, (containers, held) in list(self._others.items()):
            if not are_identical(gc.get_referents(*containers), held):
                changed.append(key)
                self.add(key, containers)
        return changed
