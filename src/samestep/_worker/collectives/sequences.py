"""Decides which collectives of background threads the ranks can still make together after a recovery.

A thread lags behind the script by an unknown amount, and a lost worker takes its backlog with it. So counting can't
line up a replacement's thread with its peers. Instead, each collective is tagged with its *origin*: the place at
which the script's thread handed over the work. That is the same on all ranks, and in a replay.

After a recovery each rank offers the tags that it can issue. A collective is made only if all members can.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from samestep._worker.collectives.ops import Op

LOG_BYTES = 16 << 20
LOG_ENTRIES = 256
_REMEMBERED_ORIGINS = 64


class Origin(NamedTuple):
    calls: int  # marked calls that had ended
    part: int  # rises from there to the end of the next call


class Tag(NamedTuple):
    origin: Origin
    number: int  # among the sequence's collectives of that origin

    @property
    def successor(self) -> "Tag":
        return Tag(self.origin, self.number + 1)


SETUP = Origin(-1, 0)
FIRST_TAG = Tag(SETUP, 0)


class SequenceOffer(Struct, array_like=True):
    floor: Tag = FIRST_TAG  # it can't issue anything earlier again
    need: Tag = FIRST_TAG  # it has the results of all that is earlier
    done: Tag | None = None  # the last that it got a true result of


class RankOffer(Struct, array_like=True):
    is_survivor: bool
    since: Origin  # from here on, the process has run all of the script
    replayed: frozenset[Origin]  # earlier places that it has handed over work at
    sequences: dict[str, SequenceOffer]


@dataclass(frozen=True)
class Terms:
    """What a sequence's members have agreed on for one generation. With no offers, nothing has failed yet."""

    name: str
    offers: tuple[RankOffer, ...] = ()

    def _of_sequence(self, offer: RankOffer) -> SequenceOffer:
        return offer.sequences.get(self.name) or SequenceOffer()

    def allow(self, tag: Tag, in_replay: bool = True) -> bool:
        return all(
            tag >= self._of_sequence(offer).floor
            and (tag.origin >= offer.since or (in_replay and tag.origin in offer.replayed))
            for offer in self.offers
        )

    def want_again(self, tag: Tag) -> bool:
        return self.allow(tag) and any(tag >= self._of_sequence(offer).need for offer in self.offers)

    def was_finished(self, tag: Tag) -> bool:
        return any(self._of_sequence(offer).done == tag for offer in self.offers)


@dataclass(eq=False)
class Turn:
    """One collective of a thread, or one whole save."""

    tag: Tag | None  # None if no one knows where its work came from
    op: Op | None = None
    saved_bytes: int = 0
    is_repeatable: bool = True
    started_in: int | None = None  # a generation
    is_lost: bool = False  # it gets no true result


@dataclass(eq=False)
class ThreadSequence:
    """The turns of this rank's threads on one group, in the order of their issue."""

    name: str
    ranks: tuple[int, ...]
    pending: list[Turn] = field(default_factory=list)
    _log: deque[Turn] = field(default_factory=deque)
    _log_bytes: int = 0
    _counts: dict[Origin, int] = field(default_factory=dict)
    _floor: Tag = FIRST_TAG
    _need: Tag = FIRST_TAG
    _done: Tag | None = None

    def add(self, origin: Origin | None, op: Op | None, saved_bytes: int = 0, is_repeatable: bool = True) -> Turn:
        tag = None
        if origin:
            tag = Tag(origin, self._counts.pop(origin, 0))
            self._counts[origin] = tag.number + 1
            if len(self._counts) > _REMEMBERED_ORIGINS:
                del self._counts[next(iter(self._counts))]
        self.pending.append(Turn(tag, op, saved_bytes, is_repeatable))
        return self.pending[-1]

    def finish(self, turn: Turn) -> None:
        """It is kept for a while, since a peer or its replacement may not have got the result."""
        self.pending.remove(turn)
        if turn.tag is None:
            return
        self._done = turn.tag
        self._need = max(self._need, turn.tag.successor)
        self._log.append(turn)
        self._log_bytes += turn.saved_bytes
        if turn.op is None or not turn.is_repeatable:
            self.forget_log()
        while self._log_bytes > LOG_BYTES or len(self._log) > LOG_ENTRIES:
            self._forget_oldest()

    def lose(self, turn: Turn) -> None:
        self.withdraw(turn)
        if turn.tag:
            self._floor = max(self._floor, turn.tag.successor)

    def withdraw(self, turn: Turn) -> None:
        """For a turn that no peer waits for."""
        turn.is_lost = True
        self.pending.remove(turn)

    def forget_log(self) -> None:
        while self._log:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        turn = self._log.popleft()
        assert turn.tag
        self._log_bytes -= turn.saved_bytes
        self._floor = max(self._floor, turn.tag.successor)

    def offer(self) -> SequenceOffer:
        for turn in [turn for turn in self.pending if turn.started_in is not None and not turn.is_repeatable]:
            self.lose(turn)
        need = min([self._need, *(turn.tag for turn in self.pending if turn.tag and turn.started_in is not None)])
        return SequenceOffer(self._floor, need, self._done)

    def to_repeat(self, terms: Terms) -> list[Turn]:
        return [turn for turn in self._log if turn.tag and terms.want_again(turn.tag)]
