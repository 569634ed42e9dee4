"""Tells which of this process's DataLoaders a saved state belongs to.

A loader is known by the statement that created it. A script may be edited between a checkpoint and its resume, so
the statement is identified without its line number, and the order of creation decides if the code has changed.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType

from samestep._snapshots import format1


@dataclass(frozen=True)
class Site:
    function: str
    line: int
    index: int  # among the function's lines that have code, so comments and blank lines don't count
    lines: int  # how many of those the function has

    @classmethod
    def of(cls, frame: FrameType) -> "Site":
        lines = sorted({line for _, _, line in frame.f_code.co_lines() if line})
        return cls(frame.f_code.co_name, frame.f_lineno, lines.index(frame.f_lineno), len(lines))

    @property
    def name(self) -> str:
        return f"{self.function}:{self.index}/{self.lines}"


def keys_of(site_names: Iterable[str]) -> list[str]:
    """A key for each loader. Those from one site are numbered."""
    seen: Counter[str] = Counter()
    keys = []
    for name in site_names:
        seen[name] += 1
        keys.append(f"{name}#{seen[name]}")
    return keys


def match_keys(saved: list[str], sites: list[Site], on_doubt: Callable[[str], None]) -> list[str | None]:
    """For each of `sites`, the key of its saved state, or None. Both lists have the newest loader first."""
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
        on_doubt(
            f"{sites[0].function}() was edited since the checkpoint and has another number of DataLoaders, "
            "so their generators were not restored"
        )
    return [key if key in saved else None for key in by_line]
