"""Tells which of this process's DataLoaders a saved state belongs to.

A loader is known by the statement that created it. A script may be edited between a checkpoint and its resume, so
the statement is identified without its line number, and the order of creation decides if the code has changed.
A helper or a trainer makes all its loaders in one statement, and a replacement may have only some of them. So what a
loader holds and who asked for it count too.
"""

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import xxhash
from torch.utils.data import IterableDataset

from samestep._snapshots import format1

_CALLERS = 6
_EDITED = "{}() was edited since the checkpoint and has another number of DataLoaders, so their state was not restored"


@dataclass(frozen=True)
class Site:
    function: str
    line: int
    index: int  # among the function's lines that have code, so comments and blank lines don't count
    lines: int  # how many of those the function has

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
        return cls(frame.f_code.co_name, frame.f_lineno, bisect_left(lines, frame.f_lineno), len(lines))

    @property
    def name(self) -> str:
        return f"{self.function}:{self.index}/{self.lines}"


@dataclass(frozen=True)
class Identity:
    site: Site
    name: str  # of the site, and of what the loader holds
    callers: str  # the nearest first

    @property
    def long_name(self) -> str:
        return f"{self.name}#{self.callers}"

    @classmethod
    def of(cls, loader: Any, frame: FrameType) -> "Identity":
        site = Site.of(frame)
        kind = [type(loader.dataset).__name__, type(loader.sampler).__name__, loader.batch_size]
        if not isinstance(loader.dataset, IterableDataset):
            with suppress(Exception):
                kind.append(len(loader.dataset))
        return cls(site, f"{site.name}~{_digest(kind)}", "-".join(map(_digest, _callers_of(frame))))


def _digest(parts: object) -> str:
    return xxhash.xxh32_hexdigest(repr(parts).encode())


def _callers_of(frame: FrameType) -> list[str]:
    callers: list[str] = []
    while frame.f_back and frame.f_code.co_name != "<module>" and len(callers) < _CALLERS:
        frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith("samestep."):
            callers.append(frame.f_code.co_qualname + Site.of(frame).name)
    return callers


def keys_for(identities: Iterable[Identity]) -> list[str]:
    return keys_of(identity.long_name for identity in identities)


def name_in(key: str) -> str:
    return key.partition("#")[0]


def match(saved: list[str], live: list[Identity], on_doubt: Callable[[str], None]) -> list[str | None]:
    """For each of `live`, the key of its saved state, or None. Both lists have the newest loader first."""
    if saved and "~" not in saved[0]:
        return match_keys(saved, [identity.site for identity in live], on_doubt)
    matched = [key if key in saved else None for key in keys_for(live)]
    left = [key for key in saved if key not in matched]
    # The rest were made for other callers this time. Those that have the most callers in common go first.
    pairs = [(index, key) for index, each in enumerate(live) for key in left if name_in(key) == each.name]
    for index, key in sorted(pairs, key=lambda pair: -_callers_in_common(live[pair[0]], pair[1])):
        if not matched[index] and key not in matched:
            matched[index] = key
    for function in {identity.site.function for identity in live}:
        indices = [index for index, identity in enumerate(live) if identity.site.function == function]
        own = [key for key in saved if key.startswith(f"{function}:")]
        if own and not any(f"/{live[index].site.lines}~" in key for index in indices for key in own):
            keys = _match_edited(own, [live[index] for index in indices], on_doubt)
            for index, found in zip(indices, keys, strict=True):
                matched[index] = found
    return matched


def _callers_in_common(identity: Identity, key: str) -> int:
    return len(list(takewhile(bool, map(operator.eq, identity.callers.split("-"), key.split("#")[1].split("-")))))


def _match_edited(saved: list[str], live: list[Identity], on_doubt: Callable[[str], None]) -> list[str | None]:
    if len(saved) == len(live):
        return list(saved)
    saved_kinds = [name_in(key).rpartition("~")[2] for key in saved]
    kinds = [identity.name.rpartition("~")[2] for identity in live]
    if any(kind in saved_kinds and saved_kinds.count(kind) != kinds.count(kind) for kind in kinds):
        on_doubt(_EDITED.format(live[0].site.function))
        return [None] * len(live)
    by_kind = dict(zip(keys_of(saved_kinds), saved, strict=True))
    return [by_kind.get(kind) for kind in keys_of(kinds)]


def keys_of(site_names: Iterable[str]) -> list[str]:
    """A key for each loader. Those from one site are numbered."""
    seen: Counter[str] = Counter()
    keys = []
    for name in site_names:
        seen[name] += 1
        keys.append(f"{name}#{seen[name]}")
    return keys


def match_keys(saved: list[str], sites: list[Site], on_doubt: Callable[[str], None]) -> list[str | None]:
    """As `match`, for the keys in checkpoints of formats 1 and 2, which name only the site."""
    matched: dict[int, str | None] = {}
    for function in {site.function for site in sites}:
        indices = [index for index, site in enumerate(sites) if site.function == function]
        own_saved = [key for key in saved if key.startswith(f"{function}:")]
        keys = _match_in_function(own_saved, [sites[index] for index in indices], on_doubt)
        matched.update(zip(indices, keys, strict=True))
    return [matched[index] for index in range(len(sites))]


def _match_in_function(saved: list[str], sites: list[Site], on_doubt: Callable[[str], None]) -> list[str | None]:
    is_unedited = any(f"/{site.lines}#" in key for site in sites for key in saved)
    if is_unedited or not saved:
        return [key if key in saved else None for key in keys_of(site.name for site in sites)]
    if len(saved) == len(sites):
        return list(saved)
    by_line = keys_of(format1.loader_site(site.function, site.line) for site in sites)
    if not set(by_line) & set(saved):
        on_doubt(_EDITED.format(sites[0].function))
    return [key if key in saved else None for key in by_line]
