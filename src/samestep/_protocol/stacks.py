"""Where workers stand in the script and in their groups, and the text that shows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from samestep._protocol.phrases import name_ranks

MOST_FRAMES = 100  # of a thread. It is also faulthandler's limit
MAIN_THREAD = "MainThread"
NATIVE_THREAD = "(not Python's)"  # such as autograd's, which runs the backward pass on a GPU
_MOST_NAMES_CHARS = 200
_MOST_NODES = 4


class StackFrame(Struct, frozen=True, gc=False):
    file: str
    line: int
    function: str


class ThreadStack(Struct, frozen=True, gc=False):
    name: str
    frames: tuple[StackFrame, ...]  # the most recent call first


class LastCollective(Struct, frozen=True, gc=False):
    """The last operation that a rank has issued in one process group. On a GPU it may not have begun to run."""

    group: str
    name: str
    count: int  # of its collectives in the group since the last recovery, without sends and receives
    peer: int | None = None  # of a send or a receive: its rank in the group


class WorkerStack(Struct, frozen=True, gc=False):
    """All that is known of where one worker stands."""

    threads: tuple[ThreadStack, ...] = ()
    collectives: tuple[LastCollective, ...] = ()
    is_waiting: bool = False  # for other ranks
    note: str = ""  # such as why there is no stack


class StackGroup(Struct, frozen=True, gc=False):
    """Ranks that stand at the same place. `stack` is that of the rank `shown`."""

    ranks: tuple[int, ...]
    nodes: tuple[str, ...]
    shown: int
    stack: WorkerStack
    role: str = ""  # such as "stuck"


@dataclass(frozen=True)
class StackDetail:
    """How much a text shows."""

    groups: int
    frames: int  # of each thread
    threads: int
    collectives: int
    group_chars: int


BRIEF = StackDetail(groups=4, frames=20, threads=2, collectives=8, group_chars=4000)  # for the job's console
STORED = StackDetail(groups=8, frames=60, threads=6, collectives=16, group_chars=8000)  # for the event log
FULL = StackDetail(groups=32, frames=MOST_FRAMES, threads=16, collectives=64, group_chars=64_000)


def describe_stacks(groups: Sequence[StackGroup], detail: StackDetail) -> str:
    """The first groups are the odd ones, and the last is the largest, so it leaves out those in between."""
    if len(groups) <= detail.groups:
        return "\n".join(_describe_group(group, detail) for group in groups)
    left_out = groups[detail.groups - 1 : -1]
    ranks = _name_some_ranks([rank for group in left_out for rank in group.ranks])
    first = [_describe_group(group, detail) for group in groups[: detail.groups - 1]]
    return "\n".join([*first, f"{ranks}: at other places, not shown", _describe_group(groups[-1], detail)])


def _name_some_ranks(ranks: Sequence[int]) -> str:
    text = name_ranks(ranks)
    if len(text) <= _MOST_NAMES_CHARS:
        return text
    return f"{text[:_MOST_NAMES_CHARS].rpartition(', ')[0]}, ... ({len(ranks):,} in all)"


def _describe_group(group: StackGroup, detail: StackDetail) -> str:
    stack = group.stack
    nodes = ", ".join(group.nodes) if len(group.nodes) <= _MOST_NODES else f"{len(group.nodes):,} nodes"
    facts = [group.role, "waiting for other ranks" if stack.is_waiting else "", stack.note]
    lines = [f"{_name_some_ranks(group.ranks)} on {nodes}: {'; '.join(filter(None, facts))}".removesuffix(": ")]
    whose = f" of rank {group.shown}" if len(group.ranks) > 1 else ""
    lines += [
        f"  last collective{whose} {_describe_collective(one)}" for one in stack.collectives[: detail.collectives]
    ]
    if len(stack.collectives) > detail.collectives:
        lines.append(f"  and in {len(stack.collectives) - detail.collectives} more groups")
    for thread in stack.threads[: detail.threads]:
        lines.append(f"  thread {thread.name}{whose} (most recent call first):")
        lines += _describe_frames(thread.frames, detail.frames)
    if len(stack.threads) > detail.threads:
        lines.append(f"  and {len(stack.threads) - detail.threads} more threads")
    text = "\n".join(lines)
    return text if len(text) <= detail.group_chars else text[: detail.group_chars].rpartition("\n")[0] + "\n    ..."


def _describe_collective(last: LastCollective) -> str:
    peer = "" if last.peer is None else f" with member {last.peer}"
    return f"in {last.group}: {last.name}{peer} (count {last.count})"


def _describe_frames(frames: Sequence[StackFrame], most: int) -> list[str]:
    """The outermost frames are kept too, since they are the script's own."""
    lines = [f'    File "{frame.file}", line {frame.line}, in {frame.function}' for frame in frames]
    if len(lines) <= most:
        return lines
    outer = most // 3
    return [*lines[: most - outer], f"    ... {len(lines) - most} more frames", *lines[-outer:]]
