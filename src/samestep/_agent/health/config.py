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

from samestep import _text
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
    port_gbit_s: Least = 0.0
    sustained_s: Least = 30.0
    gpu_temperature_c: Count | None = None  # None: where the GPU itself slows down
    probe_timeout_s: Seconds = 60.0
    memory_gb_s: Least = 0.1
    fabric_gbit_s: Least = 0.0


class Check(Struct, frozen=True, forbid_unknown_fields=True):
    """An operator's own program, which fails by its exit status."""

    name: Word
    command: Annotated[tuple[Word, ...], Meta(min_length=1)]
    action: Action = Action.MOVE
    every_s: Seconds = 60.0


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """The whole file. docs/health.md describes each key."""

    every_s: Seconds = 2.0
    spare_every_s: Seconds = 300.0
    kernel_log: Word = "/dev/kmsg"
    sysfs: Word = "/sys"
    verdict_file: Word = "/run/samestep/verdicts.json"  # from `samestep monitor --publish`
    ignore: tuple[str, ...] = ()
    move_for_congestion: bool = False  # a job's own traffic fills queues too
    limits: Limits = Limits()
    job: HealthPolicySettings = HealthPolicySettings()
    xid: dict[int, Action] = {}
    checks: tuple[Check, ...] = field(default=(), name="check")


_TABLES: dict[str, type[Struct]] = {"": Config, "limits": Limits, "job": HealthPolicySettings, "check": Check}
_KEY = r"""(?:[\w-]+|"[^"]*"|'[^']*')"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"

# Two names of one key in [job].
_REPAIR_KEY = "repair_replicas"
_REPAIR_STORED_KEY = "mend_twins"

KeyPath = tuple[str | int, ...]  # as in ("check", 0, "name")


def read_config(path: str | None) -> Config:
    if path is None:
        return Config()
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"can't read the health file {path}: {error.strerror}; check its path") from None
    # TOML forbids a lone carriage return, and the padding that some editors leave at the end.
    text = re.sub(r"\r+\n?", "\n", _text.decode(data)).rstrip("\0\x1a")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    for key_path, problem in _problems(document):
        raise UsageError(f"{path}, line {_line_of(text, key_path)}: {problem}")
    return _convert(document)


def _convert(document: dict[str, Any]) -> Config:
    job = document.get("job")
    if isinstance(job, dict):
        job = {_REPAIR_STORED_KEY if key == _REPAIR_KEY else key: value for key, value in job.items()}
        document = {**document, "job": job}
    return msgspec.convert(document, Config, str_keys=True)


def _problems(document: dict[str, Any]) -> Iterator[tuple[KeyPath, str]]:
    yield from _xid_problems(document.get("xid"))
    yield from _job_problems(document.get("job"))
    try:
        config = _convert(document)
    except msgspec.ValidationError as error:
        yield _explain(str(error))
        return
    names = set()
    for index, check in enumerate(config.checks):
        if not shutil.which(check.command[0]):
            problem = f"there is no program {check.command[0]!r}; check its path, and that it is executable"
            yield ("check", index, "command"), problem
        if check.name in names:
            yield ("check", index, "name"), f"two checks are called {check.name!r}; give each its own name"
        names.add(check.name)


def _xid_problems(table: object) -> Iterator[tuple[KeyPath, str]]:
    if not isinstance(table, dict):
        return
    for code, action in table.items():
        if not re.fullmatch(r"0|[1-9][0-9]*", code) or action not in list(Action):
            yield ("xid", code), f'give an Xid\'s number and one of {", ".join(Action)}, as in 31 = "move"'


def _job_problems(table: object) -> Iterator[tuple[KeyPath, str]]:
    if not isinstance(table, dict) or _REPAIR_KEY not in table:
        return
    if _REPAIR_STORED_KEY in table:
        problem = f"{_REPAIR_KEY} and {_REPAIR_STORED_KEY} are two names of one setting; keep only {_REPAIR_KEY}"
        yield ("job", _REPAIR_STORED_KEY), problem
    if not isinstance(table[_REPAIR_KEY], bool):  # msgspec's error would give the other name
        yield ("job", _REPAIR_KEY), f"job.{_REPAIR_KEY} is wrong: expected `bool`; use true or false"


def _explain(error: str) -> tuple[KeyPath, str]:
    """Rewords msgspec's error for the person who wrote the file."""
    problem, _, at = error.partition(" - at `$")
    key_path: KeyPath = tuple(int(word) if word.isdigit() else word for word in re.findall(r"\w+", at))
    unknown = re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL)
    if unknown:
        return (*key_path, unknown[1]), _explain_unknown_key(unknown[1], str(key_path[0]) if key_path else "")
    name = ".".join(word for word in key_path if isinstance(word, str))
    cures = {"check.command": 'give a list, as in ["ping", "-c1", "nas"]', "check.action": f"use {', '.join(Action)}"}
    return key_path, f"{name} is wrong: {problem[0].lower()}{problem[1:]}; {cures.get(name, 'see docs/health.md')}"


def _explain_unknown_key(key: str, table: str) -> str:
    stored = _TABLES[table].__struct_encode_fields__
    known = [_REPAIR_KEY if name == _REPAIR_STORED_KEY else name for name in stored]
    close = difflib.get_close_matches(key, {*known, *stored}, n=1)
    cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    where = f" in [{table}]" if table else ""
    return f"there is no key {key!r}{where}; {cure}"


def _line_of(text: str, key_path: KeyPath) -> int:
    """tomllib keeps no positions. This finds the first line that spells out the most of the key's path."""
    table: KeyPath = ()
    best_line = 1
    best_length = 0
    last_index: dict[KeyPath, int] = {}  # by array of tables
    for number, line in enumerate(text.split("\n"), 1):
        heading = re.match(rf"\s*(\[\[?)\s*({_DOTTED})\s*\]", line)
        key = re.match(rf"\s*({_DOTTED})\s*=", line)
        if heading:
            table = _split(heading[2])
            if heading[1] == "[[":
                last_index[table] = last_index.get(table, -1) + 1
                table = (*table, last_index[table])
        elif not key:
            continue
        here = table + _split(key[1]) if key else table
        length = _common_prefix_length(here, key_path)
        if length > best_length:
            best_line = number
            best_length = length
    return best_line


def _common_prefix_length(one: KeyPath, other: KeyPath) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length


def _split(dotted: str) -> KeyPath:
    return tuple(word.strip("\"'") for word in re.findall(_KEY, dotted))
