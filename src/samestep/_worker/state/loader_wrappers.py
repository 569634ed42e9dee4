"""The objects that wrap a DataLoader, such as Accelerate's, and the numbers that they count passes with."""

import operator
import weakref
from typing import Any

from samestep._worker.state import data_objects

Counters = dict[str, dict[str, int | float]]  # by wrapper and name
_NUMBERS = frozenset({int, float})


class LoaderWrappers:
    def __init__(self, loader: weakref.ref[Any], site: str, unwrapped_sites: set[str]) -> None:
        """The search for wrappers is slow, so it is not repeated for a site in `unwrapped_sites`."""
        self._loader = loader
        self._site = site
        self._unwrapped_sites = unwrapped_sites
        self._wrappers: dict[str, weakref.ref[Any]] | None = None
        self._first_counters: Counters = {}
        self._values: list[Any] = []  # the numbers among their attributes, as of `counters_at_rest`
        self.counters_at_rest: Counters = {}  # as of the last capture, before a wrapper began its next pass

    def by_name(self) -> dict[str, Any]:
        """A subclass may count passes too, so the loader is among them."""
        if self._wrappers is None:
            is_unwrapped = self._site in self._unwrapped_sites
            found = {} if is_unwrapped else data_objects.find_wrappers(self._loader())
            if not found:
                self._unwrapped_sites.add(self._site)
            self._wrappers = {name: weakref.ref(wrapper) for name, wrapper in found.items()} | {"": self._loader}
            self._first_counters = {name: _numbers_in(wrapper()) for name, wrapper in self._wrappers.items()}
        return {name: wrapper() for name, wrapper in self._wrappers.items()}

    def capture(self) -> Counters:
        if self._have_counters_changed():
            self.counters_at_rest = self._changed_counters()
        return self.counters_at_rest

    def restore(self, counters: Counters) -> None:
        changed = self._changed_counters()
        for name, wrapper in self.by_name().items():
            first = {key: value for key, value in self._first_counters[name].items() if key in changed.get(name, ())}
            data_objects.attributes_of(wrapper).update(first | counters.get(name, {}))
        self.counters_at_rest = counters
        self._values = []

    def _changed_counters(self) -> Counters:
        changed = {
            name: dict(sorted(_numbers_in(wrapper).items() - self._first_counters[name].items()))
            for name, wrapper in self.by_name().items()
        }
        return {name: counters for name, counters in changed.items() if counters}

    def _have_counters_changed(self) -> bool:
        before = self._values
        self._values = now = [
            value
            for wrapper in self.by_name().values()
            for value in data_objects.attributes_of(wrapper).values()
            if type(value) in _NUMBERS
        ]
        return len(now) != len(before) or not all(map(operator.is_, now, before))


def _numbers_in(wrapper: object) -> dict[str, int | float]:
    return {name: value for name, value in data_objects.attributes_of(wrapper).items() if type(value) in _NUMBERS}
