"""Leads a load: has every node fill its snapshot stores from the newest checkpoint that is whole."""

import logging

from samestep._protocol.messages import Load, Loaded
from samestep._protocol.points import Holdings
from samestep._snapshots.checkpoints import folder, places
from samestep._snapshots.checkpoints.chunks import ChunkReader
from samestep._snapshots.checkpoints.directory import open_directory
from samestep._snapshots.checkpoints.folder import UnusableCheckpoint
from samestep._snapshots.checkpoints.parts import PartContext, ReadPart
from samestep._snapshots.checkpoints.rewind import rewind
from samestep._snapshots.checkpoints.team import Team

_log = logging.getLogger(__name__)


def load_newest(context: PartContext, team: Team, request: Load) -> Loaded:
    rewound = rewind(context, request) if request.tries_backups else None
    if rewound:
        return Loaded(request.generation, rewound, (), is_from_backup=True)
    refusals: list[str] = []
    for place, name in places.find_checkpoints(context.places):
        path = open_directory(context.places[place]).describe(name)
        if path in request.inexact_paths:
            refusals.append(f"the checkpoint {path} is refused by --strict: it was written after an inexact recovery")
            continue
        _log.info("loading the checkpoint %s", path)
        try:
            manifest = folder.read_manifest(open_directory(context.places[place]), name)
            holdings = _load(context, team, request, place, name, manifest)
            return Loaded(request.generation, holdings, tuple(refusals), path, exactness=manifest.exactness)
        except UnusableCheckpoint as reason:
            refusals.append(f"the checkpoint {path} is refused: {reason}")
    return Loaded(request.generation, None, tuple(refusals))


def _load(
    context: PartContext, team: Team, request: Load, place: int, name: str, manifest: folder.CheckpointManifest
) -> tuple[Holdings, ...]:
    directory = open_directory(context.places[place])
    world_size = len(request.store_addresses) * context.workers
    if manifest.format > folder.FORMAT_VERSION:
        raise UnusableCheckpoint(f"it has format {manifest.format}, from a newer samestep; upgrade to read it")
    if manifest.world_size != world_size:
        raise UnusableCheckpoint(
            f"it has world size {manifest.world_size} and this job {world_size}; start the same number of ranks"
        )
    folder.check_sizes(directory, name, manifest)
    for file, (size, checksum) in manifest.files.items():
        if file == folder.METADATA or not manifest.images:  # else each chunk is verified by the node that reads it
            ChunkReader(directory, name, context.tick).verify_file(file, size, checksum)
    parts = team.run(lambda _: ReadPart(request, place, name, manifest))
    for part in parts:
        if part.refusal:
            raise UnusableCheckpoint(part.refusal)
    return tuple(holdings for part in parts for holdings in part.holdings)
