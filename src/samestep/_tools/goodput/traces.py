"""Reads a site's failure history: a row for each fault, or one for its start and one for its end."""

from collections import defaultdict, deque
from pathlib import Path

from samestep._protocol.errors import SamestepError
from samestep._tools.goodput.columns import ENDS, STARTS, words_of
from samestep._tools.goodput.replay import NodeOutage, Trace
from samestep._tools.goodput.tables import BadLine, Row, read_rows
from samestep._tools.goodput.times import BadValue, TimeReader

_LONGEST_S = 30 * 365 * 86400


def read_trace(path: Path, date_order: str | None = None) -> Trace:
    try:
        rows = read_rows(path.read_bytes())
        texts = [cell.text for row in rows for name, cell in row.cells.items() if name != "node"]
        reader = TimeReader(texts, date_order, has_semicolons=any(row.delimiter == ";" for row in rows))
        outages, times_s = _outages(rows, reader)
    except OSError as error:
        raise SamestepError(f"can't read {path} ({error.strerror}); give --trace a CSV or JSON file") from None
    except BadLine as error:
        raise SamestepError(f"{path}, {error}") from None
    if not outages:
        raise SamestepError(f"{path} holds no fault; give a row for each, under a header such as node,start,end")
    first_s = min(times_s)
    last_s = max(times_s)
    if reader.is_relative and first_s < last_s - first_s:
        first_s = 0.0  # the days are numbered from the start of the record
    if last_s == first_s:
        raise SamestepError(f"{path} covers no time, so it gives no failure rate; give a longer history")
    shifted = [NodeOutage(o.node, o.start_s - first_s, None if o.end_s is None else o.end_s - first_s) for o in outages]
    return Trace(shifted, last_s - first_s)


def _read(row: Row, name: str, reader: TimeReader) -> float:
    cell = row.cells.get(name)
    if not cell:
        raise BadLine(row.line, "it has no time; give one, or remove the row")
    try:
        return (reader.read_duration if name == "duration" else reader.read)(cell.text, cell.unit_s)
    except BadValue as error:
        raise BadLine(row.line, f"{cell.text[:60]!r} {error}") from None


def _is_end(row: Row) -> bool | None:
    """Whether the row's event ends a fault or starts one. None if its name says neither."""
    words = set(words_of(row.cells["event"].text)) if "event" in row.cells else set()
    words -= {"to", "from", "back"}
    if words & (STARTS - {"fail", "failed", "down"}):
        return False
    if words & ENDS:
        return True
    return False if words & (STARTS | {"fault", "failure"}) else None


def _outages(rows: list[Row], reader: TimeReader) -> tuple[list[NodeOutage], list[float]]:
    """The outages, and every time that the file names."""
    has_ends = any("end" in row.cells or "duration" in row.cells for row in rows)
    is_paired = not has_ends and any(map(_is_end, rows))
    timed = sorted(((_read(row, "start", reader), row) for row in rows), key=lambda pair: pair[0])
    if timed and timed[-1][0] - timed[0][0] > _LONGEST_S:
        middle_s = timed[len(timed) // 2][0]
        _, stray = max(timed, key=lambda pair: abs(pair[0] - middle_s))
        raise BadLine(
            stray.line, f"{stray.cells['start'].text!r} is decades from the other times; check it and its unit"
        )
    outages = _pair(timed) if is_paired else [_whole(start_s, row, reader) for start_s, row in timed]
    return outages, [at_s for at_s, _ in timed] + [outage.end_s for outage in outages if outage.end_s is not None]


def _node(row: Row) -> str:
    return row.cells["node"].text if "node" in row.cells else f"line {row.line}"


def _whole(start_s: float, row: Row, reader: TimeReader) -> NodeOutage:
    end_s = None
    if "end" in row.cells:
        end_s = _read(row, "end", reader)
    elif "duration" in row.cells:
        end_s = start_s + _read(row, "duration", reader)
    if end_s is not None and not 0 <= end_s - start_s <= _LONGEST_S:
        problem = "before it starts" if end_s < start_s else "decades later"
        raise BadLine(row.line, f"the fault ends {problem}; correct its end, or leave that empty")
    return NodeOutage(_node(row), start_s, end_s)


def _pair(timed: list[tuple[float, Row]]) -> list[NodeOutage]:
    outages: list[NodeOutage] = []
    open_s: dict[str, deque[float]] = defaultdict(deque)
    for at_s, row in sorted(timed, key=lambda pair: (pair[0], bool(_is_end(pair[1])))):
        if _is_end(row) is None or "node" not in row.cells:
            raise BadLine(row.line, "it needs a node, and fault_start or fault_end as its event_type")
        starts_s = open_s[_node(row)]
        if not _is_end(row):
            starts_s.append(at_s)
        elif starts_s:
            outages.append(NodeOutage(_node(row), starts_s.popleft(), at_s))
        else:
            raise BadLine(
                row.line, f"a fault on {_node(row)[:60]!r} ends that never started; add its start, or remove this"
            )
    return outages + [NodeOutage(node, start_s, None) for node, starts_s in open_s.items() for start_s in starts_s]
