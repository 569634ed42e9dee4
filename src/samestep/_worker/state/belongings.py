"""What hangs on a trainer or a callback and is more than a plain value: teachers, averages, schedulers, helpers.

The script may make, swap and drop these at any time. So their places are stored with their state, and one that was made
after training began comes with a blueprint.

A place is described by one of these tuples, or by None if it is left as the replacement has it:

    ("known", name)            an object that is attached, or part of one
    ("thing", token)           an object that is carried here
    ("data", value)            a plain value
    ("unchanged",)             a large plain value that is as set-up left it
    ("items", type, pairs)     a list, tuple or dict, with a description of each key and item
"""

import sys
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import data

from samestep._compat import internals
from samestep._snapshots import tensors
from samestep._snapshots.serialization import serialize
from samestep._worker.state import blueprints, in_place
from samestep._worker.state.holdings import MOST_VALUES, ChangeWatch, ModuleHolding, count_bytes, tensors_in
from samestep._worker.state.registry import INLINE_BYTES

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "OrderedDict": OrderedDict, "deque": deque}
_FRAMEWORKS = (
    "accelerate",
    "datasets",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "torchdata",
    "transformers",
)
_DEPTH = 4
_MOST_GROWTH_BYTES = 64 << 20

Place = tuple[Any, ...] | None


class Owner(NamedTuple):
    """An object whose small plain attributes are carried elsewhere."""

    obj: object
    leave_out: Container[str] = ()
    with_large: bool = False  # its large tensors are carried here


@dataclass(frozen=True)
class Reports:
    is_installed: Callable[[str], bool]  # whether a file is a library's
    uncarried: Callable[[str], None]
    inexact: Callable[[str], None]  # it is silent while a replacement goes back and forth in time


class _Kind(Enum):
    MODULE = auto()
    STATEFUL = auto()  # it has state_dict() and load_state_dict()
    GENERATOR = auto()
    RECORD = auto()  # an object of one of the script's own classes, whose attributes are its state


class _Thing:
    """Its token is the path at which it was first seen, and its number among those made after set-up, or else 0."""

    def __init__(self, obj: Any, kind: _Kind, token: tuple[str, int], attached: Container[int]) -> None:
        self.obj = obj
        self.kind = kind
        self.token = token
        self.path = token[0]
        self.is_late = bool(token[1])
        self.blueprint = b""
        self.module = ModuleHolding(obj, attached) if kind is _Kind.MODULE else None
        self.watch = ChangeWatch(self.module.all_tensors() if self.module and not self.is_late else [])


class Belongings:
    """`known` has the attached objects, under names that are the same in a replacement."""

    def __init__(self, owners: Mapping[str, Owner], known: Mapping[str, object], reports: Reports) -> None:
        self._owners = owners
        self._reports = reports
        self._kind_of: Callable[[Any], _Kind | None] = cache(self._find_kind)
        self._known = dict(_with_parts({**{name: owner.obj for name, owner in owners.items()}, **known}))
        self._names = {id(obj): name for name, obj in self._known.items()}
        self._things: dict[int, _Thing] = {}  # by the object's id, in the order in which they were first seen
        self._retired: dict[Any, _Thing | weakref.ref[Any]] = {}  # by token: those from set-up that have no place now
        self._ignored: set[tuple[str, type]] = set()
        self._watches: dict[str, ChangeWatch] = {}  # by path: of large plain values
        self._most_bytes: dict[str, int] = {}  # the same
        self._seen: dict[int, Any] = {}  # in the look under way: each thing's state
        self._has_begun = False
        self._late_count = 0
        self.state_dict()
        self._has_begun = True

    def covered(self) -> Iterable[object]:
        return [thing.obj for thing in self._things.values()]

    # Taking the state.

    def state_dict(self) -> tuple[Any, ...]:
        self._seen = {}
        places = {name: self._describe_owner(name, owner) for name, owner in self._owners.items()}
        self._retire(self._things.keys() - self._seen.keys())
        things = [(thing.token, thing.blueprint, self._seen[key]) for key, thing in self._things.items()]
        self._seen = {}
        return places, things, self._late_count

    def _retire(self, ids: Iterable[int]) -> None:
        for key in ids:
            thing = self._things.pop(key)
            if not thing.is_late:  # a module is too large to keep alive
                self._retired[thing.token] = weakref.ref(thing.obj) if thing.module else thing

    def _describe_owner(self, name: str, owner: Owner) -> dict[str, Place]:
        places: dict[str, Place] = {}
        for attribute, value in list(vars(owner.obj).items()):
            if type(value) not in _SCALARS and attribute not in owner.leave_out:
                path = f"{name}.{attribute}"
                place = self._describe_object(path, value, _DEPTH)
                if place is None and owner.with_large:
                    place = self._describe_large(path, value)
                if place:
                    places[attribute] = place
        return places

    def _describe_large(self, path: str, value: Any) -> Place:
        """A list that gains a batch's outputs in each step would be copied whole in each step."""
        if (path, type(value)) in self._ignored:
            return None
        found = tensors_in(value)
        if found and any(tensor.nbytes > INLINE_BYTES for tensor in found):
            if count_bytes(found) <= self._most_bytes.setdefault(path, _MOST_GROWTH_BYTES + count_bytes(found)):
                return self._describe_data(path, value, found)
        elif found is not None or path not in self._most_bytes:
            return None
        self._ignored.add((path, type(value)))
        self._reports.uncarried(f"`{path}` has grown too large to carry; keep a running sum in its place")
        return None

    def _describe(self, path: str, value: Any, depth: int) -> Place:
        if type(value) in _SCALARS:
            return "data", value
        return self._describe_object(path, value, depth) or self._describe_data(path, value, tensors_in(value))

    def _describe_data(self, path: str, value: Any, found: list[torch.Tensor] | None) -> Place:
        if found is None:
            return None
        if not self._has_begun:
            self._watches[path] = ChangeWatch(found)
        watch = self._watches.get(path)
        return ("data", value) if watch is None or watch.has_changed(found) else ("unchanged",)

    def _describe_object(self, path: str, value: Any, depth: int) -> Place:
        """None unless it is, or holds, an object that is known or can be carried."""
        if id(value) in self._names:
            return "known", self._names[id(value)]
        if type(value) in _CONTAINERS.values():
            return self._describe_items(path, value, depth) if depth and self._may_hold_objects(value, depth) else None
        kind = self._kind_of(type(value))
        if kind is None or (path, type(value)) in self._ignored or (kind is _Kind.RECORD and not depth):
            return None
        if id(value) not in self._things:
            self._meet(path, value, kind, depth)
        elif id(value) not in self._seen:
            self._visit(self._things[id(value)], depth)
        return ("thing", self._things[id(value)].token) if id(value) in self._things else None

    def _visit(self, thing: _Thing, depth: int) -> Any:
        self._seen[id(thing.obj)] = None  # it may refer to itself
        self._seen[id(thing.obj)] = self._capture(thing, depth)
        return self._seen[id(thing.obj)]

    def _may_hold_objects(self, value: Any, depth: int) -> bool:
        """Judged by its first few items, since a list of losses may be long."""
        if len(value) > MOST_VALUES or not depth:
            return False
        for item in islice((part for pair in value.items() for part in pair) if isinstance(value, dict) else value, 32):
            if type(item) in _CONTAINERS.values():
                if self._may_hold_objects(item, depth - 1):
                    return True
            elif type(item) not in _SCALARS and (id(item) in self._names or self._kind_of(type(item))):
                return True
        return False

    def _describe_items(self, path: str, value: Any, depth: int) -> Place:
        pairs = []
        for index, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            inner = f"{path}[{key if type(key) in _SCALARS else index!r}]"
            pairs.append((self._describe(f"{inner}:key", key, depth - 1), self._describe(inner, item, depth - 1)))
        return ("items", type(value).__name__, pairs) if all(key for key, _ in pairs) else None

    def _find_kind(self, kind: Any) -> _Kind | None:
        if issubclass(kind, nn.Module):
            return _Kind.MODULE
        if issubclass(kind, in_place.GENERATORS):
            return _Kind.GENERATOR
        if kind.__name__ == "LRSchedulerConfig":  # Lightning's
            return _Kind.RECORD
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        is_data = issubclass(kind, data.Dataset | data.DataLoader | data.Sampler)
        if is_data or issubclass(kind, type | Enum) or not packages.isdisjoint(_FRAMEWORKS):
            return _Kind.STATEFUL if issubclass(kind, torch.optim.lr_scheduler.LRScheduler) else None
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return _Kind.STATEFUL
        files = [getattr(sys.modules.get(base.__module__), "__file__", None) for base in kind.__mro__[:-1]]
        is_the_scripts = files and all(file and not self._reports.is_installed(file) for file in files)
        return _Kind.RECORD if is_the_scripts and kind.__dictoffset__ else None

    def _meet(self, path: str, obj: Any, kind: _Kind, depth: int) -> None:
        self._late_count += self._has_begun
        thing = self._recall(obj) or _Thing(obj, kind, (path, self._late_count), self._names)
        self._things[id(obj)] = thing
        state = None
        try:
            state = self._visit(thing, depth)
            serialize(state, refer=lambda each: 0 if isinstance(each, torch.Tensor) else None)
            if thing.is_late:
                bare = _without_fields(obj, state) if kind is _Kind.RECORD else obj
                thing.blueprint = zlib.compress(blueprints.draw(bare, partial(self._name_of, thing), _leaves(state)), 1)
        except Exception as error:
            del self._things[id(obj)]
            self._ignored.add((path, type(obj)))
            # A record with neither tensors nor things most likely belongs to its process, as a writer of logs does.
            if kind is not _Kind.RECORD or any(map(_is_worth_naming, internals.leaves_of(state))):
                cure = "make it before training begins" if thing.is_late else "keep plain values in its state_dict()"
                self._reports.uncarried(f"`{path}` can't be carried ({error}); {cure}")

    def _recall(self, obj: Any) -> _Thing | None:
        """One from set-up that has come back."""
        token = next((token for token in self._retired if self._retired_object(token) is obj), None)
        return self._revive(token) if token else None

    def _retired_object(self, token: Any) -> Any:
        kept = self._retired.get(token)
        return kept() if isinstance(kept, weakref.ref) else kept and kept.obj

    def _revive(self, token: Any) -> _Thing:
        obj = self._retired_object(token)
        kept = self._retired.pop(token)
        if isinstance(kept, _Thing):
            return kept
        thing = _Thing(obj, _Kind.MODULE, token, self._names)
        thing.watch.end()  # it was not watched meanwhile
        return thing

    def _name_of(self, drawn: _Thing, obj: Any) -> object | None:
        """For a blueprint. What it refers to must keep its identity: an optimizer's parameters, say."""
        if id(obj) in self._names:
            return "known", self._names[id(obj)]
        if id(obj) in self._things:
            return "thing", self._things[id(obj)].token
        for thing in self._things.values() if isinstance(obj, nn.Parameter) else ():
            for name, param in thing.module.named_parameters() if thing.module and thing is not drawn else ():
                if param is obj:
                    return "parameter", thing.token, name
        return None

    def _capture(self, thing: _Thing, depth: int) -> Any:
        if thing.module:
            return thing.module.capture(thing.watch.has_changed(thing.module.all_tensors()))
        if thing.kind is _Kind.STATEFUL:
            return thing.obj.state_dict()
        if thing.kind is _Kind.GENERATOR:
            return in_place.generator_state(thing.obj)
        fields = list(vars(thing.obj).items())
        return {name: self._describe(f"{thing.path}.{name}", value, depth - 1) for name, value in fields}

    # Putting it back.

    def load_state_dict(self, saved: tuple[Any, ...]) -> None:
        places_now, things_now, _ = self.state_dict()
        places, things, self._late_count = saved
        if [token for token, _, _ in things] != [token for token, _, _ in things_now]:
            things = _unshared(things, things_now)
        maker = _Maker(self, {token: blueprint for token, blueprint, _ in things})
        found = [(thing, state) for token, _, state in things if (thing := maker.thing(token))]
        self._retire(self._things.keys() - {id(thing.obj) for thing, _ in found})
        self._things = {id(thing.obj): thing for thing, _ in found}
        for thing, state in found:
            self._restore(thing, state, maker)
        for name, owner in self._owners.items():
            attributes = vars(owner.obj)
            for attribute in places_now[name].keys() - places.get(name, places_now[name]).keys():
                attributes[attribute] = None  # it came later, and the owner's plain attributes are restored next
            self._restore_places(name, attributes, places.get(name, {}), maker)

    def _restore(self, thing: _Thing, state: Any, maker: "_Maker") -> None:
        if thing.module:
            self._note_carried(thing.path, thing.watch, thing.module.all_tensors(), is_carried=state[-1] is not None)
            thing.module.restore(state)
        elif thing.kind is _Kind.STATEFUL:
            thing.obj.load_state_dict(state)
        elif thing.kind is _Kind.GENERATOR:
            in_place.set_generator_state(thing.obj, state)
        else:
            fields = vars(thing.obj)
            for name in [name for name in fields.keys() - state.keys() if tensors_in(fields[name]) is not None]:
                del fields[name]
            self._restore_places(thing.path, fields, state, maker)

    def _restore_places(self, owner: str, fields: dict[str, Any], places: dict[str, Place], maker: "_Maker") -> None:
        for name, place in places.items():
            watch = self._watches.get(f"{owner}.{name}")
            if place and watch and place[0] in ("data", "unchanged"):
                self._note_carried(f"{owner}.{name}", watch, tensors_in(fields.get(name)) or [], place[0] == "data")
            if place:
                fields[name] = maker.make(place, fields.get(name))

    def _note_carried(self, path: str, watch: ChangeWatch, found: list[torch.Tensor], is_carried: bool) -> None:
        if is_carried:
            watch.end()
        elif watch.has_changed(found):
            self._reports.inexact(f"`{path}` was changed for the first time by a step that was then done again")

    def find(self, token: Any, blueprint: bytes, find: Callable[[Any], object]) -> _Thing | None:
        """The thing with this token, made anew if need be. None if it is from set-up, and gone."""
        thing = next((thing for thing in self._things.values() if thing.token == token), None)
        if thing:
            return thing
        if not blueprint:
            if self._retired_object(token) is not None:
                return self._revive(token)
            self._reports.inexact(f"`{token[0]}` was dropped by a step that was then done again")
            return None
        obj = blueprints.build(zlib.decompress(blueprint), find)
        kind = self._kind_of(type(obj))
        assert kind
        thing = _Thing(obj, kind, token, self._names)
        thing.blueprint = blueprint
        return thing

    def known(self, name: str) -> object:
        return self._known[name]


class _Maker:
    """Turns the descriptions of one saved state into objects."""

    def __init__(self, belongings: Belongings, blueprints_by_token: dict[Any, bytes]) -> None:
        self._belongings = belongings
        self._blueprints = blueprints_by_token
        self._things: dict[Any, _Thing | None] = {}

    def thing(self, token: Any) -> _Thing | None:
        if token not in self._things:
            blueprint = self._blueprints.get(token, b"")
            self._things[token] = self._belongings.find(token, blueprint, lambda place: self.make(place, None))
        return self._things[token]

    def make(self, place: Place, current: Any) -> Any:
        """In place where it can be."""
        match place:
            case ("known", name):
                return self._belongings.known(name)
            case ("thing", token):
                thing = self.thing(token)
                return thing.obj if thing else current
            case ("parameter", token, name):
                thing = self.thing(token)
                return thing and thing.module and thing.module.parameter(name)
            case ("data", value):
                return in_place.merged(current, value)
            case ("items", kind, pairs):
                return self._make_items(_CONTAINERS[kind], pairs, current)
        return current

    def _make_items(self, kind: Any, pairs: list[tuple[Place, Place]], current: Any) -> Any:
        is_mapping = issubclass(kind, dict)
        old = (current if is_mapping else dict(enumerate(current))) if type(current) is kind else {}
        keys = [self.make(key, None) for key, _ in pairs]
        items = {key: self.make(item, old.get(key)) for key, (_, item) in zip(keys, pairs, strict=True)}
        if type(current) is not kind or kind is tuple:
            return kind(items if is_mapping else items.values())
        current.clear()
        if is_mapping:
            current.update(items)
        else:
            current.extend(items.values())
        return current


def _with_parts(known: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, obj in known.items():
        if isinstance(obj, list | tuple):
            yield from _with_parts({f"{name}.{index}": item for index, item in enumerate(obj)})
        elif isinstance(obj, nn.Module):
            parts: Iterable[tuple[str, object]] = [*obj.named_modules(), *obj.named_parameters()]
            yield from ((f"{name}:{path}", part) for path, part in parts)
        elif obj is not None:
            yield name, obj
            if isinstance(obj, torch.optim.Optimizer) and hasattr(obj, "optimizer"):
                yield f"{name}:inner", obj.optimizer


def _leaves(state: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.leaves_of(state) if isinstance(leaf, torch.Tensor)]


def _without_fields(record: Any, places: dict[str, Place]) -> Any:
    """A copy with only those fields that its state does not bring."""
    bare = object.__new__(type(record))
    vars(bare).update({name: value for name, value in vars(record).items() if places[name] is None})
    return bare


def _is_worth_naming(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) or (isinstance(leaf, str) and leaf == "thing")


def _unshared(things: list[Any], things_now: list[Any]) -> list[Any]:
    """Large tensors are read back into those that are here now, by their order. With other things here, a saved value
    may thus lie in a tensor that is about to be overwritten.
    """
    live = {tensors.local(tensor).data_ptr() for tensor in _leaves(things_now)}
    now = {token: state for token, _, state in things_now}

    def unshare(token: Any, state: Any) -> Any:
        in_their_place = {id(a) for a, b in zip(_leaves(state), _leaves(now.get(token)), strict=False) if a is b}

        def copy(leaf: Any) -> Any:
            is_shared = isinstance(leaf, torch.Tensor) and tensors.local(leaf).data_ptr() in live
            return leaf.detach().clone() if is_shared and id(leaf) not in in_their_place else leaf

        return internals.map_leaves(copy, state)

    return [(token, blueprint, unshare(token, state)) for token, blueprint, state in things]


class WithBelongings:
    """Adds them to a part that checkpoints had before they had belongings."""

    def __init__(self, part: Any, belongings: Belongings) -> None:
        self._part = part
        self._belongings = belongings

    def covered(self) -> Iterable[object]:
        return [*self._belongings.covered(), *getattr(self._part, "covered", tuple)()]

    def state_dict(self) -> dict[str, Any]:
        return {"belongings": self._belongings.state_dict(), "rest": self._part.state_dict()}

    def load_state_dict(self, saved: Any) -> None:
        if isinstance(saved, dict):
            self._belongings.load_state_dict(saved["belongings"])
        self._part.load_state_dict(saved["rest"] if isinstance(saved, dict) else saved)
