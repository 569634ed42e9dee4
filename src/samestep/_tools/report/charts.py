"""Where things go on the page's charts. Positions are percentages, so text keeps its size at any width."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from samestep._protocol.phrases import name_ranks
from samestep._tools.report import words
from samestep._tools.report.failures import all_incidents
from samestep._tools.report.history import IncidentRecord, RunHistory
from samestep._tools.report.time_breakdown import break_down_time

MOST_LANES = 32  # a larger job has this many bands of ranks, each of which opens into lanes
_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_LEAST_NAMED_WIDTH = 7.0  # a narrower span has no room for its node's name
_SHORT_NAME_CHARS = 12
_MOST_STALLS = 300

Ticks = list[tuple[float, str]]


def round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def tone(record: IncidentRecord) -> str:
    """The CSS class that colours an incident."""
    if record.has_lost_steps or record.is_fatal:
        return "lossy"
    return "failure" if record.is_failure else "planned"


def short_names(names: Collection[str]) -> dict[str, str]:
    """Leaves out the words that long names share at their start and end, since a cut would make them all look alike."""
    families: dict[str, list[list[str]]] = defaultdict(list)  # by first word
    for name in names:
        parts = re.split(r"(?=[-_.])|(?<=[a-zA-Z]{3})(?=\d)", name)
        families[parts[0]].append(parts)
    short = {}
    for family in families.values():
        start = _shared_words(family)
        end = _shared_words([parts[start:][::-1] for parts in family])
        for parts in family:
            name = "".join(parts)
            middle = "".join(parts[start : len(parts) - end]).lstrip("-_.")
            is_shortened = len(name) > _SHORT_NAME_CHARS and len(family) > 1
            short[name] = "…" * bool(start) + middle + "…" * bool(end) if is_shortened else name
    uses = Counter(short.values())
    return {name: text if uses[text] == 1 else name for name, text in short.items()}


def _shared_words(names: list[list[str]]) -> int:
    """How many they all begin with. Each name keeps at least one."""
    most = min(map(len, names)) - 1
    return next((index for index in range(most) if len({parts[index] for parts in names}) > 1), most)


@dataclass(frozen=True)
class IncidentMark:
    x: float
    width: float
    tone: str
    index: int  # of its incident on the page


@dataclass(frozen=True)
class NodeSpan:
    """The time that a rank spent in one worker, and that worker's node."""

    x: float
    width: float
    node: str
    label: str


@dataclass
class Lane:
    """A row of the timeline: a rank, or a band of ranks that opens into `inner` rows."""

    label: str
    marks: list[IncidentMark]
    spans: list[NodeSpan] = field(default_factory=list)
    inner: list["Lane"] = field(default_factory=list)
    note: str = ""


class Timeline:
    """One run's progress and lanes, on one time axis."""

    def __init__(self, history: RunHistory, wall_s: float, first_index: int, budget: int) -> None:
        """`budget` bounds the marks and spans in the lanes."""
        self.history = history
        self._wall_s = max(wall_s, 0.001)
        self._budget = budget
        records = all_incidents(history)
        self._labels = short_names({node for moves in history.placements.values() for _, node in moves})
        self.marks = [
            IncidentMark(
                self._x(record.began_at),
                round(100 * record.pause_s / self._wall_s, 2),
                tone(record),
                first_index + index,
            )
            for index, record in enumerate(records)
        ]
        longest = sorted(break_down_time(history).stalls, key=lambda span: span[0] - span[1])[:_MOST_STALLS]
        spans = ((self._x(began), round(self._x(ended) - self._x(began), 2)) for began, ended in longest)
        self.stalls = [(x, width) for x, width in spans if width >= 0.1]
        self._points = list(history.points)
        if history.live and history.points:
            self._points.append((history.began_at + wall_s, history.current_step))
        self.checkpoints = sorted({round(self._x(at), 1) for at, _ in history.checkpoints if self._x(at) <= 100})
        steps = [step for _, step in self._points] or [0]
        self._tick = int(round_step(max(1, (max(steps) - min(steps)) / 5)))
        self._low = min(steps) // self._tick * self._tick
        self._high = max(self._low + self._tick, -(-max(steps) // self._tick) * self._tick)
        self._incidents_of: dict[int, list[int]] = defaultdict(list)  # by rank: its incidents
        self._job_incidents = []
        for index, record in enumerate(records):
            if 0 < len(record.incident.ranks) < history.world_size:
                for rank in record.incident.ranks:
                    self._incidents_of[rank].append(index)
            else:
                self._job_incidents.append(index)
        self.is_banded = history.world_size > 2 * MOST_LANES
        self.lanes = self._bands() if self.is_banded else self._rank_lanes()

    def _x(self, at: float) -> float:
        return round(100 * (at - self.history.began_at) / self._wall_s, 2)

    def _y(self, step: int) -> float:
        return round(100 * (self._high - step) / (self._high - self._low), 2)

    @property
    def line(self) -> str:
        return " ".join(dict.fromkeys(f"{self._x(at):g},{self._y(step):g}" for at, step in self._points))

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

    def _spans(self, rank: int) -> list[NodeSpan]:
        placements = self.history.placements.get(rank, [])
        # A thousand workers in a row would each be thinner than a pixel.
        digits = 2 if len(placements) <= 100 else 0
        starts = {round(self._x(at), digits) if index else 0.0: node for index, (at, node) in enumerate(placements)}
        ends = [*list(starts)[1:], 100.0]
        spans = []
        for (x, node), end in zip(starts.items(), ends, strict=False):
            width = round(end - x, 2)
            spans.append(NodeSpan(x, width, node, self._labels[node] if width >= _LEAST_NAMED_WIDTH else ""))
        return spans

    def _marks(self, indices: Sequence[int], most: int) -> list[IncidentMark]:
        """The marks of these incidents. If there are too many, only the most severe at each position is kept."""
        marks = [self.marks[index] for index in indices]
        if len(marks) <= most:
            return marks
        marks.sort(key=lambda mark: (("planned", "failure", "lossy").index(mark.tone), mark.width))
        return list({int(mark.x * most / 100): mark for mark in marks}.values())

    def _rank_lanes(self) -> list[Lane]:
        ranks = range(self.history.world_size)
        most = max(20, self._budget // max(1, len(ranks)))
        return [
            Lane(f"rank {r}", self._marks(self._incidents_of[r] + self._job_incidents, most), self._spans(r))
            for r in ranks
        ]

    def _bands(self) -> list[Lane]:
        size = 2 ** math.ceil(math.log2(self.history.world_size / MOST_LANES))
        alike: dict[int, dict[tuple[object, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank in sorted(self._incidents_of):  # ranks that moved together share a lane
            nodes = tuple(node for _, node in self.history.placements.get(rank, ()))
            alike[rank // size][tuple(self._incidents_of[rank]), nodes].append(rank)
        bands = []
        most = max(20, self._budget // MOST_LANES)
        for first in range(0, self.history.world_size, size):
            ranks = range(first, min(first + size, self.history.world_size))
            groups = alike[first // size].values()
            indices = sorted({index for group in groups for index in self._incidents_of[group[0]]})
            band = Lane(_label(ranks), self._marks(indices + self._job_incidents, most // 3))
            left = most
            shown = 0
            for group in groups:
                lane = Lane(_label(group), self._marks(self._incidents_of[group[0]], most // 3), self._spans(group[0]))
                left -= 2 + len(lane.marks) + len(lane.spans)
                if left < 0:
                    break
                band.inner.append(lane)
                shown += len(group)
            affected = sum(map(len, groups))
            band.note = f"{words.counted(len(ranks) - affected, 'rank')} had no incident of their own."
            if shown < affected:
                band.note += f" For the other {affected - shown:,}, search the incidents below."
            bands.append(band)
        return bands


def _label(ranks: Sequence[int]) -> str:
    return words.clip(name_ranks(ranks).partition(" ")[2], 24)
