"""What the columns of a failure history mean, from the words in their names."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from samestep._tools.goodput.times import UNITS_S

STARTS = {"start", "started", "begin", "began", "fail", "failed", "down", "from", "opened", "detected", "occurred"}
ENDS = {"end", "ended", "up", "to", "until", "repair", "repaired", "resolved", "recovered", "recovery", "restored"}
ENDS |= {"fixed", "closed", "returned", "back"}
_TIMES = {"time", "date", "datetime", "timestamp", "ts", "at", "on", "when", "utc", "local", "unix", "epoch"}
_FILLERS = {"event", "fault", "failure", "incident", "outage", "of", "in"}
_NODES = {"node", "nodename", "nodeid", "host", "hostname", "server", "machine", "instance"}
_DURATIONS = {"duration", "downtime", "ttr", "mttr"}


@dataclass(frozen=True)
class TableColumn:
    indices: list[int]  # two for a date and its time of day
    unit_s: float | None


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@cache
def _unit_s(name: str) -> float | None:
    return next((UNITS_S[word] for word in words_of(name) if word in UNITS_S), None)


@cache
def _meaning(name: str) -> str | None:
    words = words_of(name)
    rest = set(words) - UNITS_S.keys() - _TIMES - _FILLERS
    if rest & _NODES and rest <= _NODES | {"id", "name", "failed"}:
        return "node"
    if rest & _DURATIONS or (_unit_s(name) and rest in ({"repair"}, {"to", "repair"}, {"down"})):
        return "duration"
    if "".join(words) in ("event", "eventtype"):
        return "event"
    if not rest:
        return "time" if _unit_s(name) or _TIMES.intersection(words) else None
    if rest <= ENDS:
        return "end"
    return "start" if rest <= STARTS else None


def find_columns(names: list[str]) -> dict[str, TableColumn]:
    """By meaning: node, start, end, duration or event. A plain time is the start, if no other column is."""
    found: dict[str | None, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        found[_meaning(name)].append(index)
    found.setdefault("start", found.pop("time", []))
    columns = {}
    for meaning, indices in found.items():
        if meaning and indices:
            date = [index for index in indices if "date" in words_of(names[index])][:1]
            time = [index for index in indices if "time" in words_of(names[index])][:1]
            chosen = date + time if date and time and date != time else indices[:1]
            columns[meaning] = TableColumn(chosen, _unit_s(names[chosen[0]]))
    return columns
