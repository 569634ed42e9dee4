"""How many pods to borrow from the cluster, and which to give back. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep._agent.schedulers.base import location_of
from samestep._coordinator.core.departures import Census

JOINS_WITHIN_S = 120.0  # once its container runs
STARTS_WITHIN_S = 900.0  # once it has a node; images are large
_FIRST_WAIT_S = 10.0
_LONGEST_WAIT_S = 600.0


@dataclass(frozen=True)
class Pod:
    """One that has not ended, and is not being deleted."""

    name: str
    is_borrowed: bool
    is_placed: bool
    is_running: bool
    is_queued: bool = False  # through Kueue


@dataclass(frozen=True)
class Orders:
    borrow: int = 0
    give_back: tuple[str, ...] = ()


class BorrowingPolicy:
    """Aims at the job's size plus its spares. Pods that may still join count, so none is asked for twice."""

    def __init__(self, spares: int) -> None:
        self._spares = spares
        self._joined: set[str] = set()  # ever; if the job doesn't know such a pod now, its node is lost
        self._since: dict[Pod, float] = {}
        self._awaited: set[str] = set()
        self._not_before = float("-inf")
        self._wait_s = _FIRST_WAIT_S

    def is_satisfied(self, census: Census) -> bool:
        """If so, the pods need not be listed."""
        self._joined.update(map(location_of, census.names))
        return not census.size or (self._shortfall(census) == 0 and not self._awaited)

    def _shortfall(self, census: Census) -> int:
        return census.size + self._spares - len(census.working) - len(census.spares)

    def decide(self, census: Census, pods: Sequence[Pod], now: float) -> Orders:
        self._since = {pod: self._since.get(pod, now) for pod in pods}
        new = [pod for pod in pods if pod.name not in self._joined]
        coming = [pod for pod in new if self._may_come(pod, now)]
        stuck = [pod.name for pod in new if pod.is_borrowed and pod not in coming]
        borrowed = [pod for pod in coming if pod.is_borrowed]
        self._note_arrivals({pod.name for pod in borrowed}, now)
        shortfall = self._shortfall(census)
        in_the_way = self._in_the_way(census, pods)
        if in_the_way:
            return Orders(0, (*stuck, in_the_way))
        if shortfall >= len(coming):
            return Orders(shortfall - len(coming) if now >= self._not_before else 0, tuple(stuck))
        # One that waits for a node is cheap to give up. One that has a node stays until the shortfall is really filled.
        needless = [pod.name for pod in borrowed if shortfall <= 0 or not pod.is_placed][: len(coming) - shortfall]
        return Orders(0, (*stuck, *needless, *self._surplus(census, pods, -shortfall)))

    def on_borrowed(self, name: str) -> None:
        self._awaited.add(name)

    def on_given_back(self, name: str) -> None:
        self._awaited.discard(name)

    def _may_come(self, pod: Pod, now: float) -> bool:
        if not pod.is_placed:
            return True
        return now - self._since[pod] < (JOINS_WITHIN_S if pod.is_running else STARTS_WITHIN_S)

    def _note_arrivals(self, still_coming: set[str], now: float) -> None:
        """Pods that end before they join must not be made as fast as they fail."""
        gone = self._awaited - still_coming
        self._awaited = still_coming
        if gone - self._joined:
            self._not_before = now + self._wait_s
            self._wait_s = min(2 * self._wait_s, _LONGEST_WAIT_S)
        elif gone:
            self._wait_s = _FIRST_WAIT_S

    def _in_the_way(self, census: Census, pods: Sequence[Pod]) -> str | None:
        """Kueue evicts a Job that has a Pending pod for long, so an idle borrowed pod gives its node up to that pod."""
        waiting = any(not (pod.is_borrowed or pod.is_placed) for pod in pods)
        leaving = {location_of(agent) for agent in census.spares} - {pod.name for pod in pods}
        if not waiting or leaving or not census.is_calm:
            return None
        queued = {pod.name for pod in pods if pod.is_borrowed and pod.is_queued}
        return min(queued.intersection(map(location_of, census.spares)), default=None)

    def _surplus(self, census: Census, pods: Sequence[Pod], extra: int) -> list[str]:
        """Gives back one pod at a time. If it holds ranks, they move to one of the job's own pods, which is idle."""
        is_one_leaving = {location_of(agent) for agent in census.working | census.spares} - {pod.name for pod in pods}
        if extra <= 0 or is_one_leaving or not census.is_calm:
            return []
        borrowed = {pod.name for pod in pods if pod.is_borrowed}
        idle = borrowed.intersection(map(location_of, census.spares))
        if idle:
            return [min(idle)]
        busy = borrowed.intersection(map(location_of, census.working))
        return [min(busy)] if busy and census.fresh_spares else []
