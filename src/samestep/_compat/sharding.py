"""DTensor's sharding propagation, with results that another process can use again.

For each new combination of operator, shapes and placements, DTensor tries every strategy on fake tensors. That takes
milliseconds each time, and is about half of the start of a small sharded model. Its own cache stays in the process.

Nothing depends on this file: where torch is not as it expects, torch works the result out itself.
"""

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
import xxhash

_OWN_STRATEGIES = "torch.distributed.tensor._ops."
_PLAIN_TYPES = frozenset({
    "OutputSharding", "RuntimeSchemaInfo", "TensorMeta", "ShardOrderEntry", "Size", "dtype", "device", "layout",
    "memory_format",
})  # fmt: skip
# With their constructors' keywords, since torch's own pickle of a `_NormPartial` loses the order of the norm.
# A `_MaskPartial` is not here: it has state, which the operator's input and output share.
_PLACEMENTS = {
    "Replicate": (),
    "Shard": ("dim",),
    "_StridedShard": ("dim", "split_factor"),
    "Partial": ("reduce_op",),
    "_NormPartial": ("norm_type",),
}
_MOST_BYTES = 16 << 20  # shapes that change in every call would fill any room


class ShardingCache:
    """Results by a checksum of all that they follow from, which includes the rank's place on each mesh."""

    def __init__(self) -> None:
        self.hits = 0
        self._known: dict[bytes, bytes] = {}
        self._new: dict[bytes, bytes] | None = None  # while it records
        self._room_bytes = _MOST_BYTES

    def install(self, dtensor_module: Any) -> None:
        try:
            propagator = dtensor_module.DTensor._op_dispatcher.sharding_propagator
            native = propagator.propagate_op_sharding_non_cached
            lru_cache = type(propagator.propagate_op_sharding)
            untraced = torch._disable_dynamo
            from torch.distributed._functional_collectives import _are_we_tracing
        except (AttributeError, ImportError):
            return

        @untraced
        def propagate(schema: Any) -> Any:
            is_in_use = self._known or self._new is not None
            if is_in_use and _has_own_strategy(propagator, schema.op) and not _are_we_tracing():
                return self._propagate(native, schema)
            return native(schema)

        propagator.propagate_op_sharding_non_cached = propagate
        propagator.propagate_op_sharding = lru_cache(propagate)  # for what the cache in C++ can't take

    def add(self, results: dict[bytes, bytes]) -> None:
        self._known |= results
        self._room_bytes -= sum(map(len, results.values()))

    def begin_recording(self) -> None:
        self._new = self._new or {}

    def end_recording(self) -> dict[bytes, bytes]:
        new = self._new
        self._new = None
        return new or {}

    def _propagate(self, native: Callable[[Any], Any], schema: Any) -> Any:
        meshes: list[Any] = []
        key = _key_of(schema, meshes)
        if key in self._known:
            with suppress(Exception):  # a checkpoint may have it from a release of ours with other names
                result = _ResultUnpickler(self._known[key], schema.op, meshes).load()
                self.hits += 1
                return result
        result = native(schema)
        new = self._new
        if key and new is not None and self._room_bytes > 0:
            count = len(meshes)
            stored = _try_pickle(result, schema.op, meshes)
            if stored and len(meshes) == count:  # or it is on a mesh that no argument has
                new[key] = stored
                self._room_bytes -= len(stored)
        return result


def _has_own_strategy(propagator: Any, op: Any) -> bool:
    """A script may edit or swap its strategies, and an operator that has none is registered at its first use."""
    single = getattr(propagator, "op_single_dim_strategy_funcs", {}).get(op)
    whole = getattr(propagator, "op_strategy_funcs", {}).get(op)
    functions = [getattr(each, "func", each) for each in (single, whole) if each is not None]
    modules = [getattr(function, "__module__", None) or "" for function in functions]
    return bool(modules) and all(module.startswith(_OWN_STRATEGIES) for module in modules)


def _key_of(schema: Any, meshes: list[Any]) -> bytes:
    """Empty if an argument is of a kind that we don't know. Fills `meshes` with those of the arguments."""
    arguments = _try_pickle((schema.args_schema, schema.kwargs_schema), schema.op, meshes, is_for_key=True)
    if not arguments:
        return b""
    places = [(mesh.device_type, mesh.shape, mesh.mesh_dim_names, mesh.get_coordinate()) for mesh in meshes]
    rest = torch.__version__, torch.version.git_version, torch.get_default_dtype(), str(schema.op), places
    return xxhash.xxh3_128_digest(arguments + repr(rest).encode())


def _try_pickle(value: object, op: Any, meshes: list[Any], is_for_key: bool = False) -> bytes:
    file = io.BytesIO()
    pickler = _ResultPickler(file, op, meshes)
    pickler.fast = is_for_key  # so that equal values give equal bytes, whichever objects they share
    try:
        pickler.dump(value)
    except Exception:
        return b""
    return file.getvalue()


class _ResultPickler(pickle.Pickler):
    """Leaves out the operator and the meshes, and refuses all that is not known to be a plain value."""

    def __init__(self, file: io.BytesIO, op: Any, meshes: list[Any]) -> None:
        super().__init__(file, protocol=5)
        self._op = op
        self._meshes = meshes

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        name = kind.__name__ if kind.__module__.partition(".")[0] == "torch" else ""
        if name in _PLAIN_TYPES or isinstance(obj, type | FunctionType):
            return NotImplemented
        if name == "DTensorSpec":
            return _rebuild_spec, (kind, vars(obj) | {"_hash": None})  # a hash holds only in its process
        if name in _PLACEMENTS and vars(obj).keys() <= set(_PLACEMENTS[name]):
            return _rebuild_placement, (kind, {field: getattr(obj, field) for field in _PLACEMENTS[name]})
        if name == "OpSchema":
            return kind, (obj.op, obj.args_schema, obj.kwargs_schema, obj.schema_info)
        if name == "DeviceMesh":
            if obj not in self._meshes:
                self._meshes.append(obj)
            return _left_out, (self._meshes.index(obj),)
        if obj is self._op:
            return _left_out, (None,)
        raise pickle.PicklingError(kind)


def _rebuild_spec(kind: Any, fields: dict[str, Any]) -> Any:
    spec = kind.__new__(kind)
    vars(spec).update(fields)
    return spec


def _rebuild_placement(kind: Any, keywords: dict[str, Any]) -> Any:
    return kind(**keywords)


def _left_out(mesh_index: int | None) -> Any:
    raise AssertionError("only `_ResultUnpickler` has the operator and the meshes")


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, op: Any, meshes: list[Any]) -> None:
        super().__init__(io.BytesIO(stored))
        self._op = op
        self._meshes = meshes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _left_out.__name__):
            return lambda mesh_index: self._op if mesh_index is None else self._meshes[mesh_index]
        return super().find_class(module, name)
