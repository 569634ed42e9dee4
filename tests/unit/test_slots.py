"""Chunks, arenas and slots within one snapshot store."""

from contextlib import closing
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from samestep._protocol.points import Phase, Point
from samestep._snapshots import packing, slots, tensors
from samestep._snapshots.space import Space, aligned
from samestep._snapshots.store import (
    SPILL_SLOT,
    Chunk,
    SnapshotStore,
    TensorRecord,
    backup_index,
    find_loose_sources,
    find_sources,
    loose_index,
)
from samestep._snapshots.tensor_records import GRADIENT, Entry
from samestep._worker.protection import sections_of, size_of
from samestep._worker.state.bulk import fill_units
from tests.unit.small_models import Model, blank, slot_writer, snapshot

ENTRY = Point(4, Phase.ENTRY)
COMMIT = Point(4, Phase.COMMIT)
NEXT = Point(5, Phase.ENTRY)
CHUNK_BYTES = 2048


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "chunk_bytes", lambda _: CHUNK_BYTES)


def index_of(point):
    return backup_index(point.phase, point.call % 2)


# Space.


def test_a_chunk_takes_the_first_gap_that_fits_and_is_known_from_then_on():
    space = Space([(256, 100, 1), (1024, 300, 2), (256, 100, 1)])
    assert (space.used_bytes, space.end) == (768, 1536)
    assert (space.find(100, 1), space.find(100, 2), space.find(300, 1)) == (256, None, None)
    assert [space.take(nbytes, 3) for nbytes in (600, 500, 1, 2)] == [1536, 512, 0, 2304]
    assert space.find(500, 3) == 512


@given(st.lists(st.lists(st.tuples(st.integers(1, 2000), st.booleans()), max_size=8), max_size=5))
def test_no_chunk_overlaps_one_that_is_needed(rounds):
    kept = []
    for sizes in rounds:
        space = Space(kept)
        taken = [(space.take(nbytes, number), nbytes, number) for number, (nbytes, _) in enumerate(sizes)]
        chunks = sorted(kept + taken)
        assert all(offset + nbytes <= later for (offset, nbytes, _), (later, _, _) in pairwise(chunks))
        assert space.used_bytes == sum(aligned(nbytes) for _, nbytes, _ in chunks)
        kept = kept[1:] + [chunk for chunk, (_, stays) in zip(taken, sizes, strict=True) if stays]


# Chunks.

DTYPES = [torch.float32, torch.bfloat16, torch.bool, torch.int64, torch.uint8, torch.complex64]
LAYOUTS = st.sampled_from(["plain", "transposed", "sliced"])


def zeros(shape, dtype, layout):
    if layout == "transposed":
        return torch.zeros(shape[::-1], dtype=dtype).permute(tuple(range(len(shape)))[::-1])
    if layout == "sliced":
        return torch.zeros([*shape, 3], dtype=dtype)[..., 1]
    return torch.zeros(shape, dtype=dtype)


@settings(deadline=None, max_examples=100)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(DTYPES), LAYOUTS, LAYOUTS), max_size=4),
    st.sampled_from([8, 27, 1000]),
)
def test_any_tensors_come_back_from_bounded_chunks(kinds, chunk_bytes):
    sources = [zeros(shape, dtype, layout).copy_(torch.randint(3, shape)) for shape, dtype, layout, _ in kinds]
    targets = [zeros(shape, dtype, layout).fill_(1) for shape, dtype, _, layout in kinds]
    writer = slot_writer(SnapshotStore.create(0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "chunk_bytes", lambda _: chunk_bytes)
        entries = [Entry(str(number), "", source) for number, source in enumerate(sources)]
        label = writer.write_here(blank(ENTRY), [entries[:1], entries[1:]], None)
    assert all(0 < chunk.nbytes <= chunk_bytes for chunk in label.chunks)
    assert label.nbytes == sum(source.nbytes for source in sources)
    with closing(slots.SlotReader([writer.open(label)])) as reader:
        for number in reversed(range(len(targets))):  # any order works, though this one is slower
            reader.refill(str(number), targets[number])
    assert all(map(torch.equal, sources, targets))


def test_a_flipped_bit_in_a_backup_is_noticed():
    model = Model(8, layers=1)
    store = SnapshotStore.create(0)
    writer = slot_writer(store)
    label = writer.write_backup(blank(ENTRY), sections_of(model.units), None)
    assert not any(store.slot_labels()), "a slot counts only once it is sealed"
    writer.seal(index_of(ENTRY), label)
    first_byte = tensors.as_bytes(model.units[0].param.detach())[0].item()
    store.local_arena.write(bytes([first_byte ^ 1]), label.chunks[0].local)
    with pytest.raises(slots.Corrupt, match=r"model\.0\.weight"):
        fill_units(slots.SlotReader([writer.open(store.slot_labels()[index_of(ENTRY)])]), model.registry.units)


@pytest.mark.parametrize(
    "first, second",
    [
        (torch.zeros(512, 512, dtype=torch.float64), torch.full((512, 512), 2.0, dtype=torch.float64)),
        (torch.ones(512, 512, dtype=torch.float64), -torch.ones(512, 512, dtype=torch.float64)),
        (torch.eye(128, 4096), torch.eye(128, 4096).roll(2, dims=0)),
    ],
    ids=["another constant", "another sign", "another permutation"],
)
def test_a_regular_change_is_not_taken_for_a_chunk_that_is_already_stored(first, second):
    writer = slot_writer(SnapshotStore.create(0))
    label = writer.write_here(blank(ENTRY), [[Entry("first", "", first)], [Entry("second", "", second)]], None)
    target = torch.empty_like(second)
    with closing(slots.SlotReader([writer.open(label)])) as reader:
        reader.refill("second", target)
    assert torch.equal(target, second)


def test_frozen_weights_and_constant_buffers_are_stored_once(small_chunks):
    model = Model(32, layers=6, frozen=4)
    buffer = [Entry("rotary cache", "", torch.randn(3000))]
    store = SnapshotStore.create(0)
    writer = slot_writer(store)
    seen = set()
    for point in (ENTRY, NEXT):
        loose = writer.write_here(blank(point), [buffer], None)
        writer.seal(loose_index(Phase.ENTRY, point.call % 2), loose)
        backup = writer.write_backup(blank(point), sections_of(model.units), None)
        writer.seal(index_of(point), backup)
        seen.update(loose.chunks, backup.chunks)
        model.train()
    expected_bytes = size_of(buffer) + size_of(model.entries) + model.trained_bytes
    equal_counts_bytes = 2 * 4 * len(model.units)  # an optimizer's count of steps may be a chunk by itself
    assert expected_bytes - equal_counts_bytes <= sum(chunk.nbytes for chunk in seen) <= expected_bytes
    assert store.local_arena.size() <= sum(aligned(chunk.nbytes) for chunk in seen)


# The slots that a snapshot is restored from.


def held(point, *units, epoch=7, **fields):
    records = [TensorRecord(unit, unit, "uint8", (1,), False, None, 1) for unit in units]
    chunk = Chunk(1, 0, local=0) if epoch is None else Chunk(1, 0, held=0)
    return structs.replace(blank(point, epoch=epoch, **fields), records=records, chunks=[chunk])


AT_ENTRY = snapshot(ENTRY, (index_of(ENTRY), ENTRY))
AT_COMMIT = snapshot(COMMIT, (index_of(COMMIT), COMMIT), (index_of(ENTRY), ENTRY))
BACKUP = {index_of(ENTRY): held(ENTRY, "a", "b")}
GRADIENTS = {index_of(COMMIT): held(COMMIT)}
PARTIAL = {index_of(NEXT): held(NEXT, "a", is_partial=True)}
NEWER = {index_of(NEXT): held(NEXT, "a", "b")}


def spill(point):
    return {SPILL_SLOT: held(point, "a", "b", epoch=None)}


def as_slots(by_index):
    return [by_index.get(index) for index in range(SPILL_SLOT + 1)]


@pytest.mark.parametrize(
    ("label", "present", "expected"),
    [
        (AT_ENTRY, BACKUP, ([ENTRY], 7)),
        (AT_ENTRY, {}, None),
        (AT_ENTRY, {index_of(ENTRY): held(Point(2, Phase.ENTRY), "a", "b")}, None),
        (AT_ENTRY, {index_of(ENTRY): held(ENTRY, "a", is_partial=True)}, None),
        (AT_ENTRY, NEWER, None),
        (AT_ENTRY, BACKUP | spill(ENTRY), ([ENTRY], None)),
        (AT_ENTRY, BACKUP | spill(NEXT), ([ENTRY], 7)),
        (AT_COMMIT, BACKUP | GRADIENTS, ([COMMIT, ENTRY], 7)),
        (AT_COMMIT, BACKUP, None),
        (AT_COMMIT, GRADIENTS | spill(ENTRY), None),
        (AT_COMMIT, BACKUP | GRADIENTS | PARTIAL, ([NEXT, COMMIT, ENTRY], 7)),
        (AT_COMMIT, GRADIENTS | PARTIAL, None),
        (AT_COMMIT, NEWER, ([NEXT], 7)),
        (AT_COMMIT, BACKUP | GRADIENTS | NEWER, ([NEXT], 7)),
        (AT_COMMIT, BACKUP | GRADIENTS | PARTIAL | spill(NEXT), ([NEXT], None)),
        (AT_COMMIT, BACKUP | {index_of(COMMIT): held(COMMIT, epoch=9)}, ([COMMIT, ENTRY], 7)),
    ],
)
def test_the_slots_of_a_snapshot_and_the_epoch_that_they_need(label, present, expected):
    sources = find_sources(label, as_slots(present))
    assert (sources and ([one.point for one in sources.labels], sources.epoch)) == expected


def test_only_the_units_of_a_newer_slot_count_as_updated():
    found = [find_sources(AT_COMMIT, as_slots(BACKUP | GRADIENTS | more)) for more in ({}, PARTIAL, NEWER)]
    assert [sources.updated_units for sources in found] == [set(), {"a"}, {"a", "b"}]


def test_neither_a_spill_nor_a_live_worker_stands_in_for_buffers():
    index = loose_index(Phase.ENTRY, 0)
    label = snapshot(ENTRY, (index, ENTRY), *AT_ENTRY.slots)
    assert find_sources(label, as_slots(BACKUP | spill(ENTRY))) is None
    assert find_loose_sources(label, as_slots(BACKUP)) is None
    assert find_loose_sources(label, as_slots({index: held(ENTRY)})).labels == [held(ENTRY)]


# A backup that overwrites the last one.


class Killed(Exception):
    pass


class InPlace:
    """A rank between two steps. Its store has the last step's backup and gradients, as a SnapshotWriter leaves them."""

    def __init__(self, layers):
        self.model = Model(24, layers, frozen=1)
        self.taker = Model(24, layers, frozen=1)
        self.store = SnapshotStore.create(0)
        self.entry = ENTRY
        writer = slot_writer(self.store)
        writer.seal(index_of(ENTRY), writer.write_backup(blank(ENTRY), sections_of(self.model.units), None))
        self.step()

    def step(self):
        model = self.model
        writer = slot_writer(self.store)
        commit = Point(self.entry.call, Phase.COMMIT)
        model.make_gradients()
        gradients = model.registry.gradients(model.units)
        writer.seal(index_of(commit), writer.write_backup(blank(commit), [gradients], None))
        self.gradient_bytes = size_of(gradients)
        self.snapshot = snapshot(commit, (index_of(commit), commit), (index_of(self.entry), self.entry))
        model.optimizer.step()
        self.entry = Point(commit.call + 1, Phase.ENTRY)

    def back_up(self, after_each_chunk):
        """With a new writer, which knows only what is in the store."""
        writer = slot_writer(self.store, tick=after_each_chunk)
        index = index_of(self.entry)
        sections = sections_of(self.model.units)
        writer.seal(index, writer.write_backup_in_place(index, blank(self.entry), sections, None, lambda: True))
        for old, _ in self.snapshot.slots:
            writer.clear(old)

    def assert_can_be_rebuilt(self):
        """As a replacement does it: units that have not had the update get it from the saved gradients."""
        sources = find_sources(self.snapshot, self.store.slot_labels())
        with closing(slots.SlotReader(map(slot_writer(self.store).open, sources.labels))) as reader:
            fill_units(reader, self.taker.registry.units)
            for unit in self.taker.units:
                unit.param.grad = None
                if unit.param.requires_grad and unit.name not in sources.updated_units:
                    unit.param.grad = torch.empty_like(unit.param)
                    reader.refill(unit.name + GRADIENT, unit.param.grad)
        self.taker.optimizer.step()
        assert self.taker.digest() == self.model.digest()
        return len(sources.updated_units)


def test_a_backup_in_place_can_be_cut_off_at_any_chunk(small_chunks):
    rank = InPlace(layers=17)
    updated = []
    rank.back_up(lambda: updated.append(rank.assert_can_be_rebuilt()))
    assert updated == sorted(updated) and len(set(updated)) > 4
    assert rank.assert_can_be_rebuilt() == len(rank.model.units)


@pytest.mark.parametrize("cuts", [(3, 12, 25), (25, 12, 3), (20, 20, 20)])
def test_a_backup_in_place_can_be_tried_again(cuts, small_chunks):
    rank = InPlace(layers=9)

    def kill_after(chunks):
        left = iter(range(chunks))

        def tick():
            if next(left, None) is None:
                raise Killed

        return tick

    for chunks in cuts:
        with pytest.raises(Killed):
            rank.back_up(kill_after(chunks))
        rank.assert_can_be_rebuilt()
    rank.back_up(rank.assert_can_be_rebuilt)
    assert rank.assert_can_be_rebuilt() == len(rank.model.units)


def test_backups_in_place_take_the_state_its_gradients_and_little_more(small_chunks):
    rank = InPlace(layers=65)
    for _ in range(12):
        rank.back_up(lambda: None)
        rank.step()
    rank.assert_can_be_rebuilt()
    state_bytes = size_of(rank.model.entries)
    # The tenth is for alignment and gaps, which weigh much with chunks this small.
    assert rank.store.local_arena.size() <= 1.1 * (state_bytes + rank.gradient_bytes + state_bytes / 32)
