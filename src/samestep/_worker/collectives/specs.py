"""What stays the same about a process group from one generation to the next."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from samestep._protocol.points import to_spans
from samestep._transport.stack_file import Tally

# Hangs are the coordinator's to judge. A script's own short timeout would end a survivor that waits for a spare.
SHORTEST_TIMEOUT = timedelta(minutes=30)
_MOST_SPANS_NAMED = 6


@dataclass(eq=False)
class GroupSpec:
    name: str
    ranks: tuple[int, ...]
    rank: int
    backends: dict[str, str]  # by device type; none for the commit vote's group, which is a Tree
    options: Any = None
    timeout: timedelta = SHORTEST_TIMEOUT
    is_closed: bool = False
    gpu: torch.device | None = None  # set once this rank has used the group's NCCL communicator
    pairs: "dict[int, GroupSpec]" = field(default_factory=dict)  # by peer: for lone sends and receives on NCCL
    is_pair: bool = False
    identity: str = ""  # of one of the script's groups: the same in every process, and in every replacement
    is_late: bool = False  # it was made after the set-up, so a replacement may never make it
    used_in: int | None = None  # the last generation in which this rank has used it
    tally: Tally = field(default_factory=Tally)  # its last collective, for explaining a hang

    @property
    def backend_timeout(self) -> timedelta:
        return max(self.timeout, SHORTEST_TIMEOUT)

    @property
    def has_nccl(self) -> bool:
        return "nccl" in self.backends.values()

    @property
    def has_gloo(self) -> bool:
        return "gloo" in self.backends.values()

    @property
    def can_connect_ahead(self) -> bool:
        """Not the vote's group, by which ranks wait for each other's return to the job.

        Nor one on NCCL that this rank has not used: a warm-up may yet use it, and then it must connect at once.
        """
        return bool(self.backends) and (self.gpu is not None or not self.has_nccl)

    def describe(self) -> str:
        """The same in all members. Groups of the same ranks are numbered in the order in which they were made."""
        spans = [range(*span) for span in to_spans(self.ranks)]
        members = ", ".join([*map(_name_span, spans[:_MOST_SPANS_NAMED]), *["..."] * (len(spans) > _MOST_SPANS_NAMED)])
        number = self.identity.rpartition("-")[2]
        backends = "+".join(sorted(set(self.backends.values())))
        return f"{backends} group{'' if number in ('', '0') else f' #{number}'} of ranks {members}"

    def keep_tally_in(self, tally: Tally) -> None:
        self.tally = tally

    def make_name_unique(self, use_count: int) -> None:
        """torch reuses names after `destroy_process_group()`, and gives one name to groups that don't overlap."""
        self.name = f"{self.name}.{use_count}.{self.ranks[0]}"

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def note_use(self, generation: int) -> bool:
        """Returns whether it is the first in that generation."""
        is_first = self.used_in != generation
        self.used_in = generation
        return is_first

    def note_nccl_use(self, gpu: torch.device) -> None:
        self.gpu = gpu

    def add_pair(self, peer: int, gpu: torch.device) -> "GroupSpec":
        low, high = sorted((self.rank, peer))
        ranks = self.ranks[low], self.ranks[high]
        name = f"{self.name}:{low}-{high}"
        rank = int(self.rank == high)
        self.pairs[peer] = GroupSpec(name, ranks, rank, {"cuda": "nccl"}, self.options, gpu=gpu, is_pair=True)
        return self.pairs[peer]

    def close(self) -> None:
        self.is_closed = True
        for pair in self.pairs.values():
            pair.close()

    def reopen(self) -> None:
        self.is_closed = False
        for pair in self.pairs.values():
            pair.reopen()


def _name_span(span: range) -> str:
    if span.step == 1 and len(span) > 1:
        return f"{span[0]}-{span[-1]}"
    return ", ".join(map(str, span)) if len(span) < 5 else f"{span[0]}, {span[1]}, ..., {span[-1]}"
