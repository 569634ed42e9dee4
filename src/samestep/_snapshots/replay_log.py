"""A rank's path through the script: just enough for a replacement to replay it without the other ranks.

The replay log holds the current iteration of each open `job.iterate` loop, with the marked calls and the collectives
that followed it. A loop that has ended is one event. Checkpoints hold these records, so add only fields that have
defaults.
"""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from samestep._snapshots.files import frame, unframe
from samestep._snapshots.store import SnapshotStore


class Counters(Struct):
    """The part of a rank's progress that a replacement takes over."""

    calls: int = 0  # marked calls that have ended
    committed: int = -1
    commits: int = 0
    steps_done: int = 0
    loops: int = 0
    groups: int = 0
    by_function: dict[str, int] = {}
    stepped: list[int] = []
    updates: int = 1  # in the last step that had any
    wants_undo: bool = False
    gradients_pending: bool = False  # the last step left its gradients for a later one
    changes_weights_late: bool = False  # the script was seen to change weights after an update
    comms: bytes = b""  # from `Driver.capture_comms`

    @property
    def turn(self) -> int:
        return self.commits % 2


class RankState(Struct):
    """The rank's counters and its own serialized state, at one point."""

    counters: Counters
    own: bytes


class ReplayRecord(Struct, tag_field="type"):
    """Each subclass spells out its tag, because checkpoints store it."""


class RecordedResult(ReplayRecord, tag="Replied"):
    """What a collective returned, so that a replay need not communicate."""

    signature: str
    outputs: bytes | None = None  # None if they were too large to keep
    source_rank: int = -1


class Fetched(Struct):
    """What an earlier fetch depended on, for an iterator that may have kept an item from it."""

    random_states: bytes
    replies: list[RecordedResult]


class Advanced(ReplayRecord, tag="Advanced"):
    """A loop is about to fetch item `index`.

    Of several iterations in a row with no step between them, only the first has the optional fields.
    """

    loop: int
    site: str
    index: int
    moment: RankState | None = None
    start: RankState | None = None
    source: bytes = b""
    place: bytes = b""
    variables: bytes | None = None  # the small ones that earlier iterations bound
    item: str = ""  # if it is a plain number or word
    fetched: list[Fetched] = []  # the loop's first fetch and its last
    item_fingerprint: int | None = None
    previous: bytes | None = None  # in a snapshot that ends here: the event before, to have an item to compare


class Ended(ReplayRecord, tag="Ended"):
    """A loop has ended."""

    site: str
    moment: RankState
    variables: bytes | None


class Called(ReplayRecord):
    """An event of a marked call."""

    function: str
    fingerprint: int  # of the arguments; only a negative one is compared, since earlier releases wrote other ones
    moment: RankState


class Entered(Called, tag="Entered"):
    """The call has begun."""


class Committing(Called, tag="Committing"):
    """The call is about to commit."""

    variables: bytes | None


class Returned(Called, tag="Returned"):
    """The call has returned or raised."""

    is_step: bool
    result: bytes | None
    is_exact: bool = True
    raised: bool = False


class RecordedStep(ReplayRecord, tag="Lesson"):  # the name that released checkpoints have
    """One of the first steps, which a replacement runs to warm up."""

    call: int
    function: str
    steps_done: int
    arguments: bytes | None
    replies: list[RecordedResult]
    drawn: bytes | None = None  # the items that it took from the script's iterators


Event = RecordedResult | Advanced | Ended | Entered | Committing | Returned
_events: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)
_setup_log: msgspec.msgpack.Decoder[RecordedResult | RecordedStep] = msgspec.msgpack.Decoder(
    RecordedResult | RecordedStep
)


def encode(record: ReplayRecord) -> bytes:
    return msgspec.msgpack.encode(record)


def decode_advanced(data: bytes) -> Advanced:
    return msgspec.msgpack.decode(data, type=Advanced)


def read_setup_log(snapshot_store: SnapshotStore) -> list[RecordedResult | RecordedStep]:
    return [_setup_log.decode(body) for body in snapshot_store.setup_log()]


def read_snapshot(body: bytes) -> list[Event]:
    return [_events.decode(event) for event in unframe(body)]


def last_moment(events: list[Event]) -> RankState:
    """The rank's own state at the end of a snapshot."""
    assert not isinstance(events[-1], RecordedResult) and events[-1].moment
    return events[-1].moment


class ReplayLog:
    """The events to replay, with a cache of their encodings, so that a snapshot encodes only the new ones.

    Only the last event may change, through `note_item`.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._frames: list[bytes] = []  # of a prefix of the events

    def append(self, event: Event) -> None:
        self.events.append(event)

    def extend(self, events: Iterable[Event]) -> None:
        self.events += events

    def frames(self) -> list[bytes]:
        self._frames += [frame(encode(event)) for event in self.events[len(self._frames) :]]
        return list(self._frames)

    def note_item(self, event: Advanced, item: str, fingerprint: int | None) -> None:
        event.item = item
        event.item_fingerprint = fingerprint
        if self.events and self.events[-1] is event:
            del self._frames[len(self.events) - 1 :]  # its cached encoding lacks the item

    def begin_iteration(self, loop: int) -> bool:
        """Forgets the loop's earlier iterations if a step has used them. Returns whether none is left."""
        for event in reversed(self.events):
            if isinstance(event, Advanced) and event.loop == loop:
                return False
            if isinstance(event, Ended) or (isinstance(event, Returned) and event.is_step):
                break
        self.forget(loop)
        return True

    def skip_over(self, first: int, kept: int) -> None:
        """The call that returned in event `first` is to return what the one in event `kept` did."""
        del self.events[first:kept], self._frames[first:]
        for event in self.events[first:]:
            if isinstance(event, Called):
                event.fingerprint = 0  # their arguments may come from the iteration that the skip began in

    def forget(self, loop: int) -> bool:
        """Drops the events from the loop's first on. Returns whether it had any."""
        for index, event in enumerate(self.events):
            if isinstance(event, Advanced) and event.loop == loop:
                del self.events[index:], self._frames[index:]
                return True
        return False
