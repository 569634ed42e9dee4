"""What the commands' parsers share."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from samestep._protocol.errors import SamestepError, UsageError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?:\.\d*)?|\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


class Parser(argparse.ArgumentParser):
    """A command's parser. It has an example in its help, and raises UsageError where argparse would exit."""

    def __init__(self, command: str, description: str, example: str, **kwargs: Any) -> None:
        super().__init__(
            prog=f"samestep {command}",
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **kwargs,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def take_negative_values(self) -> None:
        """So that `--detect -5m` is refused for its sign, and not as a flag with no value."""
        self._negative_number_matcher = re.compile(r"-[\d.$]")

    def add_run(self) -> None:
        self.add_argument(
            "run", nargs="?", metavar="RUN", help="a run directory (default: the newest in ./samestep-runs)"
        )


def duration(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([smh]?)\s*", text)
    if not found or not 0 < float(found[1]) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration above zero, such as 90, 90s, 15m or 2h")
    return float(found[1]) * _SECONDS[found[2]]


def count(text: str) -> int:
    if not re.fullmatch(r"\s*\d+\s*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def amount(least: float, most: float, example: str, units: dict[str, float] | None = None) -> Callable[[str], float]:
    """A parser of numbers such as 4, 25,000 or 1.2e15, which refuses those outside the limits."""
    factors = units or {"": 1}

    def parse(text: str) -> float:
        found = re.fullmatch(rf"(-?)\$?({_NUMBER})\s*(\D*)", text.strip())
        if not found or found[3] not in factors or re.match("0+,", found[2]):
            raise argparse.ArgumentTypeError(f"can't read {text!r}; give {example}")
        value = float(found[2].replace(",", "")) * factors[found[3]]
        if found[1]:
            raise argparse.ArgumentTypeError(f"{text!r} is negative; give {example}")
        if not least <= value <= most:
            problem = "too small" if value < least else "too large"
            raise argparse.ArgumentTypeError(f"{text!r} is {problem}; give {example}")
        return value

    return parse


def span(least_s: float, most_s: float, example: str) -> Callable[[str], float]:
    return amount(least_s, most_s, example, dict(_SECONDS))


delay = span(0, 365 * 86400, "a duration from 0 to a year, such as 90s, 15m or 2h")
price = amount(0, 1000, "dollars for one GPU-hour, up to 1000, such as 2.50")


def write_page(path: str, page: str) -> None:
    try:
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise SamestepError(f"can't write {path} ({error.strerror}); give --html another file") from None
