"""Captures what differs from the baseline, and restores it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct

from samestep._snapshots.device_reads import DeviceReads, Later
from samestep._snapshots.serialization import deserialize, serialize_if_plain, serialize_later
from samestep._snapshots.tensor_records import Entry
from samestep._worker.state import iterators
from samestep._worker.state.unattached import bytecode, kinds
from samestep._worker.state.unattached.background import Background
from samestep._worker.state.unattached.baseline import Baseline, Path, SetupObject, is_plain, name_of
from samestep._worker.state.unattached.coverage import AttachedState, Coverage
from samestep._worker.state.unattached.decoding import Decoder, Origins, Refill, load_large
from samestep._worker.state.unattached.encoding import OWN, TOO_LARGE, Encoder, Left, Memory, Node, describe
from samestep._worker.state.unattached.kinds import ABSENT, SCALARS, Kind
from samestep._worker.state.unattached.scopes import Scope, Scopes, is_top_level, script_frames
from samestep._worker.state.unattached.watches import StateWatch, sample_later

_MOST_REPORTED = 3

in_loops: set[int] = set()  # the ids of the iterables that `job.iterate` is taking items from


class Purpose(Enum):
    """Why a state is restored."""

    WARM_UP = auto()  # one of the first steps is about to run again
    PREPARE = auto()  # a replacement's last state, before it has got there; only its large tensors are taken
    REPLAY = auto()
    CONTINUE = auto()  # training goes on from it, so whatever is missing is reported


class _Captured(NamedTuple):
    """Stored as a plain tuple."""

    contents: dict[Path, Node]
    members: dict[Path, dict[Any, Node]]  # of objects, and of running functions
    large: list[tuple[Any, ...]]  # the name and the layout of each large tensor


class _Members(Struct):
    """An object or a running function, with those of its members that differ from the baseline."""

    path: Path
    owner: object  # None for a function
    before: dict[Any, Any]
    changed: dict[Any, Any]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]
    carries: Callable[[Any], bool] = lambda _: True
    optional: frozenset[str] = frozenset()
    is_within_attached: bool = False


class Changes:
    """The rank's unattached state. Made at the end of set-up, with the marked functions."""

    def __init__(self, registry: AttachedState, marked: dict[str, Any], on_inexact: Callable[[str], None]) -> None:
        self._registry = registry
        self._on_inexact = on_inexact
        self.scopes = Scopes()
        self.memory = Memory()
        self.on_left: Callable[[list[Left]], None] = lambda _: None
        self._origins = Origins()
        self._left_alone: dict[int, object] = {}
        self._background = Background()
        self._changed_keys: dict[Path, set[Any]] = {}
        self._own_flags: set[Path] = set()
        self._made_here: dict[Path, Any] = {}
        self._take_baseline(marked)

    def _take_baseline(self, marked: dict[str, Any]) -> None:
        for body in marked.values():
            kinds.add_script_module(getattr(body, "__module__", None) or "__main__")
        self._background.look()
        frames = script_frames()
        codes = [frame.f_code for frame in frames.values()]
        self.coverage = Coverage(self._registry)
        baseline = self.baseline = Baseline(self.coverage, codes, self._is_followed)
        for name, frame in frames.items():
            found = frame.f_globals if is_top_level(frame) else dict(frame.f_locals)
            baseline.add_root(name, found, None)
        for scope in self.scopes.running():
            found = baseline.variables_of(scope.name)
            scope.write({name: value for name, value in found.items() if type(value) is iterators.Followed})
        modules = {frame.f_globals["__name__"] for frame in frames.values()}
        baseline.add_root("modules()", {name: sys.modules.get(name) for name in sorted(modules)}, None)
        baseline.add_root("attach()", dict(self._registry.attached), None)
        baseline.add_root("marked()", marked, None)
        baseline.walk()

    def follow_on(self, earlier: "Changes") -> int:
        """For a later training. Numbers that were set since the last count as changed, and so are carried.

        Returns a checksum of the unattached tensors that were made meanwhile, and that the script may still read.
        """
        made = []
        for name, frame in script_frames().items():
            before = earlier.baseline.variables_of(name)
            now = self.baseline.variables_of(name)
            for key in sorted(bytecode.live_after(frame.f_code, frame.f_lasti) & now.keys()):
                if type(now[key]) is float and now[key] is not before.get(key):
                    del now[key]
                elif now[key] not in earlier.baseline:
                    made += self.baseline.unattached_tensors_in(now[key])
        return sample_later(made, DeviceReads(), block_elements=16)()

    def look_around(self) -> None:
        """The attached objects may have grown, and threads may have begun."""
        self._background.look()
        self.memory.forget_descriptions()
        self.coverage = Coverage(self._registry)

    # Iterators.

    def leave_alone(self, followed: iterators.Followed) -> None:
        """It has a `job.iterate` loop within it, which keeps its place."""
        self._left_alone[id(followed)] = followed

    def _is_followed(self, value: Any) -> bool:
        if kinds.kind_of(value) is not Kind.ITERATOR or isinstance(value, iterators.Followed):
            return False
        return not (id(value) in in_loops or value in self.coverage or getattr(value, "gi_running", False))

    # What has changed.

    def _changed(self) -> list[SetupObject]:
        changed = self.baseline.changed()
        background = self._background
        return [known for known in changed if not background.changes_contents(known.value)] if background else changed

    def changed_types(self) -> dict[Path, type]:
        """Of every variable and container that differs from the baseline, whether or not it is carried."""
        changed = self._changed()
        found = {known.path: type(known.value) for known in changed if known.watch}
        for holder in self._holders(changed):
            found |= {(*holder.path, key): type(value) for key, value in holder.changed.items()}
        return found

    def _holders(self, changed: list[SetupObject]) -> Iterator[_Members]:
        for scope in self.scopes.running():
            yield self._holder_of_scope(scope, scope.differences(self.baseline.variables_of(scope.name)))
        for known in changed:
            if known.members:
                yield self._holder_of(known, known.members.differences())

    def _holder_of_scope(self, scope: Scope, changed: dict[str, Any]) -> _Members:
        owner = scope.frame.f_globals if is_top_level(scope.frame) else None
        before = self.baseline.variables_of(scope.name)
        carries = scope.names.__contains__
        return _Members((scope.name,), owner, before, changed, scope.read_all, scope.write, carries, scope.helpful)

    def _holder_of(self, known: SetupObject, changed: dict[Any, Any]) -> _Members:
        assert known.members
        owner = known.members.owner

        def write(values: dict[Any, Any]) -> None:
            for key, value in values.items():
                kinds.set_member(owner, key, value)

        is_within = known.is_within_attached or self.coverage.has_own_state(owner)
        return _Members(
            known.path,
            owner,
            known.members.before,
            changed,
            lambda: kinds.members(owner),
            write,
            is_within_attached=is_within,
        )

    def _is_of_process(self, value: Any) -> bool:
        kind = kinds.kind_of(value)
        if kind not in (Kind.OF_PROCESS, Kind.LIBRARY_OBJECT) or value is ABSENT or value in self.baseline:
            return False
        return not is_plain(value) and not kinds.is_group(value)

    def _is_carried(self, holder: _Members, key: Any) -> bool:
        background = self._background
        if (*holder.path, key) in self._own_flags or background.changes_member(holder.owner, key):
            return False
        is_cell = kinds.kind_of(holder.owner) is Kind.CELL
        return not ((is_cell or holder.owner is None) and background.changes_in_closure(key or holder.path[-1]))

    def _carried(self, holder: _Members) -> dict[Any, Any]:
        """Leaves out a flag that says that this process has opened something."""
        new = holder.changed.keys() - self._changed_keys.get(holder.path, ())
        if new:
            self._changed_keys.setdefault(holder.path, set()).update(new)
            if any(self._is_of_process(holder.changed[key]) for key in new):
                flags = [key for key in new if type(holder.changed[key]) is bool and self.baseline.is_guard(key)]
                self._own_flags.update((*holder.path, key) for key in flags)
        if not (self._own_flags or self._background):
            return holder.changed
        return {key: value for key, value in holder.changed.items() if self._is_carried(holder, key)}

    # Capturing.

    def capture(self, reads: DeviceReads, large: list[Entry]) -> bytes | Later[bytes]:
        encoder = Encoder(self.baseline, self.coverage, self.memory, large)
        changed = self._changed()
        contents = {}
        for known in changed:
            if isinstance(known.watch, StateWatch):
                if id(known.value) not in self._left_alone:
                    contents[known.path] = "state", known.watch.capture()
            elif known.watch:
                contents[known.path] = encoder.contents(known)
        members = self._capture_members(changed, encoder)
        self.on_left(encoder.left)
        whole = contents, members, encoder.large  # as `_Captured` reads it
        return serialize_if_plain(whole) or serialize_later(whole, reads)

    def _capture_members(self, changed: list[SetupObject], encoder: Encoder) -> dict[Path, dict[Any, Node]]:
        """A root has an entry even if nothing in it has changed."""
        members: dict[Path, dict[Any, Node]] = {}
        for scope in self.scopes.running():
            found = scope.differences(self.baseline.variables_of(scope.name)) if scope.names else None
            members[scope.name,] = self._encode_members(self._holder_of_scope(scope, found), encoder) if found else {}
        for known in changed:
            if known.members:
                found = known.members.differences()
                nodes = self._encode_members(self._holder_of(known, found), encoder) if found else {}
                if nodes or len(known.path) == 1:
                    members[known.path] = nodes
        return members

    def _encode_members(self, holder: _Members, encoder: Encoder) -> dict[Any, Node]:
        nodes = {}
        for key, value in self._carried(holder).items():
            is_optional = key in holder.optional
            if type(value) in SCALARS:
                nodes[key] = OWN if is_optional and type(value) is str else value  # which may be a path on this node
                continue
            if not is_optional and self._is_followed(value):
                value = iterators.follow(value)
                holder.write({key: value})
            if id(value) not in self._left_alone:
                nodes[key] = encoder.variable(value, (*holder.path, key), holder.is_within_attached, is_optional)
        return nodes

    # Restoring.

    @property
    def has_large_tensors(self) -> bool:
        """In a replacement: whether the state that it will take over has any."""
        return bool(self._origins.preloaded)

    def restore(self, blob: bytes, fill: Refill | None, purpose: Purpose) -> None:
        captured = _Captured(*deserialize(blob))
        if purpose is Purpose.PREPARE:
            assert fill
            self._origins.preloaded = {each: load_large(each, fill) for each in captured.large}
        elif purpose is Purpose.WARM_UP:
            self._set_counters(captured)
        else:
            self._restore(captured, fill, is_final=purpose is Purpose.CONTINUE)

    def _set_counters(self, captured: _Captured) -> None:
        """They may decide what a step builds. Any other variable might be lost on the way back in time."""
        holders = {holder.path: holder for holder in self._holders([])}
        for path, nodes in captured.members.items():
            holder = holders.get(path) or self._find_holder(path, {})
            if holder:
                now = holder.read()
                names = [key for key, node in nodes.items() if {type(node), type(now.get(key))} <= {bool, int}]
                holder.write({key: nodes[key] for key in names if holder.carries(key)})

    def _restore(self, captured: _Captured, fill: Refill | None, is_final: bool) -> None:
        decoder = Decoder(self.baseline, self.coverage, self._origins, fill)
        self._background.look()
        changed = self._changed()
        for known in changed:
            if known.watch and known.path not in captured.contents:
                is_reset = id(known.value) in self._left_alone or known.watch.reset()
                if not (is_reset or known.is_within_attached):
                    decoder.lost.append((known.path, TOO_LARGE))
        for path, node in captured.contents.items():
            self._restore_contents(decoder, path, node)
        holders = {holder.path: holder for holder in self._holders(changed)}
        for path in [*captured.members, *holders.keys() - captured.members.keys()]:
            holder = holders.get(path) or self._find_holder(path, holders)
            is_running_function = holder and len(path) == 1 and not self.baseline.is_watched_root(path[0])
            if holder and (path in captured.members or not is_running_function):
                self._restore_members(decoder, holder, captured.members.get(path, {}))
            elif not holder and len(path) > 1:
                decoder.note_missing(path)
        if is_final:
            self._origins.preloaded = {}
            self._made_here = {}
            for path, (why, cure) in decoder.lost[:_MOST_REPORTED]:
                self._on_inexact(f"`{name_of(path)}` changed during training, and {why}; {cure}")

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Puts the variables back when the block ends."""
        captured = self.capture(DeviceReads(), [])
        yield
        self.restore(captured if isinstance(captured, bytes) else captured(), None, Purpose.REPLAY)

    def _find_holder(self, path: Path, holders: dict[Path, _Members]) -> _Members | None:
        known = self.baseline.get(self.baseline.find(path))
        if known is None or known.members is None:
            return None
        return holders.pop(known.path, None) or self._holder_of(known, {})

    def _restore_contents(self, decoder: Decoder, path: Path, node: Node) -> None:
        known = self.baseline.get(self.baseline.find(path))
        if known:
            known.watch_items()
        if known is None or known.watch is None:
            decoder.note_missing(path)
            return
        if self._background.changes_contents(known.value):
            return
        known.watch.note_change()
        if isinstance(known.watch, StateWatch):
            known.watch.restore(node[1])
        else:
            decoder.contents(node, known.value, path)

    def _restore_members(self, decoder: Decoder, holder: _Members, nodes: dict[Any, Node]) -> None:
        changed = self._carried(holder)
        now = holder.read()
        values = {}
        for key in changed.keys() - nodes.keys():
            value = changed[key]
            if not (self._is_of_process(value) or id(value) in self._left_alone):
                values[key] = holder.before.get(key, ABSENT)
                self._made_here[(*holder.path, key)] = value
        for key, node in nodes.items():
            path = (*holder.path, key)
            current = now.get(key, ABSENT)
            if type(node) is tuple and key not in changed and path in self._made_here:
                # The script makes it on first use, so a warm-up step has made it here too.
                made = self._made_here[path]
                current = made if node[0] == "own" or (node[0] == "left" and describe(made) == node[1]) else current
            if self._is_carried(holder, key):
                values[key] = decoder.variable(node, current, path)
        holder.write({key: new for key, new in values.items() if new is not now.get(key, ABSENT)})
