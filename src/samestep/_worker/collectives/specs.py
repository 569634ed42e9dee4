"""A process group as it stays through all generations, and its backends in one of them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from samestep._worker.collectives import gloo, nccl
from samestep._worker.collectives.exchange import Meeting
from samestep._worker.collectives.tree import Tree

# Hangs are the coordinator's to judge. A script's own short timeout would end a survivor that waits for a spare.
SHORTEST_TIMEOUT = timedelta(minutes=30)


class Cut(Exception):
    """The groups of this generation are gone."""


@dataclass(eq=False)
class GroupSpec:
    """What stays the same about a process group from one generation to the next."""

    name: str
    ranks: tuple[int, ...]
    rank: int
    backends: dict[str, str]  # by device type; none for the vote's lane, which is a Tree
    options: Any = None
    timeout: timedelta = SHORTEST_TIMEOUT
    closed: bool = False
    link: "Link | None" = None
    gpu: torch.device | None = None  # set once this rank has used the group's NCCL communicator
    pairs: "dict[int, GroupSpec]" = field(
        default_factory=dict
    )  # by peer: the lanes for lone sends and receives on NCCL
    is_pair: bool = False

    @property
    def patience(self) -> timedelta:
        return max(self.timeout, SHORTEST_TIMEOUT)

    @property
    def has_nccl(self) -> bool:
        return "nccl" in self.backends.values()

    def close(self) -> None:
        self.closed = True
        for pair in self.pairs.values():
            pair.close()


@dataclass(eq=False)
class Link:
    """One generation's backends for a lane. Building them blocks on absent peers, so a thread does it."""

    settled: threading.Event = field(default_factory=threading.Event)
    abandoned: threading.Event = field(default_factory=threading.Event)
    at_rest: threading.Event = field(default_factory=threading.Event)  # cut, and writing to no tensor any more
    on_rest: dict[object, Callable[[], None]] = field(default_factory=dict)
    meeting: Meeting | None = None
    has_all_members: bool = False  # from here on, connecting waits for no rank's script
    reconnects_nccl: bool = False
    native: Any = None
    error: BaseException | None = None
    listeners: set[gloo.Address] = field(default_factory=set)
    device_threads: set[str] = field(default_factory=set)
    communicator: nccl.Communicator | None = None
    tree: Tree | None = None
    builder: threading.Thread | None = None
    aborter: threading.Thread | None = None

    @property
    def threads(self) -> list[threading.Thread]:
        return [thread for thread in (self.builder, self.aborter) if thread]

    def abandon(self) -> None:
        """Wakes whoever waits for this link. NCCL's kernels go on until `abort`."""
        self.abandoned.set()
        self.settled.set()
        if self.meeting:
            self.meeting.give_up()
        if self.tree:
            self.tree.cut()
        if self.communicator:
            self.communicator.abandon()

    def abort(self) -> None:
        self.abandon()
        if self.communicator:
            self.aborter = self.communicator.abort() or self.aborter

    def wait(self) -> None:
        self.settled.wait()
        self._raise_for(self.error)

    def wait_for_nccl(self) -> None:
        assert self.communicator
        self.communicator.settled.wait()
        self._raise_for(self.communicator.error)

    def _raise_for(self, error: BaseException | None) -> None:
        if self.abandoned.is_set():
            raise Cut
        if error:
            raise error
