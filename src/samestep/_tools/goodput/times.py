"""Times as people and spreadsheets write them. What could mean two things is refused, never guessed."""

import re
import string
from collections.abc import Sequence
from datetime import UTC, datetime

from dateutil import parser

DAY_S = 86400.0
UNITS_S = {
    **dict.fromkeys(("ms", "millis", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), DAY_S),
}
# Not CST, IST or BST, each of which names several zones.
_ZONES_H = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONES_H |= {"JST": 9, "KST": 9, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d{1,2})([/.-]) ?(\d{1,2})\2 ?(\d{4}|\d\d)(?!\d)")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # which may be decimal, or for thousands
_WITH_FRACTION = re.compile(r"\d*([.,])\d+")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,. '])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_CLOCK_DURATION = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?")  # as in 2-03:30:00
_COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?")  # as in 20250314
_FIRST_UNIX_S = 1e8  # 1973
_MOST_DAYS = 1e5  # spreadsheets count from 1900


class BadValue(Exception):
    """Says what is wrong with a value, and the cure. The caller adds its line."""


def _zone(name: str | None, offset_s: int | None) -> int:
    if offset_s is not None:
        return offset_s
    name = name or "UTC"
    if name not in _ZONES_H:
        raise BadValue(f"has the zone {name}, which may mean several; write its offset, as in +08:00")
    return _ZONES_H[name] * 3600


def _decimal_mark_in(text: str) -> str | None:
    """The point or the comma, if the text is a number in which that mark can only be decimal."""
    digits = text.rstrip(string.ascii_letters).strip()
    grouped = _GROUPED_DIGITS.fullmatch(digits)
    if grouped:
        return grouped[2]
    found = _WITH_FRACTION.fullmatch(digits)
    return found[1] if found else None


class TimeReader:
    """Reads all times of one file in one way.

    The file as a whole shows whether the point or the comma is decimal, and whether the day or the month comes first.
    """

    def __init__(self, texts: Sequence[str], date_order: str | None, has_semicolons: bool) -> None:
        self._decimal_marks = set(filter(None, map(_decimal_mark_in, texts)))
        self._has_semicolons = has_semicolons  # as spreadsheets write CSV where the comma is decimal
        dates = list(filter(None, map(_DAY_AND_MONTH.search, texts)))
        orders = {"dmy" for found in dates if int(found[1]) > 12} | {"mdy" for found in dates if int(found[3]) > 12}
        if not orders and all(found[2] == "." for found in dates):
            orders = {"dmy"}
        self._order = date_order or (orders.pop() if len(orders) == 1 else None)
        self.is_relative: bool | None = None  # its times count from a start of the file's own

    def _is_decimal(self, mark: str) -> bool:
        """For a number such as 1.440 or 1,440."""
        if self._decimal_marks:
            return mark in self._decimal_marks
        if mark == "." and not self._has_semicolons:
            return True
        name = "point" if mark == "." else "comma"
        raise BadValue(f"may have a decimal {name}, or one for thousands; remove it, or add a 0 to the decimals")

    def _quantity(self, text: str, unit_s: float | None) -> tuple[float | None, float | None]:
        """The text's number, if it is one, and its own unit or else the column's."""
        number = text.rstrip(string.ascii_letters)
        suffix = text.removeprefix(number).lower()
        digits = number.strip()
        if suffix and suffix not in UNITS_S:
            return None, None
        either = _EITHER_MARK.fullmatch(digits)
        grouped = _GROUPED_DIGITS.fullmatch(digits)
        if grouped and not (either and self._is_decimal(either[1])):
            digits = digits.replace(grouped[1], "")
        value = float(digits.replace(",", ".")) if _NUMBER.fullmatch(digits) else None
        return value, UNITS_S.get(suffix, unit_s)

    def read_duration(self, text: str, unit_s: float | None) -> float:
        found = _CLOCK_DURATION.fullmatch(text)
        if found:
            return sum(float(part or 0) * size for part, size in zip(found.groups(), (DAY_S, 3600, 60, 1), strict=True))
        value, unit_s = self._quantity(text, unit_s)
        if value is None or value < 0 or unit_s is None:
            raise BadValue("is not a duration with a unit; write 90m or 1.5h, or name the column as in duration_h")
        return value * unit_s

    def read(self, text: str, unit_s: float | None) -> float:
        """A date as Unix time, or a number as seconds."""
        value, unit_s = (None, None) if _COMPACT_DATE.fullmatch(text) else self._quantity(text, unit_s)
        is_relative = value is not None and value * min(1, unit_s or 1) < _FIRST_UNIX_S
        if self.is_relative not in (None, is_relative):
            raise BadValue("is not written like the times before it; use dates throughout, or numbers")
        self.is_relative = is_relative
        if value is None:
            return self._read_date(text)
        if value < 0:
            raise BadValue("is negative; count from the start of the trace")
        if unit_s is None and is_relative and value > _MOST_DAYS:
            raise BadValue("is too large for days; give the unit in the column's name, as in start_s")
        if unit_s is None and not is_relative:  # Unix time, in seconds down to nanoseconds
            unit_s = next((unit for unit in (1, 1e-3, 1e-6) if value * unit < 1000 * _FIRST_UNIX_S), 1e-9)
        return value * (unit_s or DAY_S)

    def _read_date(self, text: str) -> float:
        found = _DAY_AND_MONTH.search(text)
        if found:  # dateutil would guess the order, date by date
            if self._order is None and found[1] != found[3]:
                raise BadValue("may have the day or the month first; give --date-order dmy or mdy")
            day, month = (found[1], found[3]) if self._order == "dmy" else (found[3], found[1])
            if int(month) > 12:
                raise BadValue(f"has no month {month}; check --date-order, or write it as in 2025-03-14")
            text = text.replace(found[0], f"{found[4] if found[4][2:] else '20' + found[4]}-{month:0>2}-{day:0>2}")
        text = re.sub(r"(\d+)[年년] ?(\d+)[月월] ?(\d+)[日일]", r"\1-\2-\3 ", text)
        text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)  # dateutil would turn the sign round, as POSIX does
        try:
            # What the text leaves out is taken from the default, so two defaults show whether the date is whole.
            one, other = (parser.parse(text, default=datetime(n, n, n), tzinfos=_zone) for n in (4, 8))
        except (ValueError, OverflowError):
            raise BadValue("is not a time; write it as in 2025-03-14 09:30") from None
        if one != other or one.year < 1970:
            raise BadValue("is not a whole date; write it as in 2025-03-14 09:30")
        return (one if one.tzinfo else one.replace(tzinfo=UTC)).timestamp()
