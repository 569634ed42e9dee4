"""Reads what the workers of a drill's runs have noted of each step."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from samestep._protocol import drill


@dataclass
class Outline:
    """What a script does, and when. Each key is a number of steps done."""

    loading_s: dict[int, float] = field(default_factory=dict)
    evaluation_s: dict[int, float] = field(default_factory=dict)
    loops_begun: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class FirstDifference:
    step: int  # the one after which they differ, counted from 0 as incidents are
    rank: int
    tensors: list[str]

    def describe(self) -> str:
        more = f" and {len(self.tensors) - 1} more" if self.tensors[1:] else ""
        return f"step {self.step}, on rank {self.rank}, in {self.tensors[0]}{more}"


def _lines(folder: Path, rank: int) -> Iterator[drill.TraceLine]:
    decoder: msgspec.json.Decoder[drill.TraceLine] = msgspec.json.Decoder(drill.TraceLine)
    with suppress(FileNotFoundError), (folder / drill.trace_name(rank)).open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):
                yield decoder.decode(line)


def read_outline(folder: Path) -> Outline:
    """It is empty for a Trainer's plain run, in which nothing is marked."""
    outline = Outline()
    for line in _lines(folder, 0):
        match line:
            case drill.StepDone():
                outline.loading_s[line.steps_done - 1] = line.loading_s
            case drill.Evaluated():
                outline.evaluation_s.setdefault(line.steps_done, line.seconds)
            case drill.LoopBegun():
                outline.loops_begun.add(line.steps_done)
    return outline


def _steps(folder: Path, rank: int) -> Iterator[tuple[int, list[str], bytes]]:
    names: list[str] = []
    for line in _lines(folder, rank):
        if isinstance(line, drill.TensorNames):
            names = line.names
        elif isinstance(line, drill.StepDone):
            yield line.steps_done - 1, names, line.digests


def _by_name(names: list[str], digests: bytes) -> dict[str, bytes]:
    size = drill.DIGEST_BYTES
    return {name: digests[index * size : (index + 1) * size] for index, name in enumerate(names)}


def _first_on_rank(expected: Path, found: Path, rank: int) -> FirstDifference | None:
    by_step = {step: (names, digests) for step, names, digests in _steps(expected, rank)}
    for step, names, digests in _steps(found, rank):
        if by_step.get(step, (names, digests)) != (names, digests):
            theirs = _by_name(*by_step[step])
            differing = [name for name, ours in _by_name(names, digests).items() if theirs.get(name, ours) != ours]
            if differing:
                return FirstDifference(step, rank, differing)
    return None


def find_first_difference(expected: Path, found: Path, ranks: int) -> FirstDifference | None:
    differences = (_first_on_rank(expected, found, rank) for rank in range(ranks))
    return min(filter(None, differences), key=lambda difference: difference.step, default=None)
