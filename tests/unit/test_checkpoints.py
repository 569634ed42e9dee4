"""Checkpoint directories, chunks, and what the coordinator does when a save fails."""

import pickle
import signal
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from msgspec import structs

from samestep._agent.checkpointer import Checkpointer
from samestep._coordinator.core import checkpoints, requests
from samestep._coordinator.core.coordinator import Coordinator
from samestep._coordinator.core.effects import Broadcast, Say, Send
from samestep._coordinator.core.membership import Membership
from samestep._protocol import messages as m
from samestep._protocol.cluster import Ports
from samestep._protocol.errors import UsageError
from samestep._protocol.points import Holdings, Phase, Point, Policy, Position, Resumable, to_spans
from samestep._protocol.settings import History, JobSettings
from samestep._protocol.urls import scrub, without_credentials
from samestep._snapshots.checkpoints import chunks, places
from samestep._snapshots.checkpoints.directory import Deposed, open_directory, parse_location
from samestep._snapshots.checkpoints.folder import UnusableCheckpoint
from samestep._snapshots.checkpoints.metadata import build_metadata
from samestep._snapshots.checkpoints.parts import WrittenRank
from samestep._snapshots.checkpoints.shares import share_out
from samestep._snapshots.tensor_records import Entry, describe
from tests.harness import samestep

ENTRY = Point(6, Phase.ENTRY)
HOLDINGS = Holdings(5, 6, Policy.SETTLED, (Resumable(ENTRY, 6, "step", (to_spans((0, 1)),)),))


def nothing():
    pass


@pytest.fixture(params=["", "memory://"], ids=["a folder", "an object store"])
def directory(request, tmp_path):
    return open_directory(f"{request.param}{tmp_path}")


def publish(directory, term, step):
    return directory.publish(term, directory.new_draft(term, step)[0], step, b"{}")


def test_only_complete_checkpoints_count_and_the_two_newest_are_kept(directory):
    assert [publish(directory, 0, step) for step in (1, 2, 2)][1:] == ["step-000000002", "step-000000002.001"]
    _, mark = directory.new_draft(0, 3)
    assert directory.checkpoints() == ["step-000000002.001", "step-000000002"]
    publish(directory, 0, 4)
    assert directory.checkpoints() == ["step-000000004", "step-000000002.001"]
    assert not directory.exists(mark)


def test_a_deposed_coordinator_can_neither_add_a_checkpoint_nor_delete_one(directory, monkeypatch):
    kept = [publish(directory, 0, step) for step in (1, 2)][::-1]
    draft, _ = directory.new_draft(0, 5)
    directory.open_term(1)
    for attempt in (lambda: directory.publish(0, draft, 5, b"{}"), lambda: directory.new_draft(0, 6)):
        with pytest.raises(Deposed):
            attempt()

    def write_when_deposed(path, data, write=directory.write):
        if path.endswith("samestep.json"):
            directory.open_term(2)
        write(path, data)

    monkeypatch.setattr(directory, "write", write_when_deposed)
    with pytest.raises(OSError):
        publish(directory, 1, 7)
    assert directory.checkpoints() == kept


def test_a_probe_tells_a_takeover_from_a_folder_that_is_gone(tmp_path):
    directory = open_directory(str(tmp_path / "saved"))
    directory.open_term(0)
    directory.open_term(1)
    with pytest.raises(Deposed):
        directory.probe(0)
    (tmp_path / "saved").rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError):
        directory.probe(1)


def test_another_programs_checkpoints_are_left_alone(tmp_path):
    (tmp_path / "step-1").mkdir()
    for step in (2, 3, 4):
        publish(open_directory(str(tmp_path)), 0, step)
    assert (tmp_path / "step-1").exists()


def test_a_temporary_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    found = places.list_places(None, tmp_path / "checkpoints")
    publish(places.open_for_saving(found, 1), 0, 3)
    assert places.newest_step(found) == 3
    next(tmp_path.glob("samestep-*")).chmod(0o777)
    assert places.newest_step(found) is None
    with pytest.raises(PermissionError):
        places.open_for_saving(found, 1)


@pytest.mark.parametrize("shape", [(), (7,), (100,), (9, 5), (2, 3, 40)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_a_tensor_is_stored_in_bounded_chunks_that_torch_reads(shape, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)
    directory = open_directory(str(tmp_path))
    tensor = torch.arange(torch.Size(shape).numel()).to(dtype).view(shape)
    data = bytes(chunks.bytes_of(tensor))
    pieces = [data[at : at + 13] for at in range(0, len(data), 13)]
    written = {}
    with chunks.DataFile.create(directory, ".", "data", nothing) as file:
        stored = file.add_tensor(describe(Entry("x", "", tensor)), pieces, written)
        assert file.add_tensor(stored.record, pieces, written) == stored, "equal chunks are written once"
        rank = WrittenRank(0, "data", file.fingerprint, file.add_bytes("image", b"1"), [stored], [], [], {"y": "x"})
    reader = chunks.ChunkReader(directory, ".", nothing)
    found = list(reader.pieces(stored.chunks))
    assert b"".join(found) == data
    assert max(map(len, found)) <= 64

    directory.write(".metadata", pickle.dumps(build_metadata([rank], nothing)))
    loaded = {"x": torch.empty_like(tensor), "y": torch.empty_like(tensor)}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(loaded["x"], tensor) and torch.equal(loaded["y"], tensor)

    directory.write("data", b"?" + directory.read("data")[1:])
    with pytest.raises(UnusableCheckpoint, match="data is corrupt"):
        list(reader.pieces(stored.chunks))


def test_replicas_get_equal_shares_on_different_nodes():
    sizes = {f"{layer}.{kind}": size for layer in range(8) for kind, size in (("weight", 1000), ("bias", 1))}
    writers = share_out(sizes, [0, 1])
    assert sum(sizes[name] for name in sizes if writers[name] == 0) == sum(sizes.values()) / 2
    assert {rank // 8 for rank in share_out(dict.fromkeys("abcd", 1), range(32)).values()} == {0, 1, 2, 3}


def test_credentials_are_never_shown():
    url = "s3://name:pass/word%2B@bucket/job?token=hidden"
    assert without_credentials(url) == "s3://bucket/job"
    assert scrub("no bucket name:pass, word+ or hidden", url) == "no bucket ***:***, *** or ***"


def test_a_bad_location_gets_a_quick_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for url, cure in (("gs://bucket", "the package gcsfs"), ("what://x", "knows no what://"), ("memory://x", "a path")):
        with pytest.raises(UsageError, match=cure):
            parse_location(url)
    assert parse_location("file:///a/b") == "/a/b"
    refused = samestep("run", "--run-dir", "what://name:password@bucket", __file__)
    assert (refused.returncode, "--checkpoint-dir" in refused.stderr, "password" in refused.stderr) == (2, True, False)


class NoChildren:
    def start(self, *_, **__):
        return 1


def test_a_task_that_is_replaced_or_hangs_is_answered(monkeypatch):
    monkeypatch.setattr("samestep._agent.checkpointer.signal_group", lambda *_: None)
    monkeypatch.setattr("samestep._agent.checkpointer._START_S", 0)
    answers = []
    checkpointer = Checkpointer(NoChildren(), "127.0.0.1", answers.append)
    for ticket in (1, 2):
        checkpointer.start(m.CheckpointTask(m.Save(ticket, ENTRY, 5, 6, True, 0, ()), 1, "", ("a", "b"), 0))
    checkpointer.watch()
    checkpointer.watch()
    assert [(answer.ticket, answer.path) for answer in answers] == [(1, None), (2, None)]


class TwoRanks:
    """The real coordinator of a job of one node, whose workers take five steps a second."""

    def __init__(self, checkpoint_step=None, **settings):
        self.core = Coordinator(Membership(JobSettings(2, **settings), 0, "a", 0, 0.0), History())
        self.now = 0.0
        self.sent = []
        self.said = ""
        self.send(m.Join("a", "a", 2, Ports(0, 0, 0, 0), ("host",), checkpoint_step=checkpoint_step))
        self._note(self.core.on_persisted(1, 0.0))

    def _note(self, effects):
        messages = [effect.message for effect in effects if isinstance(effect, Send | Broadcast)]
        self.sent += [getattr(message, "order", message) for message in messages]
        self.said += "".join(f"{effect.text}\n" for effect in effects if isinstance(effect, Say))

    def send(self, message):
        self._note(self.core.from_agent("a", message, self.now))

    def from_workers(self, report):
        for worker in ("worker-1", "worker-2"):
            self.send(m.Relayed(worker, report))

    def wait_for(self, kind, seconds=100):
        """Takes the next message of that kind, if one comes in time. Workers park when they are halted."""
        until = self.now + seconds
        while self.now < until:
            while self.sent:
                message = self.sent.pop(0)
                if isinstance(message, kind):
                    return message
                if isinstance(message, m.Halt):
                    position = Position(ENTRY, "step", 5, 6, Policy.SETTLED, False, ENTRY, 7, HOLDINGS)
                    self.from_workers(m.Parked(message.generation, position))
            self.now += 0.2
            steps = round(self.now * 5)
            activity = m.Activity(m.Region.STEP, steps, steps, ticks=steps)
            workers = self.core.job.membership.workers
            self.send(m.Heartbeat(tuple(m.WorkerActivity(name, activity, 0.0, False) for name in workers)))
            self._note(self.core.tick(self.now))
        return None

    def stop(self):
        self.from_workers(m.ProtectionReport(1, 0, 1, settled=True))
        self.send(m.Signalled(signal.SIGTERM))


def test_a_lost_proposal_or_answer_only_delays_the_next_checkpoint():
    job = TwoRanks(checkpoint_every_s=5.0)
    job.from_workers(m.ProtectionReport(1, 0, 1, settled=True))
    assert job.wait_for(m.Propose) and job.wait_for(m.Propose)
    job.from_workers(m.CheckpointStaged(ENTRY, 6))
    slow = job.wait_for(m.Save)
    for _ in range(3):
        assert not job.wait_for(m.Propose, checkpoints.SILENCE_S - 1)
        job.send(m.StillSaving(slow.ticket))
    assert job.said.count("warning: a checkpoint is overdue") == 1
    assert "checkpoints may not cover" in requests.status(job.core.job, job.core.stalls).protection
    assert job.wait_for(m.Propose)
    job.from_workers(m.CheckpointStaged(ENTRY, 6))
    job.send(m.Saved(job.wait_for(m.Save).ticket, "path"))
    assert "checkpoints cover" in requests.status(job.core.job, job.core.stalls).protection


def test_no_checkpoint_is_staged_while_the_first_steps_hold_two_backups():
    job = TwoRanks(checkpoint_every_s=0.01)
    job.from_workers(m.ProtectionReport(0, 1, 1, settled=True))
    assert job.wait_for(m.Propose)
    assert job.core.job.membership.step >= 3


def test_a_final_save_takes_a_second_place_at_once_and_goes_on_trying_the_first():
    job = TwoRanks()
    job.stop()
    tries = []
    for path in (None, "temporary", None, None, "first"):
        save = job.wait_for(m.Save)
        tries.append(save.place)
        job.send(m.Saved(save.ticket, path, "full", is_last_place=save.place == 1))
    assert tries == [0, 1, 0, 0, 0]
    assert [(donor.rank, donor.is_live) for donor in save.donors] == [(0, True), (1, True)]
    assert job.wait_for(m.Shutdown) and "step 6 is saved in first;" in job.said


@pytest.mark.parametrize("is_deposed", [False, True])
def test_a_final_save_gives_up_at_the_deadline_or_when_it_is_deposed(is_deposed):
    job = TwoRanks(shutdown_timeout_s=20.0)
    job.stop()
    while isinstance(save := job.wait_for(m.Save | m.Shutdown), m.Save):
        job.send(m.Saved(save.ticket, None, "full", is_last_place=save.place == 1, is_deposed=is_deposed))
    assert job.now == pytest.approx(0 if is_deposed else 20, abs=1.5)
    assert "step 6 could not be saved: full" in job.said


def test_the_time_to_load_does_not_count_against_the_spare_timeout():
    job = TwoRanks(checkpoint_step=6, spare_timeout_s=10.0)
    load = job.wait_for(m.Load)
    assert not job.wait_for(m.Shutdown, 60)
    job.send(m.Loaded(load.generation, (structs.replace(HOLDINGS, whole_after=(5,)),) * 2, (), "path"))
    assert not job.wait_for(m.Shutdown, 9)
    assert job.wait_for(m.Shutdown, 2).status == 75
