"""Says which groups of different processes are one group, even if a replacement has skipped code that made groups.

torch names a group by how many the process has made, which a replacement can't know. Here an identity is a group's
*family*, which is its ranks and backends, and its number in that family. Snapshots carry the number that each line of
the script made last.

That leaves one doubt. When a replacement makes a group at a line that has made one before, its peers may do the same,
or they may keep the old one in a cache. So at the group's first use it asks which one they are using.
"""

import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from types import FrameType

from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.notes import PeerNotes
from samestep._worker.collectives.places import ScriptPlace, Stretch
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import GroupSpec

_UNKNOWN = -1
_EXPLAIN_AFTER_S = 15.0


@dataclass(eq=False)
class GroupIdentity:
    """Of one group that the script holds."""

    family: str
    site: str  # where it was made, or "" in the set-up, which every process runs
    spec: GroupSpec
    number: int = _UNKNOWN  # unknown for one that was made offline
    follows: int = _UNKNOWN  # what that site made before
    may_be: dict[int, str] = field(default_factory=dict)  # the lost worker's groups that peers may use in its place
    where: str = "mid-run"  # for messages

    @property
    def name(self) -> str:
        return f"{self.family}-{self.number}"

    @property
    def is_settled(self) -> bool:
        return self.number != _UNKNOWN and not self.may_be


class Identities:
    def __init__(
        self,
        pool: CommunicatorPool,
        notes: PeerNotes,
        locate: Callable[[], ScriptPlace],
        count_tries: Callable[[], int],
    ) -> None:
        self.latest: dict[str, int] = {}  # by site
        self._pool = pool
        self._notes = notes
        self._locate = locate
        self._count_tries = count_tries
        self._lock = threading.RLock()
        self._made_in_setup: Counter[str] = Counter()
        self._specs: dict[str, GroupSpec] = {}
        self._held: dict[str, GroupIdentity] = {}  # by site: the last that this process has made or been given
        self._place: tuple[int, bool] | None = None
        self._try = 0
        self._uses: Counter[str] = Counter()  # by family: the late groups that have been used in one generation
        self._uses_in = -1
        self._awaited: tuple[GroupIdentity, float] | None = None
        self._made_here: dict[str, GroupIdentity] = {}  # by site: in this call, or since the last
        self._repeats: Counter[str] = Counter()  # by line: in this try

    def adopt(self, latest: dict[str, int]) -> None:
        self.latest = latest

    def for_new_group(self, wanted: GroupSpec, backends: dict[str, str]) -> GroupIdentity:
        family = blake2b(repr((wanted.ranks, sorted(backends.items()))).encode(), digest_size=6).hexdigest()
        place = self._locate()
        with self._lock:
            if place.stretch is Stretch.SETUP:
                identity = GroupIdentity(family, "", wanted)
                self._bind(identity, self._made_in_setup[family])
                self._made_in_setup[family] += 1
                return identity
            site = self._find_site(family, (place.calls, place.is_in_call))
            if place.is_offline:
                identity = self._held[site] = GroupIdentity(family, site, wanted)
                return identity
            if site not in self._made_here:
                self._made_here[site] = self._make(GroupIdentity(family, site, wanted))
            identity = self._made_here[site]  # a redo gets the same, since some ranks did not get this far before
            identity.spec.reopen()
            return identity

    def for_carried_group(self, wanted: GroupSpec, family: str, site: str, number: int, is_open: bool) -> GroupIdentity:
        identity = GroupIdentity(family, site, wanted, number)
        with self._lock:
            if not is_open:
                wanted.close()
            elif number != _UNKNOWN:
                self._bind(identity, number)
            self._held.setdefault(site, identity)
        return identity

    def _find_site(self, family: str, place: tuple[int, bool]) -> str:
        if place != self._place:
            self._made_here = {}
        if (place, self._count_tries()) != (self._place, self._try):
            self._repeats.clear()
        self._place = place
        self._try = self._count_tries()
        stack = _stack()
        line = f"{family} {zlib.crc32(repr(stack[:1]).encode()):x} {zlib.crc32(repr(stack).encode()):x}"
        self._repeats[line] += 1
        return f"{line} {self._repeats[line]}"

    def _make(self, identity: GroupIdentity) -> GroupIdentity:
        self.bind_replayed()
        identity.where = next((f"{name}, line {line}" for name, line in _stack()), identity.where)
        before = self._held.get(identity.site)
        if before:
            before.may_be = {}  # this line does make a new group each time
        identity.follows = self.latest.get(identity.site, _UNKNOWN)
        if before is None:
            identity.may_be = self._find_candidates(identity.site)
        self._held[identity.site] = identity
        self._bind_as_latest(identity, self._next_number(identity.family))
        return identity

    def _find_candidates(self, site: str) -> dict[int, str]:
        """With no group from this site, a library's cache may still have been filled for another caller."""
        alike = [site] if site in self.latest else [each for each in self.latest if _maker_of(each) == _maker_of(site)]
        return {self.latest[each]: each for each in alike if each not in self._held}

    def _next_number(self, family: str) -> int:
        after = [number + 1 for site, number in self.latest.items() if site.startswith(family)]
        return max([self._made_in_setup[family], *after])

    def _bind_as_latest(self, identity: GroupIdentity, number: int) -> None:
        self.latest = self.latest | {identity.site: number}
        self._bind(identity, number)

    def _bind(self, identity: GroupIdentity, number: int) -> None:
        identity.number = number
        self._specs = {name: spec for name, spec in self._specs.items() if self._pool.holds(spec)}
        if identity.name not in self._specs:
            name = identity.name
            spec = replace(identity.spec, name=name, identity=name, is_late=bool(identity.site), pairs={})
            self._specs[name] = spec
            self._pool.add(spec)
        identity.spec = self._specs[identity.name]

    def bind_replayed(self) -> None:
        """Once a replacement has joined: what it made offline is what the lost worker made there last."""
        with self._lock:
            for identity in self._held.values():
                self._bind_if_replayed(identity)

    def _bind_if_replayed(self, identity: GroupIdentity) -> None:
        if identity.number != _UNKNOWN or identity.spec.is_closed:
            return
        if identity.site in self.latest:
            self._bind(identity, self.latest[identity.site])
        elif candidates := self._find_candidates(identity.site):
            identity.may_be = candidates
            self._bind(identity, max(candidates))
        else:
            self._bind_as_latest(identity, self._next_number(identity.family))

    def settle(self, identity: GroupIdentity, peer: int | None, is_in_order: bool) -> None:
        """Before a collective that reaches other ranks. Raises Aborted if a failure leaves the doubt open.

        `is_in_order` if all members issue it in the script's thread, and so at the same place among their others.
        """
        with self._lock:
            self._bind_if_replayed(identity)
        generation = self._pool.generation
        topic = f"{identity.family}-{identity.follows}"
        if identity.follows == _UNKNOWN:
            topic = self._topic_of_next_use(identity.family, generation) if is_in_order else ""
        if not (identity.may_be and topic):
            identity.may_be = {}
            return
        self._awaited = identity, time.monotonic()
        self._notes.post(generation, {topic: b"%d" % _UNKNOWN})
        ranks = identity.spec.ranks
        asked = ranks if peer is None else [ranks[peer]]
        answers = (int(self._notes.read(generation, topic, [rank])[0]) for rank in asked)
        number = next((answer for answer in answers if answer != _UNKNOWN), identity.number)
        with self._lock:
            if number in identity.may_be:  # the peers have made none here
                self.latest = {site: last for site, last in self.latest.items() if site != identity.site}
                self._held.pop(identity.site, None)
                identity.site = identity.may_be[number]
                self._held[identity.site] = identity
                self._bind_as_latest(identity, number)
            elif identity.follows != _UNKNOWN:
                self._bind_as_latest(identity, number)
            identity.may_be = {}

    def _topic_of_next_use(self, family: str, generation: int) -> str:
        if self._uses_in != generation:
            self._uses_in = generation
            self._uses.clear()
        return f"{family} use {self._uses[family]}"

    def explain_wait(self) -> str | None:
        """For the control thread. Says once why a replacement may be waiting in vain."""
        identity, since = self._awaited or (None, 0.0)
        if identity is None or time.monotonic() - since < _EXPLAIN_AFTER_S:
            return None
        self._awaited = None
        if self._pool.is_aborted or (identity.is_settled and not self._pool.lacks_members(identity.spec)):
            return None
        return (
            f"a replacement waits for its peers in a process group that it made in {identity.where}. If they still "
            "use one that they made earlier, they will never come; make that group before the first loop"
        )

    def announce_use(self, identity: GroupIdentity, is_in_order: bool) -> None:
        """For a peer that is in doubt. Only a replacement can be, so the job's first generation posts nothing."""
        generation = self._pool.generation
        if generation == self._pool.first_generation or identity.may_be:
            return
        if self._pool.first_generation is None:
            self._awaited = identity, time.monotonic()
        topics = [f"{identity.family}-{number}" for number in (identity.follows, identity.number) if number != _UNKNOWN]
        if is_in_order:
            topics.append(self._topic_of_next_use(identity.family, generation))
            self._uses[identity.family] += 1
        with suppress(Aborted):
            self._notes.post(generation, dict.fromkeys(topics, b"%d" % identity.number))


def _maker_of(site: str) -> list[str]:
    """The family, and the line that called torch."""
    return site.split()[:2]


def _stack() -> list[tuple[str, int]]:
    """The lines that led here from the marked function, which a warm-up calls from elsewhere, or from the top."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "samestep" and lines:
            break
        if package not in ("samestep", "torch"):
            lines.append((frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    return lines
