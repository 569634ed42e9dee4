"""Finding out what a script imports, without importing anything sooner than it would."""

import ast
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

_IMPORTS_SAMESTEP = re.compile(rb"^[^#\n]*\b(import [\w ,.]*?\bsamestep|from\s+samestep)\b", re.MULTILINE)
TITAN_RELEASES = ("0.2.2", "0.3.")
# By package: the first release whose Trainer we know. Later ones count up to the next major release.
FIRST_RELEASES = {"transformers": (5, 24), "lightning": (2, 6), "pytorch_lightning": (2, 6)}
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path


def mentions_samestep(source: Path) -> bool:
    text = source.read_bytes()
    return b"samestep" in text and _IMPORTS_SAMESTEP.search(text) is not None


def wants_integrations() -> bool:
    return os.environ.get("SAMESTEP_INTEGRATIONS") != "0"


def titan_release(main_file: Path) -> str | None:
    """If that is TorchTitan's own trainer: its version, from the installed package or from a checkout."""
    if main_file.resolve().parts[-2:] != ("torchtitan", "train.py"):
        return None
    root = main_file.resolve().parent.parent
    in_checkout = root / "assets" / "version.txt"
    if in_checkout.is_file():
        return in_checkout.read_text(errors="replace").strip()
    return next((found.version for found in distributions(name="torchtitan", path=[str(root)])), "of unknown version")


def is_known_titan(main_file: Path) -> bool:
    return wants_integrations() and (titan_release(main_file) or "").startswith(TITAN_RELEASES)


def is_known_release(package: str, release: str) -> bool:
    first = FIRST_RELEASES[package]
    numbers = tuple(map(int, re.findall(r"\d+", release)[:2]))
    return first <= numbers < (first[0] + 1,)


def mentions_trainer(source: Path) -> bool:
    """Whether the file uses a Trainer of Hugging Face or Lightning, in a release that we know."""
    if not wants_integrations():
        return False
    text = source.read_bytes()
    if not re.search(rb"Trainer|LightningCLI", text):
        return False
    try:
        packages = {"transformers" if name == "trl" else name for name in _owners_of_trainers(ast.parse(text))}
    except (SyntaxError, ValueError):
        return False  # Python will say what is wrong with it
    return any(
        is_known_release(package, found.version)
        for package in packages & FIRST_RELEASES.keys()
        for found in islice(distributions(name=package), 1)
    )


def _owners_of_trainers(tree: ast.AST) -> set[str]:
    """The packages from which something named like a Trainer is taken."""
    packages: dict[str, str] = {}  # by the name that an import binds
    uses = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                bound = alias.asname or alias.name.partition(".")[0]
                packages[bound] = (getattr(node, "module", None) or alias.name).partition(".")[0]
                uses.add((bound, alias.name))
        elif isinstance(node, ast.Attribute):
            uses.add((ast.unparse(node).partition(".")[0], node.attr))
    return {packages.get(root, "") for root, name in uses if name.endswith(("Trainer", "LightningCLI"))}


def is_known_trainer(main_file: Path) -> bool:
    return is_known_titan(main_file) or (main_file.is_file() and mentions_trainer(main_file))


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            vars(spec.loader).pop("exec_module", None)  # another hook on this module may have removed it
            execute(module)
            sys.meta_path.remove(self)
            self._action(module)

        spec.loader.exec_module = execute_then_act
        return spec  # type: ignore[no-any-return]


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module: now if it has been imported, and else as its import ends."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))
