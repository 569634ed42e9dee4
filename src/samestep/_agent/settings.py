"""What the command line settles for an agent."""

import sys
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from samestep._agent.health.config import Config
from samestep._import_hooks import is_known_trainer, mentions_samestep
from samestep._protocol.program import Program

STDOUT = 1
STDERR = 2


@dataclass(frozen=True)
class LogSettings:
    directory: str | None
    redirects: tuple[int, ...]  # by local rank: STDOUT, STDERR, both or neither
    tee: tuple[int, ...]
    shown_ranks: frozenset[int]  # empty for all
    filters: dict[int, tuple[str, ...]]  # by stream
    prefix_template: str | None


@dataclass(frozen=True)
class AgentSettings:
    command: tuple[str, ...]
    is_module: bool
    no_python: bool
    python: str
    node: str
    is_named: bool  # by --node-name
    node_rank: int | None
    nodes: tuple[int, int]  # least and most
    workers: int
    spares: int
    role: str
    run_id: str
    master_addr: str
    master_port: int  # 0 for any
    max_restarts: int
    signals: tuple[str, ...]
    shutdown_timeout_s: float
    virtual_local_rank: bool
    numa_binding: str | None
    logs: LogSettings
    health: Config
    is_strict: bool = False
    is_transparent: bool = False
    source: bytes | None = None  # of a protected script, so that editing its file can't change a replacement
    program: Program = field(default_factory=Program)
    domain: str = ""  # its NVLink domain or rack

    @property
    def is_alone(self) -> bool:
        return self.nodes[1] == 1

    def uses_samestep(self) -> bool:
        """Judges by the main file alone. Workers tell the coordinator if they find more."""
        if self.is_transparent:
            return False
        source = self.main_file()
        return source is not None and (mentions_samestep(source) or is_known_trainer(source))

    def main_file(self) -> Path | None:
        if self.no_python:
            return None
        source = _module_source(self.command[0]) if self.is_module else Path(self.command[0])
        return source if source and source.is_file() else None


def _module_source(name: str) -> Path | None:
    """Finds the file without importing any package on the way, since that might import torch."""
    search_path: list[str] = [str(Path.cwd()), *sys.path]
    for part in [*name.split("."), "__main__"]:
        spec = PathFinder.find_spec(part, search_path)
        if spec is None or spec.submodule_search_locations is None:
            return Path(spec.origin) if spec and spec.origin else None
        search_path = list(spec.submodule_search_locations)
    return None
