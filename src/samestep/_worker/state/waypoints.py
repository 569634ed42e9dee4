"""Where the loaders inside an iterator stood a few items ago, so that another process need load only those items."""

import math
import weakref
from collections.abc import Container
from typing import Any, NamedTuple, Self

from samestep._worker.state import loaders
from samestep._worker.state.known_loader import KnownLoader
from samestep._worker.state.loaders import LoaderActivity
from samestep._worker.state.passes import Pass, PassPosition


class Stop(NamedTuple):
    """One loader's part of a waypoint."""

    begun_in: int  # the item whose fetch began the pass, or first used it
    position: PassPosition | None
    length: int = 0  # if there is no position, because the pass has ended


class Waypoint(NamedTuple):
    """The moment before an item is fetched. Loaders that can be skipped by index, or have just begun, have no stop."""

    item: int
    inputs: dict[str, Any]  # those that the iterator's fetches move
    stops: dict[str, Stop]  # by site


class Waypoints:
    """Those of one iterator. It may have held back a few batches, so the one that is kept lies a few items back."""

    def __init__(self) -> None:
        self.chosen: Waypoint | None = None
        self._newer: list[Waypoint] = []
        self._begun_in: dict[str, int] = {}  # by site
        self._passes: dict[str, tuple[Pass, KnownLoader]] = {}
        self._earlier_passes = weakref.WeakSet[Pass]()
        self._usual_sites: set[str] | None = None
        self._takes_turns = False  # its items come from different loaders
        self._is_ambiguous = False  # it takes turns between two passes from one site

    @property
    def has_loaders(self) -> bool:
        return bool(self._begun_in)

    def as_stored(self) -> tuple[Any, ...]:
        chosen = None
        if self.chosen:
            stops = {
                site: (stop.begun_in, stop.position.as_stored() if stop.position else None, stop.length)
                for site, stop in self.chosen.stops.items()
            }
            chosen = self.chosen.item, self.chosen.inputs, stops
        return chosen, self._begun_in, self._takes_turns, self._is_ambiguous

    @classmethod
    def from_stored(cls, stored: tuple[Any, ...]) -> Self:
        waypoints = cls()
        chosen, waypoints._begun_in, waypoints._takes_turns, waypoints._is_ambiguous = stored
        if chosen:
            item, inputs, stops = chosen
            for site, (begun_in, position, length) in stops.items():
                stops[site] = Stop(begun_in, PassPosition(*position) if position else None, length)
            waypoints.chosen = Waypoint(item, inputs, stops)
        return waypoints

    def take(self, item: int, inputs: dict[str, Any], moved: Container[str]) -> Waypoint | None:
        """None if no loader needs a stop, or if one can't have it."""
        stops = {}
        for site, begun_in in self._begun_in.items():
            found = self._passes.get(site) or loaders.latest_pass_of(site)
            if found is None or found[1].can_skip_by_index:
                continue
            its_pass, known = self._passes[site] = found
            if its_pass.length is not None:
                stops[site] = Stop(begun_in, None, its_pass.length)
            elif position := known.position_in(its_pass):
                stops[site] = Stop(begun_in, position)
            # Its sampler is moved by the count of its turns, which may depend on the generators that it draws from.
            has_uncertain_turns = self._takes_turns and not (its_pass.workers or its_pass.is_stream)
            if its_pass.obstacle or has_uncertain_turns:
                return None
        if self._is_ambiguous or not stops:
            return None
        return Waypoint(item, {name: state for name, state in inputs.items() if name in moved}, stops)

    def add(self, item: int, waypoint: Waypoint | None, activity: LoaderActivity, held_back: int) -> bool:
        """After the item's fetch, which may have `held_back` so many batches. Returns whether anything has changed."""
        has_changed = self._note_passes(item, activity) or bool(waypoint or self.chosen)
        if waypoint is None and (self._is_ambiguous or any(each.obstacle for each, _ in self._passes.values())):
            self._newer = []
            self.chosen = None
        if waypoint:
            self._newer.append(waypoint)
        batches = max(1, activity.batches)
        checked = max((each.checked_batches for each, _ in self._passes.values()), default=1)
        items_back = math.ceil(max(batches + held_back, checked) / batches)
        while self._newer and self._newer[0].item <= item + 1 - items_back:
            self.chosen = self._newer.pop(0)
        return has_changed

    def _note_passes(self, item: int, activity: LoaderActivity) -> bool:
        has_changed = False
        if item and not (self._takes_turns or activity.begun or activity.ended):
            self._takes_turns = has_changed = self._usual_sites not in (None, activity.used)
            self._usual_sites = activity.used
        for its_pass, known in activity.passes.items():
            site = its_pass.site
            earlier = self._passes.get(site)
            if earlier and earlier[0] is its_pass:
                continue
            has_changed = True
            self._is_ambiguous |= its_pass in self._earlier_passes
            self._passes[site] = its_pass, known
            if earlier:
                self._earlier_passes.add(earlier[0])
            if site in activity.begun or site not in self._begun_in:
                self._begun_in[site] = item
        return has_changed

    def leave_passes(self) -> None:
        for its_pass, known in self._passes.values():
            known.leave(its_pass)
