"""Changes a framework's objects for the length of one training, if we know its release."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samestep._import_hooks import FIRST_RELEASES, is_known_release

_MISSING = object()


def why_unknown(package: str, release: str) -> str:
    if is_known_release(package, release):
        return ""
    major, minor = FIRST_RELEASES[package]
    return f"samestep does not know {package} {release}; it knows {major}.{minor} and the {major}.x that are like it"


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name, _MISSING) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value
