"""The start-up check of a framework's release that we have not tested.

An integration relies on names that its framework does not promise to keep: its *seams*. Each integration lists them in
a `Seams`. The check finds a name, a parameter or a call that has gone. It can't find a change of meaning, so the user
is told to try the script in a drill.
"""

import inspect
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from samestep._compat.probe import find_missing_names
from samestep._integrations import host


@dataclass(eq=False)
class Seams:
    """The keys of each dict are paths like "package.module:Class.method", and the values are names between spaces."""

    package: str  # as pip knows it
    tested: tuple[str, ...]  # exact releases, oldest first
    # What a module or a class has. An attribute of a class's instances counts if one of the class's methods sets it.
    names: dict[str, str] = field(default_factory=dict)
    # All parameters of a function that we call or stand in for, in any order, without `self`.
    parameters: dict[str, str] = field(default_factory=dict)
    # What a function's code must still mention: the methods that we replace under it, or the variables that we read.
    mentions: dict[str, str] = field(default_factory=dict)
    _verdicts: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def why_refused(self, release: str) -> str:
        """Empty if we can work with the installed release. If that is untested, the user is told so, once."""
        release = release.partition("+")[0]
        if release in self.tested:
            return ""  # the check imports modules and reads their code, and a replacement has no time for that
        if release not in self._verdicts:
            self._verdicts[release] = self._check(release)
        return self._verdicts[release]

    def _check(self, release: str) -> str:
        tested = " or ".join(self.tested)
        changes = self.find_changes()
        if changes:
            return (
                f"{self.package} {release} has changed where samestep hooks into it: {'; '.join(changes)}. "
                f"Use {self.package} {tested}, or a newer samestep"
            )
        host.say(
            f"{self.package} {release} has all that samestep hooks into, but the tests use {tested}; "
            "try your script with `samestep drill`"
        )
        return ""

    def find_changes(self) -> list[str]:
        changes = [f"{name} is missing" for name in find_missing_names(self.names.items())]
        for path in {**self.parameters, **self.mentions}:
            changes += self._find_changes_in_function(path)
        return list(dict.fromkeys(changes))

    def _find_changes_in_function(self, path: str) -> Iterator[str]:
        title = path.replace(":", ".")
        try:
            function = inspect.unwrap(pkgutil.resolve_name(path))
        except ImportError as error:
            yield f"{path.partition(':')[0]} can't be imported ({error})"
            return
        except AttributeError:
            yield f"{title} is missing"
            return
        if path in self.parameters:
            expected = set(self.parameters[path].split())
            found = set(inspect.signature(function).parameters) - {"self"}
            yield from (f"{title}() no longer takes `{name}`" for name in sorted(expected - found))
            yield from (f"{title}() now takes `{name}`" for name in sorted(found - expected))
        mentioned = set(_names_in(function.__code__)) if hasattr(function, "__code__") else set()
        for name in self.mentions.get(path, "").split():
            if name not in mentioned:
                yield f"{title}() no longer uses `{name}`"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
