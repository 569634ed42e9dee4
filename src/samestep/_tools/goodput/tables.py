"""The rows of a failure history in CSV or JSON, each with its line and its cells by what they mean."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from samestep._text import decode
from samestep._tools.goodput.columns import TableColumn, find_columns
from samestep._tools.goodput.times import UNITS_S

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_EMPTY_CELL = re.compile(r"|--?|[\u2013\u2014]|#?n/a|na[nt]?|null|none|\\n|open|ongoing", re.IGNORECASE)
_FOOTER_OR_COMMENT = re.compile(r"|#.*|(totals?|grand total|sum):*", re.IGNORECASE | re.DOTALL)
_JSON_START = re.compile(r"\s*(\[\s*(\]|\{|$)|\{)")
_JSON_VALUE = re.compile(r"[^\s,\[\]]")
_JSON_LIST_FIELD = re.compile(r'(?<!\\)"\s*:\s*(?=\[\s*\{)')
_json = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # so that cells are text, as in CSV


class BadLine(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True)
class TableCell:
    text: str
    unit_s: float | None  # from the column's name


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, TableCell]  # node, start, end, duration, event; without those that are empty
    delimiter: str | None  # None in JSON


def read_rows(data: bytes) -> list[Row]:
    text = unicodedata.normalize("NFKC", decode(data)).rstrip("\0\x1a")
    text = re.sub(r"(?m)^(```|//).*", "", re.sub(r"\r\n?", "\n", text))  # code fences and comments
    if "\0" in text or text.startswith("PK\x03\x04"):
        raise BadLine(1, "this is not text; save it as CSV, in UTF-8")
    return list(_json_rows(text, 0, len(text)) if _JSON_START.match(text) else _csv_rows(text))


def _row(line: int, columns: dict[str, TableColumn], values: list[str], delimiter: str | None = None) -> Row:
    cells = {}
    for meaning, column in columns.items():
        parts = [" ".join(values[index].split()).lstrip("'") for index in column.indices if index < len(values)]
        text = " ".join(part for part in parts if not _EMPTY_CELL.fullmatch(part))
        if text:
            cells[meaning] = TableCell(text, column.unit_s)
    return Row(line, cells, delimiter)


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record of a CSV file, with the line on which it begins."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    line = 1
    try:
        for values in reader:
            yield line, values
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"{error}; look for a quotation mark that is not closed") from None


def _units_in(row: Row) -> dict[str, float]:
    """By meaning, if the row has units in place of times, as one under a header may."""
    texts = {meaning: cell.text.strip("()[]").lower() for meaning, cell in row.cells.items() if meaning != "node"}
    if not all(text in UNITS_S for text in texts.values()):
        return {}
    return {meaning: UNITS_S[text] for meaning, text in texts.items()}


def _csv_rows(text: str) -> Iterator[Row]:
    """The header is the first row that names the most columns. `csv.Sniffer` is misled by the titles above one."""
    headers = [
        (line, delimiter, names)
        for delimiter in _DELIMITERS
        for line, names in islice(_split(text, delimiter), _MOST_TITLE_ROWS)
        if "start" in find_columns(names) and not re.search("[;\t]", "".join(names))
    ]
    if not headers:
        raise BadLine(1, "no row names a column of times; begin with a header such as node,start,end")
    header_line, delimiter, names = max(headers, key=lambda header: (len(find_columns(header[2])), -header[0]))
    columns = find_columns(names)
    for line, values in _split(text, delimiter):
        first = next(filter(None, map(str.strip, values)), "")
        if line <= header_line or values == names or _FOOTER_OR_COMMENT.fullmatch(first):
            continue
        if "".join(values[len(names) :]).strip():
            raise BadLine(line, f"it has more cells than the header; quote any that holds {delimiter!r}")
        if "\n" in values[-1] and values[-1].count(delimiter) >= len(names) - 1 > 0:
            raise BadLine(line, "its last cell runs on into other rows; close its quotation mark")
        row = _row(line, columns, values, delimiter)
        units_s = _units_in(row) if line == header_line + 1 else {}
        if units_s:
            columns |= {meaning: replace(columns[meaning], unit_s=unit_s) for meaning, unit_s in units_s.items()}
        else:
            yield row


def _json_rows(text: str, start: int, end: int) -> Iterator[Row]:
    """A list of objects, that list as a field of one object, or an object on each line.

    The objects are decoded one by one, because `json.loads` does not say on which line each stands.
    """
    line = 1
    counted = 0
    position = start
    while found := _JSON_VALUE.search(text, position, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            record, position = _json.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise BadLine(error.lineno, f"this is not valid JSON ({error.msg}); is the file whole?") from None
        except RecursionError:
            raise BadLine(line, "it is nested too deeply; give a list of faults") from None
        if not isinstance(record, dict):
            raise BadLine(line, 'each fault must be an object, such as {"node": "a", "start": "2025-03-14 09:30"}')
        fields = {name: value or "" for name, value in record.items() if isinstance(value, str | None)}
        columns = find_columns(list(fields))
        inner = None if "start" in columns else _JSON_LIST_FIELD.search(text, found.start(), position)
        if inner:
            yield from _json_rows(text, inner.end(), _json.raw_decode(text, inner.end())[1])
        else:
            yield _row(line, columns, list(fields.values()))
    if text[start:end].lstrip().startswith("[") and not text[start:end].rstrip().endswith("]"):
        raise BadLine(text.count("\n") + 1, "the list is not closed; is the file whole?")
