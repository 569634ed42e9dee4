"""Leads a save: has every node write its part, and then publishes them as one `torch.distributed.checkpoint`."""

import logging
import pickle
from contextlib import suppress

import msgspec

from samestep._protocol.messages import Save
from samestep._protocol.points import Spans, ranks_in
from samestep._snapshots.checkpoints import folder, places, writing
from samestep._snapshots.checkpoints.chunks import DataFile
from samestep._snapshots.checkpoints.directory import CheckpointDirectory, LocalDirectory
from samestep._snapshots.checkpoints.folder import CheckpointManifest, SharedState
from samestep._snapshots.checkpoints.metadata import build_metadata
from samestep._snapshots.checkpoints.parts import PartContext, SharedUnit, Survey, WritePart, WrittenRank
from samestep._snapshots.checkpoints.shares import share_out
from samestep._snapshots.checkpoints.team import Team
from samestep._snapshots.slots import Corrupt

_log = logging.getLogger(__name__)

_SHARED_FILE = "samestep.shared"

_SharedUnits = dict[Spans, list[SharedUnit]]


def save(context: PartContext, team: Team, request: Save, term: int) -> str:
    """Returns the checkpoint's path, fit to be shown."""
    _log.info("saving step %d at %s", request.steps, request.point)
    directory = places.open_for_saving(context.places, request.place)
    draft, mark = directory.new_draft(term, request.steps)
    try:
        shared = _plan_shares(context, team, request)
        groups = {replicas: {rank // context.workers for rank in ranks_in(replicas)} for replicas in shared}

        def order_for(group: int) -> WritePart:
            return WritePart(request, draft, mark, [pair for pair in shared.items() if group in groups[pair[0]]])

        ranks = [written for part in team.run(order_for) for written in part.ranks]
        manifest = _finish_draft(context, directory, draft, request, ranks, shared)
        directory.remove_file(mark)
        name = directory.publish(term, draft, request.steps, msgspec.json.encode(manifest), request.kept_steps)
    except Exception:
        team.dismiss()
        if isinstance(directory, LocalDirectory):  # a server that has just failed would hold up the answer
            with suppress(OSError):
                directory.remove(draft)
        raise
    if request.place < len(context.places) - 1:
        places.clear_last_place(context.places)
    return directory.describe(name)


def _plan_shares(context: PartContext, team: Team, request: Save) -> _SharedUnits:
    needed: dict[Spans, dict[str, bool]] = {}
    for surveyed in team.run(lambda _: Survey(request)):
        for replicas, names in surveyed.units:
            needed.setdefault(replicas, {}).update(names)
    shared = {}
    for replicas, names in needed.items():
        # For a background checkpoint, the replicas have divided the units when they staged them.
        writers = {} if request.is_background else _choose_writers(context, request, replicas, list(names))
        shared[replicas] = [SharedUnit(name, with_state, writers.get(name)) for name, with_state in names.items()]
        context.tick()
    return shared


def _choose_writers(context: PartContext, request: Save, replicas: Spans, names: list[str]) -> dict[str, int]:
    members = set(ranks_in(replicas))
    donors = [donor.rank for donor in request.donors if donor.rank in members]
    if not donors:
        raise Corrupt("no copy is left of some replicated weights")
    with writing.open_shared(context, request, donors[0]) as sources:
        sizes = {name: sum(record.nbytes for record, _ in source.tensors) for name, source in sources.items()}
    return share_out({name: sizes.get(name, 0) for name in names}, donors)


def _finish_draft(
    context: PartContext,
    directory: CheckpointDirectory,
    draft: str,
    request: Save,
    ranks: list[WrittenRank],
    shared: _SharedUnits,
) -> CheckpointManifest:
    files = {written.file: written.fingerprint for written in ranks}
    images = [written.image.chunks for written in ranks]
    manifest = CheckpointManifest(folder.FORMAT_VERSION, request.steps, len(ranks), files, images)
    manifest.exactness = request.exactness
    if shared:
        with DataFile.create(directory, draft, _SHARED_FILE, context.tick) as file:
            for replicas, state in _merge_shares(ranks, shared).items():
                manifest.shared.append((replicas, file.add_bytes("", msgspec.msgpack.encode(state)).chunks))
        files[file.name] = file.fingerprint
    with DataFile.create(directory, draft, folder.METADATA, context.tick) as file:
        pickle.dump(build_metadata(ranks, context.tick), file)
    files[file.name] = file.fingerprint
    folder.check_sizes(directory, draft, manifest)
    return manifest


def _merge_shares(ranks: list[WrittenRank], shared: _SharedUnits) -> dict[Spans, SharedState]:
    merged: dict[Spans, SharedState] = {replicas: {} for replicas in shared}
    for written in ranks:
        for replicas, share in written.shared:
            merged[replicas].update(share)
    for replicas, units in shared.items():
        for unit in units:
            if unit.name not in merged[replicas]:
                raise Corrupt(f"no replica has {unit.name} in memory any more")
    return merged
