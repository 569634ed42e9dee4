"""One node's part of a load: it reads and checks only the chunks that its ranks need."""

import pickle
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec
import xxhash

from samestep._protocol.points import Holdings, Phase, Spans, to_spans
from samestep._snapshots.backups.remote import SnapshotClient
from samestep._snapshots.checkpoints import folder
from samestep._snapshots.checkpoints.chunks import ChunkReader
from samestep._snapshots.checkpoints.directory import open_directory
from samestep._snapshots.checkpoints.folder import Extent, RankImage, SharedState, StoredTensor, UnusableCheckpoint
from samestep._snapshots.checkpoints.parts import PartContext, PartRead, ReadPart
from samestep._snapshots.checkpoints.slot_bytes import ArenaFiller, Pieces, open_slot, read_record
from samestep._snapshots.files import BODY_START
from samestep._snapshots.store import SlotLabel, SnapshotStore, TensorRecord, backup_index, loose_index, snapshot_index


def read_part(context: PartContext, group: int, order: ReadPart) -> PartRead:
    reader = _PartReader(context, group, order)
    try:
        return PartRead(context.for_each_rank(group, reader.load_rank))
    except UnusableCheckpoint as reason:
        return PartRead([], str(reason))


class _PartReader:
    """What replicas on one node share is read once, by the first of them. The others copy it from that one's slot."""

    def __init__(self, context: PartContext, group: int, order: ReadPart) -> None:
        directory = open_directory(context.places[order.place])
        if folder.read_manifest(directory, order.name) != order.manifest:
            raise FileNotFoundError(f"{directory.describe(order.name)} is another checkpoint on this node")
        self._context = context
        self._group = group
        self._order = order
        self._chunks = ChunkReader(directory, order.name, context.tick)
        self._slots: dict[int, Future[int]] = {rank: Future() for rank in context.ranks_of(group)}  # once filled
        self._shared: dict[Spans, SharedState] = {}
        self._lock = threading.Lock()
        self._by_key: dict[tuple[str, tuple[int, ...]], Extent] = {}
        if not order.manifest.images:  # the leading process has verified every file of such a checkpoint
            metadata = pickle.loads(directory.read(f"{order.name}/{folder.METADATA}"))
            for index, at in metadata.storage_data.items():
                self._by_key[index.fqn, tuple(index.offset)] = Extent(at.relative_path, at.offset, at.length, None)

    def load_rank(self, rank: int) -> Holdings:
        try:
            with self._context.connect(self._order.request, self._group) as client:
                store = client.snapshot_store(rank)
                index = self._fill(client, store, rank)
                holdings = store.holdings()
        except Exception as error:
            self._slots[rank].set_exception(error)
            raise
        self._slots[rank].set_result(index)
        return holdings

    def _fill(self, client: SnapshotClient, store: SnapshotStore, rank: int) -> int:
        images = self._order.manifest.images
        extents = images[rank] if images else [self._by_key[folder.rank_key(rank), (0,)]]
        image = msgspec.msgpack.decode(b"".join(self._chunks.pieces(extents)), type=RankImage)
        label = image.label
        point = label.points[0]
        contents = [(stored.record, self._read(stored)) for stored in image.tensors]
        extras = dict(image.extras)
        for replicas, names in folder.replicated_units(label) if images else ():
            shared = self._read_shared(to_spans(replicas))
            copies = self._copies_on_this_node(client, rank, replicas)
            for name, with_state in names.items():
                for stored in shared[name].tensors if with_state else shared[name].tensors[:1]:
                    copy = copies.get(stored.record.name) if with_state else None
                    contents.append((stored.record, self._checked(stored.record, copy) if copy else self._read(stored)))
                if with_state and shared[name].extras:
                    extras[name] = shared[name].extras
        store.clear()
        filler = ArenaFiller(store.local_arena)
        blank = SlotLabel(point, label.committed, [], {}, [])
        slot_phase = min(point.phase, Phase.COMMIT)  # a return has no slots of its own
        needed = []
        if loose := [pair for pair in contents if not pair[0].unit]:
            needed.append((loose_index(slot_phase, label.turn), point))
            store.slots[needed[0][0]].relabel(filler.fill(blank, loose))
        # The slot is whole, so each rank is a donor to its replicas, and to itself.
        whole = backup_index(slot_phase, label.turn)
        blank = msgspec.structs.replace(blank, extras=extras, is_whole=True, updated=image.updated)
        store.slots[whole].relabel(filler.fill(blank, [pair for pair in contents if pair[0].unit]))
        store.extend_setup_log(image.setup_log)
        snapshot = store.snapshots[snapshot_index(point.phase, label.turn)]
        snapshot.file.write(image.snapshot, BODY_START)
        snapshot.seal(msgspec.structs.replace(label, slots=(*needed, (whole, point))), len(image.snapshot))
        return whole

    def _read_shared(self, replicas: Spans) -> SharedState:
        with self._lock:
            if replicas not in self._shared:
                data = b"".join(self._chunks.pieces(dict(self._order.manifest.shared)[replicas]))
                self._shared[replicas] = msgspec.msgpack.decode(data, type=SharedState)
            return self._shared[replicas]

    def _copies_on_this_node(self, client: SnapshotClient, rank: int, replicas: tuple[int, ...]) -> dict[str, Pieces]:
        first = min(replica for replica in (*replicas, rank) if replica in self._slots)
        if first == rank:
            return {}
        store = client.snapshot_store(first)
        label = store.slots[self._slots[first].result()].label()
        assert label
        slot = open_slot(store.local_arena, label)
        return {record.name: read_record(slot, record) for record in label.records}

    def _read(self, stored: StoredTensor) -> Pieces:
        has_key = stored.key and stored.record.nbytes
        extents = [self._by_key[stored.key, stored.offsets]] if has_key else stored.chunks
        return self._checked(stored.record, self._chunks.pieces(extents))

    def _checked(self, record: TensorRecord, pieces: Pieces) -> Iterator[bytes | memoryview]:
        checksum = xxhash.xxh3_64()
        for piece in pieces:
            checksum.update(piece)
            self._context.tick()
            yield piece
        if checksum.intdigest() != record.checksum:
            raise UnusableCheckpoint(f"its {record.name} is corrupt")
