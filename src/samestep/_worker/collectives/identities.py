"""Says which groups of different processes are one group, even if a replacement has skipped code that made groups.

torch names a group by how many the process has made, which a replacement can't know. Here an identity is a group's
*family*, which is its ranks and backends, and its number in that family. Snapshots carry the number that each line of
the script made last.

That leaves one doubt. When a replacement makes a group at a line that has made one before, its peers may do the same,
or they may keep the old one in a cache. So at the group's first use it asks which one they are using.
"""

import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from types import FrameType

from samestep._worker.collectives.board import NoteBoard
from samestep._worker.collectives.link import Aborted
from samestep._worker.collectives.places import ScriptPlace, Stretch
from samestep._worker.collectives.pool import CommunicatorPool
from samestep._worker.collectives.specs import GroupSpec

_UNKNOWN = -1


@dataclass(eq=False)
class GroupIdentity:
    """Of one group that the script holds."""

    family: str
    site: str  # where it was made, or "" in the set-up, which every process runs
    spec: GroupSpec
    number: int = _UNKNOWN  # unknown for one that was made offline
    follows: int = _UNKNOWN  # what that site made before
    is_in_doubt: bool = False

    @property
    def name(self) -> str:
        return f"{self.family}-{self.number}"

    @property
    def is_settled(self) -> bool:
        return self.number != _UNKNOWN and not self.is_in_doubt


class Identities:
    def __init__(
        self,
        pool: CommunicatorPool,
        board: NoteBoard,
        locate: Callable[[], ScriptPlace],
        count_tries: Callable[[], int],
    ) -> None:
        self.latest: dict[str, int] = {}  # by site
        self._pool = pool
        self._board = board
        self._locate = locate
        self._count_tries = count_tries
        self._lock = threading.RLock()
        self._made_in_setup: Counter[str] = Counter()
        self._specs: dict[str, GroupSpec] = {}
        self._held: dict[str, GroupIdentity] = {}  # by site: the last that this process has made or been given
        self._place: tuple[int, bool] | None = None
        self._try = 0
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
        line = f"{family} {_hash_stack():x}"
        self._repeats[line] += 1
        return f"{line} {self._repeats[line]}"

    def _make(self, identity: GroupIdentity) -> GroupIdentity:
        self.bind_replayed()
        before = self._held.get(identity.site)
        if before:
            before.is_in_doubt = False  # this line does make a new group each time
        identity.follows = self.latest.get(identity.site, _UNKNOWN)
        identity.is_in_doubt = identity.follows != _UNKNOWN and before is None
        self._held[identity.site] = identity
        self._bind_as_latest(identity, self._next_number(identity.family))
        return identity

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
        if identity.number == _UNKNOWN and not identity.spec.is_closed:
            self._bind_as_latest(identity, self.latest.get(identity.site, self._next_number(identity.family)))

    def settle(self, identity: GroupIdentity, peer: int | None) -> None:
        """Before a collective that reaches other ranks. Raises Aborted if a failure leaves the doubt open."""
        with self._lock:
            self._bind_if_replayed(identity)
        if not identity.is_in_doubt:
            return
        generation = self._pool.generation
        topic = f"{identity.family}-{identity.follows}"
        self._board.post(generation, {topic: b"%d" % _UNKNOWN})
        ranks = identity.spec.ranks
        asked = ranks if peer is None else [ranks[peer]]
        answers = (int(self._board.read(generation, topic, [rank])[0]) for rank in asked)
        number = next((answer for answer in answers if answer != _UNKNOWN), identity.number)
        with self._lock:
            self._bind_as_latest(identity, number)
            identity.is_in_doubt = False

    def announce_use(self, identity: GroupIdentity) -> None:
        """For a peer that is in doubt. Only a replacement can be, so the job's first generation posts nothing."""
        generation = self._pool.generation
        if generation == self._pool.first_generation or identity.is_in_doubt:
            return
        numbers = {identity.follows, identity.number} - {_UNKNOWN}
        with suppress(Aborted):
            self._board.post(generation, {f"{identity.family}-{each}": b"%d" % identity.number for each in numbers})


def _hash_stack() -> int:
    """Of the lines that led here from the marked function, which a warm-up calls from elsewhere, or from the top."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "samestep" and lines:
            break
        if package not in ("samestep", "torch"):
            lines.append((frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    return zlib.crc32(repr(lines).encode())
