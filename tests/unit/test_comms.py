"""The rules by which threads and the store's keys get through a recovery, without any process."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch.distributed as dist

from samestep._compat import handoffs
from samestep._worker.collectives import sequences, store_journal
from samestep._worker.collectives.sequences import SETUP, Origin, RankOffer, Tag, Terms, ThreadSequence
from samestep._worker.collectives.store_journal import StoreJournal, StoreWrite, set_in_replay, write_again

OP = object()


def after(step):
    return Origin(step, 0)


def survivor(finished, waits_at=None, saved_bytes=0):
    """Its thread has made one collective after each of those steps."""
    sequence = ThreadSequence("metrics", (0, 1))
    for step in finished:
        sequence.finish(sequence.add(after(step), OP, saved_bytes))
    if waits_at is not None:
        sequence.add(after(waits_at), OP).started_in = 0
    return sequence


def agree(survivors, replacement_since=None, replayed=()):
    offers = [RankOffer(True, SETUP, frozenset(), {sequence.name: sequence.offer()}) for sequence in survivors]
    if replacement_since is not None:
        offers.append(RankOffer(False, after(replacement_since), frozenset(map(after, replayed)), {}))
    sent = [msgspec.msgpack.decode(msgspec.msgpack.encode(offer), type=RankOffer) for offer in offers]
    return Terms("metrics", tuple(sent))


def repeats(sequence, terms):
    return [turn.tag.origin.calls for turn in sequence.to_repeat(terms)]


def allowed(terms):
    return [step for step in range(10) if terms.allow(Tag(after(step), 0))]


def test_a_survivor_repeats_only_what_the_replacement_will_issue():
    sequence = survivor(range(8))
    terms = agree([sequence], replacement_since=6, replayed=[4])
    assert repeats(sequence, terms) == [4, 6, 7]
    assert not terms.allow(Tag(after(4), 0), in_replay=False)


def test_the_lost_workers_backlog_is_made_by_no_one():
    sequence = survivor(range(3), waits_at=3)
    terms = agree([sequence], replacement_since=6)
    assert (repeats(sequence, terms), allowed(terms)) == ([], [6, 7, 8, 9])


def test_a_rank_repeats_what_another_survivor_did_not_get():
    ahead, behind = survivor(range(5)), survivor(range(4), waits_at=4)
    terms = agree([ahead, behind])
    assert (repeats(ahead, terms), repeats(behind, terms)) == ([4], [])


def test_what_one_rank_has_forgotten_is_made_by_no_one():
    forgetful, other = survivor(range(8), saved_bytes=sequences.LOG_BYTES // 2), survivor(range(8))
    terms = agree([forgetful, other], replacement_since=2)
    assert repeats(forgetful, terms) == repeats(other, terms) == [6, 7]
    assert allowed(terms) == [6, 7, 8, 9]


def test_a_collective_whose_inputs_were_not_kept_is_lost_for_all():
    sequence = survivor([])
    turn = sequence.add(after(5), OP, is_repeatable=False)
    turn.started_in = 0
    assert allowed(agree([sequence], replacement_since=0)) == [6, 7, 8, 9]
    assert turn.is_lost


def test_a_save_that_one_rank_has_finished_is_not_begun_again():
    sequence = survivor([])
    sequence.finish(save := sequence.add(after(5), None))
    terms = agree([sequence, survivor([], waits_at=5)], replacement_since=5)
    assert terms.was_finished(save.tag)
    assert not terms.allow(save.tag)


@pytest.fixture
def note(monkeypatch):
    """Its one item goes with all work that is handed over."""
    patched = [(threading.Thread, "start"), (queue.Queue, "_put"), (queue.Queue, "_get"), (queue, "SimpleQueue")]
    for owner, name in [*patched, (ThreadPoolExecutor, "submit")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    current = ["start"]
    handoffs.follow(lambda _: current[0])
    return current


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_note_stays_with_its_item(note, kind):
    items = getattr(queue, kind)()
    for note[0] in ("first", "second"):
        items.put(note[0].upper())
    note[0] = "task"
    with ThreadPoolExecutor(1) as executor:
        seen = executor.submit(
            lambda: [handoffs.current_note(), *((items.get(), handoffs.current_note()) for _ in "12")]
        )
    assert seen.result() == ["task", ("FIRST", "first"), ("SECOND", "second")]


def journal_of(**writes):
    journal = StoreJournal()
    journal.adopt(writes)
    return journal.writes


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_a_new_store_gets_the_latest_values_in_any_order(order):
    store = dist.HashStore()
    store.set("live", "new")
    first = journal_of(best=StoreWrite(1, b"a"), gone=StoreWrite(1, b"x"), count=StoreWrite(1, added=3))
    second = journal_of(
        best=StoreWrite(2, b"b"), gone=StoreWrite(2), count=StoreWrite(2, added=4), live=StoreWrite(2, b"old")
    )
    actions = [
        lambda: write_again(store, first),
        lambda: write_again(store, second),
        lambda: set_in_replay(store, "best", b"none"),
    ]
    for index in order:
        actions[index]()
    assert store.multi_get(["best", "count", "live"]) == [b"b", b"7", b"new"]
    assert not store.check(["gone"])


def test_the_journal_of_a_script_that_sets_a_key_in_each_step_stops_growing(monkeypatch):
    monkeypatch.setattr(store_journal, "KEPT_BYTES", 3000)
    journal = StoreJournal()
    for step in range(10_000, 20_000):
        journal.note_value(f"key {step}", b"value")
    assert list(journal.writes) == [f"key {step}" for step in range(19_900, 20_000)]


def test_a_snapshot_has_the_newest_writes_that_fit():
    journal = StoreJournal()
    for index in range(5000):
        journal.note_value(f"key {index}", b"value")
    journal.note_value("large", bytes(store_journal.CARRIED_BYTES))
    carried = msgspec.msgpack.decode(journal.encode_newest())
    assert "key 4999" in carried
    assert not {"key 0", "large"} & carried.keys()
