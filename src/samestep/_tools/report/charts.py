"""Where things go on the page's charts. Positions are percentages, so text keeps its size at any width."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from samestep._protocol.phrases import name_ranks
from samestep._tools.report import words
from samestep._tools.report.history import Case, RunHistory

MOST_LANES = 32  # a larger job has this many bands of ranks, each of which opens into lanes
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_NAMED_STAY = 7.0  # a narrower one has no room for its node's name

Ticks = list[tuple[float, str]]


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def tone(case: Case) -> str:
    return "lossy" if case.incident.steps_lost else "failure" if case.is_failure else "planned"


@dataclass(frozen=True)
class Mark:
    x: float
    width: float
    tone: str
    index: int  # of its incident on the page


@dataclass(frozen=True)
class Stay:
    x: float
    width: float
    node: str


@dataclass
class Lane:
    label: str
    marks: list[Mark]
    stays: list[Stay] = field(default_factory=list)
    inner: list["Lane"] = field(default_factory=list)
    note: str = ""


class Timeline:
    """One run's progress and lanes, on one time axis."""

    def __init__(self, story: RunHistory, wall_s: float, first_index: int, budget: int) -> None:
        """`budget` bounds the marks and stays in the lanes."""
        self.story, self._wall_s, self._budget = story, max(wall_s, 0.001), budget
        self.marks = [
            Mark(self._x(case.began_at), round(100 * case.pause_s / self._wall_s, 2), tone(case), first_index + index)
            for index, case in enumerate(story.cases)
        ]
        self.checkpoints = sorted({round(self._x(at), 1) for at, _ in story.checkpoints if self._x(at) <= 100})
        steps = [step for _, step in story.points] or [0]
        self._tick = int(round_step(max(1, (max(steps) - min(steps)) / 5)))
        self._low = min(steps) // self._tick * self._tick
        self._high = max(self._low + self._tick, -(-max(steps) // self._tick) * self._tick)
        self._hit: dict[int, list[int]] = defaultdict(list)  # by rank: its incidents
        self._hit_all = []
        for index, case in enumerate(story.cases):
            if 0 < len(case.incident.ranks) < story.world_size:
                for rank in case.incident.ranks:
                    self._hit[rank].append(index)
            else:
                self._hit_all.append(index)
        self.is_banded = story.world_size > 2 * MOST_LANES
        self.lanes = self._bands() if self.is_banded else self._rank_lanes()

    def _x(self, at: float) -> float:
        return round(100 * (at - self.story.began_at) / self._wall_s, 2)

    def _y(self, step: int) -> float:
        return round(100 * (self._high - step) / (self._high - self._low), 2)

    @property
    def line(self) -> str:
        return " ".join(dict.fromkeys(f"{self._x(at):g},{self._y(step):g}" for at, step in self.story.points))

    @property
    def step_ticks(self) -> Ticks:
        return [(self._y(step), f"{step:,}") for step in range(self._low, self._high + 1, self._tick)]

    @property
    def time_ticks(self) -> Ticks:
        least_s = self._wall_s / 7
        step_s = next((step for step in _TIME_STEPS_S if step >= least_s), 0) or round_step(least_s / 86400) * 86400
        unit, size = next(pair for pair in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if step_s >= pair[1])
        ticks_s = [index * step_s for index in range(int(self._wall_s / step_s) + 1)]
        return [(round(100 * at / self._wall_s, 2), f"{at / size:g} {unit}" if at else "0") for at in ticks_s]

    def _stays(self, rank: int) -> list[Stay]:
        rank_slots = self.story.rank_slots.get(rank, [])
        # A thousand workers in a row would each be thinner than a pixel.
        digits = 2 if len(rank_slots) <= 100 else 0
        starts = {round(self._x(at), digits) if index else 0.0: node for index, (at, node) in enumerate(rank_slots)}
        ends = [*list(starts)[1:], 100.0]
        stays = [Stay(x, round(end - x, 2), node) for (x, node), end in zip(starts.items(), ends, strict=False)]
        return [stay if stay.width >= _NAMED_STAY else Stay(stay.x, stay.width, "") for stay in stays]

    def _marks(self, indices: Sequence[int], most: int) -> list[Mark]:
        """Of those that fall on one spot, the gravest."""
        marks = [self.marks[index] for index in indices]
        if len(marks) <= most:
            return marks
        marks.sort(key=lambda mark: (("planned", "failure", "lossy").index(mark.tone), mark.width))
        return list({int(mark.x * most / 100): mark for mark in marks}.values())

    def _rank_lanes(self) -> list[Lane]:
        ranks = range(self.story.world_size)
        most = max(20, self._budget // max(1, len(ranks)))
        return [Lane(f"rank {r}", self._marks(self._hit[r] + self._hit_all, most), self._stays(r)) for r in ranks]

    def _bands(self) -> list[Lane]:
        size = 2 ** math.ceil(math.log2(self.story.world_size / MOST_LANES))
        alike: dict[int, dict[tuple[object, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank in sorted(self._hit):  # ranks that moved together share a lane
            nodes = tuple(node for _, node in self.story.rank_slots.get(rank, ()))
            alike[rank // size][tuple(self._hit[rank]), nodes].append(rank)
        bands, most = [], max(20, self._budget // MOST_LANES)
        for first in range(0, self.story.world_size, size):
            ranks, groups = range(first, min(first + size, self.story.world_size)), alike[first // size].values()
            indices = sorted({index for group in groups for index in self._hit[group[0]]})
            band = Lane(_label(ranks), self._marks(indices + self._hit_all, most // 3))
            left, shown = most, 0
            for group in groups:
                lane = Lane(_label(group), self._marks(self._hit[group[0]], most // 3), self._stays(group[0]))
                if (left := left - 2 - len(lane.marks) - len(lane.stays)) < 0:
                    break
                band.inner.append(lane)
                shown += len(group)
            struck = sum(map(len, groups))
            band.note = f"{words.counted(len(ranks) - struck, 'rank')} had no incident of their own."
            if shown < struck:
                band.note += f" For the other {struck - shown:,}, search the incidents below."
            bands.append(band)
        return bands


def _label(ranks: Sequence[int]) -> str:
    return words.clip(name_ranks(ranks).partition(" ")[2], 24)
