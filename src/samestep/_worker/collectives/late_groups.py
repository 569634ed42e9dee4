"""Carries a variable whose value is a process group or a device mesh. Checkpoints hold these references."""

import pickle
import threading
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samestep._compat import c10d
from samestep._protocol.errors import SamestepError
from samestep._worker.collectives import nccl
from samestep._worker.collectives.group import StableGroup, carried_identity
from samestep._worker.collectives.identities import GroupIdentity

_lock = threading.Lock()
_destroyed: dict[tuple[str, int, str], StableGroup] = {}


class _GroupReference(NamedTuple):
    """Stored as a plain tuple, so add fields only at the end, with defaults."""

    family: str
    number: int
    site: str
    is_open: bool
    name: str
    description: str
    ranks: tuple[int, ...]
    backend: str
    timeout_s: float
    options: dict[str, int] | None


def reference_to(obj: object) -> tuple[Any, ...] | None:
    """Plain values that `resolve` takes in any process of this rank. None unless `obj` is a group or a mesh."""
    if isinstance(obj, StableGroup):
        return ("group", _describe(obj)) if obj.identity else None
    if isinstance(obj, DeviceMesh):
        groups = c10d.groups_of_mesh(obj)
        described = tuple(_describe(group) for group in groups if isinstance(group, StableGroup) and group.identity)
        return "mesh", described, _pickle_mesh(obj, tuple(group.group_name for group in groups))
    return None


def resolve(reference: tuple[Any, ...]) -> Any:
    """This process's own group or mesh. If it has skipped the code that made it, it is made now, with no peer."""
    if reference[0] == "group":
        return _find_or_make(_GroupReference(*reference[1]))
    wanted = [_GroupReference(*fields) for fields in reference[1]]
    names = {each.name: _find_or_make(each).group_name for each in wanted}
    mesh = pickle.loads(reference[2])
    c10d.rename_groups_of_mesh(mesh, names)
    return mesh


@lru_cache(maxsize=64)
def _pickle_mesh(mesh: DeviceMesh, _group_names: tuple[str, ...]) -> bytes:
    """Meshes of one shape are equal whatever their groups, so the cache needs their names too."""
    return pickle.dumps(mesh)


def _describe(group: StableGroup) -> tuple[Any, ...]:
    identity = group.identity
    assert identity
    spec = identity.spec
    return tuple(
        _GroupReference(
            identity.family,
            identity.number,
            identity.site,
            not spec.is_closed,
            group.group_name,
            group.group_desc,
            spec.ranks,
            group.request.backend,
            spec.timeout.total_seconds(),
            nccl.describe_options(spec.options) if spec.has_nccl else None,
        )
    )


def _key_of(group: GroupIdentity | _GroupReference) -> tuple[str, int, str]:
    """One that was made offline has no number yet."""
    return group.family, group.number, group.site if group.number < 0 else ""


def _find_or_make(wanted: _GroupReference) -> StableGroup:
    key = _key_of(wanted)
    with _lock:
        for group in reversed(c10d.open_groups()):
            identity = group.identity if isinstance(group, StableGroup) else None
            if identity and _key_of(identity) == key:
                assert isinstance(group, StableGroup)
                return group
        if key in _destroyed:
            return _destroyed[key]
        if not c10d.open_groups():
            raise SamestepError("a variable holds a process group, but this process has no default group any more")
        options = nccl.make_options(wanted.options) if wanted.options else None
        timeout = timedelta(seconds=wanted.timeout_s)
        with carried_identity(wanted.family, wanted.site, wanted.number, wanted.is_open):
            made: StableGroup = c10d.make_group_alone(
                wanted.name, wanted.ranks, wanted.backend, timeout, options, wanted.description
            )
        if not wanted.is_open:
            dist.destroy_process_group(made)
            _destroyed[key] = made
        return made
