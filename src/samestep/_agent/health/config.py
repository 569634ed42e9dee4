"""The operator's TOML file."""

import difflib
import re
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from samestep._protocol.errors import UsageError
from samestep._protocol.health import Action, HealthPolicySettings

Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(ge=1)]
Least = Annotated[float, Meta(ge=0)]
Word = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    window_s: Seconds = 600.0  # the counts below are within this
    ecc_errors: Count = 100
    nvlink_errors: Count = 100
    link_errors: Count = 100
    link_flaps: Count = 3
    sustained_s: Least = 30.0
    gpu_temperature_c: Count | None = None  # None: where the GPU itself slows down
    probe_timeout_s: Seconds = 60.0
    memory_gb_s: Least = 0.1
    fabric_gbit_s: Least = 0.0


class Check(Struct, frozen=True, forbid_unknown_fields=True):
    name: Word
    command: Annotated[tuple[Word, ...], Meta(min_length=1)]
    action: Action = Action.MOVE
    every_s: Seconds = 60.0


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    every_s: Seconds = 2.0
    spare_every_s: Seconds = 300.0
    kernel_log: Word = "/dev/kmsg"
    sysfs: Word = "/sys"
    ignore: tuple[str, ...] = ()
    move_for_congestion: bool = False  # a job's own traffic fills queues too
    limits: Limits = Limits()
    job: HealthPolicySettings = HealthPolicySettings()
    xid: dict[int, Action] = {}
    checks: tuple[Check, ...] = field(default=(), name="check")


_TABLES: dict[str, type[Struct]] = {"": Config, "limits": Limits, "job": HealthPolicySettings, "check": Check}
_KEY = r"""(?:[\w-]+|"[^"]*"|'[^']*')"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"

Place = tuple[str | int, ...]


def read_config(path: str | None) -> Config:
    if path is None:
        return Config()
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"can't read the health file {path}: {error.strerror}; check its path") from None
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    text = re.sub(r"\r+\n?", "\n", text).rstrip("\0\x1a")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    for place, problem in _problems(document):
        raise UsageError(f"{path}, line {_line_of(text, place)}: {problem}")
    return msgspec.convert(document, Config, str_keys=True)


def _problems(document: dict[str, Any]) -> Iterator[tuple[Place, str]]:
    for code, action in xids.items() if isinstance(xids := document.get("xid"), dict) else ():
        if not re.fullmatch(r"0|[1-9][0-9]*", code) or action not in list(Action):
            yield ("xid", code), f'give an Xid\'s number and one of {", ".join(Action)}, as in 31 = "move"'
    try:
        config = msgspec.convert(document, Config, str_keys=True)
    except msgspec.ValidationError as error:
        yield _explain(str(error))
        return
    names = [check.name for check in config.checks]
    for index, name in enumerate(names):
        if not shutil.which(program := config.checks[index].command[0]):
            yield (
                ("check", index, "command"),
                f"there is no program {program!r}; check its path, and that it is executable",
            )
        if name in names[:index]:
            yield ("check", index, "name"), f"two checks are called {name!r}; give each its own name"


def _explain(error: str) -> tuple[Place, str]:
    problem, _, at = error.partition(" - at `$")
    place: Place = tuple(int(word) if word.isdigit() else word for word in re.findall(r"\w+", at))
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        known = _TABLES[str(place[0]) if place else ""].__struct_encode_fields__
        close = difflib.get_close_matches(unknown[1], known, n=1)
        cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
        return (*place, unknown[1]), f"there is no key {unknown[1]!r}{f' in [{place[0]}]' if place else ''}; {cure}"
    name = ".".join(word for word in place if isinstance(word, str))
    cures = {"check.command": 'give a list, as in ["ping", "-c1", "nas"]', "check.action": f"use {', '.join(Action)}"}
    return place, f"{name} is wrong: {problem[0].lower()}{problem[1:]}; {cures.get(name, 'see docs/health.md')}"


def _line_of(text: str, place: Place) -> int:
    """tomllib keeps no positions. This finds the first line that spells out the most of the key's path."""
    table: Place = ()
    best, seen = (0, 1), dict[Place, int]()
    for number, line in enumerate(text.split("\n"), 1):
        if heading := re.match(rf"\s*(\[\[?)\s*({_DOTTED})\s*\]", line):
            here = table = _split(heading[2])
            if heading[1] == "[[":
                seen[here] = seen.get(here, -1) + 1
                here = table = (*here, seen[here])
        elif key := re.match(rf"\s*({_DOTTED})\s*=", line):
            here = table + _split(key[1])
        else:
            continue
        shared = next(
            (i for i, (a, b) in enumerate(zip(here, place, strict=False)) if a != b), min(len(here), len(place))
        )
        best = (shared, number) if shared > best[0] else best
    return best[1]


def _split(dotted: str) -> Place:
    return tuple(word.strip("\"'") for word in re.findall(_KEY, dotted))
