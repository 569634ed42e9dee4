"""The rows of a failure history in CSV or JSON, each with its line and its cells by what they mean."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

from samestep._tools.goodput.times import unit_in

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_json = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # so that cells are text, as in CSV
_JSON_VALUE = re.compile(r"[^\s,\[\]]")
_JSON_LIST = re.compile(r'(?<!\\)"\s*:\s*(?=\[\s*\{)')
_NOTHING = {
    "",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "n/a",
    "#n/a",
    "na",
    "nan",
    "nat",
    "null",
    "none",
    "\\n",
    "open",
    "ongoing",
}

_WHEN = {"time", "date", "datetime", "timestamp", "ts", "at", "on", "when", "utc", "local", "unix", "epoch", "of", "in"}
_FAULT = {"event", "fault", "failure", "incident", "outage"}
STARTS = {"start", "started", "begin", "began", "fail", "failed", "down", "from", "opened", "detected", "occurred"}
ENDS = {"end", "ended", "up", "to", "until", "repair", "repaired", "resolved", "recovered", "recovery", "restored"}
ENDS |= {"fixed", "closed", "returned", "back"}
_NODES = {"node", "nodename", "nodeid", "host", "hostname", "server", "machine", "instance"}
_LENGTHS = {"duration", "downtime", "ttr", "mttr"}


class BadLine(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True)
class Cell:
    text: str
    unit_s: float | None  # from the column's name


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, Cell]  # node, start, end, duration, event; without those that are empty


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@cache
def _meaning(name: str) -> str | None:
    words = words_of(name)
    has_unit = unit_in(words) is not None
    rest = {word for word in words if unit_in([word]) is None} - _WHEN - _FAULT
    if rest & _NODES and rest <= _NODES | {"id", "name", "failed"}:
        return "node"
    if rest & _LENGTHS or (has_unit and rest in ({"repair"}, {"to", "repair"}, {"down"})):
        return "duration"
    if rest and rest <= ENDS:
        return "end"
    if rest and rest <= STARTS:
        return "start"
    if words in (["event"], ["event", "type"], ["eventtype"]):
        return "event"
    return "time" if not rest and (has_unit or set(words) & _WHEN - {"of", "in"}) else None


def _columns(names: list[str]) -> dict[str, list[int]]:
    columns: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if meaning := _meaning(name):
            columns.setdefault(meaning, []).append(index)
    if times := columns.pop("time", None):
        columns.setdefault("start", times)
    for meaning, indices in columns.items():  # several only for a date and its time of day
        dates, times = ([i for i in indices if word in words_of(names[i])][:1] for word in ("date", "time"))
        columns[meaning] = dates + times if dates and times and dates != times else indices[:1]
    return columns


def _row(line: int, names: list[str], columns: dict[str, list[int]], values: list[str]) -> Row:
    cells = {}
    for meaning, indices in columns.items():
        texts = [" ".join(values[index].split()).lstrip("'") for index in indices if index < len(values)]
        if text := " ".join(text for text in texts if text.lower() not in _NOTHING):
            cells[meaning] = Cell(text, unit_in(words_of(names[indices[0]])))
    return Row(line, cells)


def read_rows(data: bytes) -> list[Row]:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if is_wide else "utf-8-sig", errors="replace").read()
    text = re.sub(r"(?m)^(```|//).*", "", unicodedata.normalize("NFKC", text).rstrip("\0\x1a"))
    if "\0" in text or data.startswith(b"PK\x03\x04"):
        raise BadLine(1, "this is not text; save it as CSV, in UTF-8")
    return list(_json_rows(text) if re.match(r"\s*(\[\s*(\]|\{|$)|\{)", text) else _csv_rows(text))


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"), 1
    try:
        for values in reader:
            yield line, values
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"{error}; look for a quotation mark that is not closed") from None


def _csv_rows(text: str) -> Iterator[Row]:
    heads = [
        (len(columns), -line, delimiter, names, columns)
        for delimiter in _DELIMITERS
        for line, names in islice(_split(text, delimiter), _MOST_TITLE_ROWS)
        if "start" in (columns := _columns(names)) and not any(mark in "".join(names) for mark in ";\t")
    ]
    if not heads:
        raise BadLine(1, "no row names a column of times; begin with a header such as node,start,end")
    _, before, delimiter, names, columns = max(heads, key=lambda head: head[:2])
    for line, values in _split(text, delimiter):
        filled = [value.strip() for value in values if value.strip()]
        if line <= -before or not filled or values == names or filled[0].startswith("#"):
            continue
        if any(value.strip() for value in values[len(names) :]):
            raise BadLine(line, f"it has more cells than the header; quote any that holds {delimiter!r}")
        if any(value.count("\n") and value.count(delimiter) >= len(names) - 1 > 0 for value in values[-1:]):
            raise BadLine(line, "its last cell runs on into other rows; close its quotation mark")
        if filled[0].lower().rstrip(":") not in ("total", "totals", "grand total", "sum"):
            yield _row(line, names, columns, values)


def _json_rows(text: str) -> Iterator[Row]:
    """A list of objects, that list as a field of one object, or an object on each line."""
    at, line, counted = 0, 1, 0
    while found := _JSON_VALUE.search(text, at):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            record, at = _json.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise BadLine(error.lineno, f"this is not valid JSON ({error.msg}); is the file whole?") from None
        except RecursionError:
            raise BadLine(line, "it is nested too deeply; give a list of faults") from None
        if not isinstance(record, dict):
            raise BadLine(line, 'each fault must be an object, such as {"node": "a", "start": "2025-03-14 09:30"}')
        plain = {name: value or "" for name, value in record.items() if isinstance(value, str | None)}
        if "start" not in (columns := _columns(list(plain))) and (inner := _JSON_LIST.search(text, counted, at)):
            skipped = "\n" * text.count("\n", 0, inner.end())
            yield from _json_rows(skipped + text[inner.end() : _json.raw_decode(text, inner.end())[1]])
        else:
            yield _row(line, list(plain), columns, list(plain.values()))
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        raise BadLine(text.count("\n") + 1, "the list is not closed; is the file whole?")
