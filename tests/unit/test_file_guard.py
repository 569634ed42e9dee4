"""What a replacement's repeated code does to real files."""

import builtins
import io
import logging
import os
import pickle
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout

from samestep._worker.files.guard import FileGuard
from samestep._worker.files.overlay import Overlay, SetupMarks
from samestep._worker.runtime import is_installed

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|torch.distributed is disabled|existing checkpoint)")


class Replay:
    def __init__(self):
        self.place = None
        self.warnings = []
        self.marks = SetupMarks()
        self.guard = FileGuard(lambda: self.place, self.warnings.append, is_installed)

    def end_first_setup(self):
        self.marks.ended_ns = time.time_ns()
        while True:  # until files are stamped with a later time
            with tempfile.TemporaryFile() as probe:
                if os.fstat(probe.fileno()).st_ctime_ns > self.marks.ended_ns:
                    return

    def begin(self, is_in_setup=True):
        self.guard.begin(Overlay(self.marks, lambda: None, []))
        if not is_in_setup:
            self.guard.end_setup()

    def real(self, path):
        with self.guard.lifted():
            return Path(path).read_text()


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay = Replay()
    yield replay
    replay.guard.end()


def everything():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def weights(value):
    return {"weight": torch.full((4,), float(value))}


def with_descriptor(value):
    fd = os.open("out/file", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(fd, b"%d" % value)
    os.fsync(fd)
    os.close(fd)


def through_a_draft(value):
    torch.save(weights(value), "out/draft")
    os.replace("out/draft", "out/model.pt")


def through_a_folder(value):
    os.mkdir("out/draft")
    Path("out/draft/file").write_text(str(value))
    shutil.rmtree("out/final", ignore_errors=True)
    os.rename("out/draft", "out/final")


def into_an_open_file(value):
    with open("out/model.pt", "wb") as file:
        torch.save(weights(value), file)
        os.fsync(file)


def with_a_link(value):
    Path("out/latest").unlink(missing_ok=True)
    Path(f"out/{value}").write_text(str(value)) if value == 1 else None
    os.symlink(str(value), "out/latest")


def by_copying(value):
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(str(value))
        file.flush()
        shutil.copy2(file.name, "out/copy")


def as_an_archive(value):
    with tarfile.open("out/all.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(str(value)))


def after_clearing(value):
    shutil.rmtree("out")
    assert not os.path.exists("out")
    os.makedirs("out")
    assert not os.listdir("out") and not list(Path("out").glob("*"))
    with open("out/file", "x") as file:
        file.write(str(value))
    assert os.listdir("out") == ["file"]


def with_rotation(value):
    if os.path.exists("out/last"):
        os.replace("out/last", "out/previous")
    Path("out/last").write_text(str(value))
    if value == 1:
        Path("out/previous").write_text("0")


def as_pretrained(value):
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(value)
    GPT2Model(GPT2Config(vocab_size=8, n_positions=value, n_embd=4, n_layer=1, n_head=1)).save_pretrained("out")


WRITERS = {
    "pathlib": lambda value: Path("out/file").write_text(str(value)),
    "torch.save": lambda value: torch.save(weights(value), "out/model.pt"),
    "safetensors": lambda value: safetensors.torch.save_file(weights(value), "out/model.safetensors"),
    "torch.jit.save": lambda value: torch.jit.save(torch.jit.script(torch.nn.Linear(value, 1)), "out/scripted.pt"),
    "np.save": lambda value: np.save("out/array", np.full(3, value)),
    "np.savez": lambda value: np.savez("out/arrays", first=np.full(3, value)),
    "dcp.save": lambda value: dcp.save(weights(value), checkpoint_id="out/dcp"),
    **{
        writer.__name__: writer
        for writer in (
            *(with_descriptor, through_a_draft, through_a_folder, into_an_open_file, with_a_link, by_copying),
            *(as_an_archive, after_clearing, with_rotation, as_pretrained),
        )
    },
}


@pytest.mark.parametrize("is_in_setup", [True, False])
@pytest.mark.parametrize("writer", WRITERS)
def test_what_training_wrote_stays_as_it_is(writer, is_in_setup, replay):
    os.mkdir("out")
    replay.end_first_setup()
    WRITERS[writer](1)
    before = everything()
    replay.begin(is_in_setup)
    WRITERS[writer](2)
    replay.guard.end()
    assert everything() == before and not replay.warnings
    WRITERS[writer](3)
    assert everything() != before


@pytest.mark.parametrize("writer", WRITERS)
def test_a_new_node_gets_what_the_set_up_writes(writer, replay):
    os.mkdir("out")
    WRITERS[writer](1)
    expected = everything().keys()
    shutil.rmtree("out")
    replay.begin()
    os.mkdir("out")
    WRITERS[writer](1)
    replay.guard.end()
    assert everything().keys() == expected and not replay.warnings


def test_a_file_is_read_back_as_written_until_code_is_skipped(replay):
    Path("best.json").write_text("from training")
    replay.begin()
    for text in ("first", "second"):
        Path("best.json").write_text(text)
        assert Path("best.json").read_text() == text and os.path.getsize("best.json") == len(text)
    replay.place = 1
    assert Path("best.json").read_text() == "from training"


def test_weights_that_are_saved_again_between_loops_are_read_back_as_they_were(replay):
    torch.save(weights(1), "stage.pt")
    replay.begin(is_in_setup=False)
    torch.save(weights(2), "stage.pt")
    assert torch.load("stage.pt")["weight"][0] == 1
    torch.save(weights(2), "not here.pt")
    replay.guard.end()
    assert len(replay.warnings) == 1 and "not here.pt" in replay.warnings[0]


def test_a_file_that_only_the_set_up_writes_is_written_by_each_process(replay):
    for name in ("pid", "renamed"):
        Path(name).write_text("first")
    replay.end_first_setup()
    for text in ("second", "third"):
        replay.begin()
        Path("pid").write_text(text)
        Path("draft").write_text(text)
        Path("draft").replace("renamed")
        assert replay.real("pid") == replay.real("renamed") == text
        replay.guard.end()
    Path("pid").write_text("from training")
    replay.marks.rewritten[os.path.realpath("pid")] -= 1  # in case the clock has not ticked
    replay.begin()
    Path("pid").write_text("fourth")
    assert replay.real("pid") == "from training"


@pytest.mark.parametrize("left", ["", "hea", "head\nepoch 0\n1\n"])
def test_a_log_keeps_its_history_and_goes_on(left, replay):
    Path("log").write_text(left)
    replay.begin()
    with open("log", "w") as log:
        log.write("head\n")
        replay.guard.end_setup()
        log.write("epoch 0\n")
        replay.guard.end()
        log.write("2\n")
    assert log.name == "log"
    assert Path("log").read_text() == "head\nepoch 0\n" + "1\n" * ("1" in left) + "2\n"


def test_only_the_set_up_appends_again(replay):
    Path("log").write_text("start\nepoch 0\n")
    replay.begin()
    handler = logging.FileHandler("log")
    handler.stream.write("start again\n")
    replay.guard.end_setup()
    handler.stream.write("epoch 0\n")
    with open("log", "a") as log:
        log.write("epoch 0\n")
    replay.guard.end()
    handler.stream.write("new\n")
    handler.close()
    assert Path("log").read_text() == "start\nepoch 0\nstart again\nnew\n"


def test_an_open_file_can_still_be_written_over(replay):
    Path("status").write_text("step 10")
    replay.begin()
    with open("status", "w") as status:
        replay.guard.end()
        status.seek(0)
        status.write("step 11")
    assert Path("status").read_text() == "step 11"


def test_a_memory_map_keeps_its_rows_and_goes_on(replay):
    np.array([1, 0], "u1").tofile("rows")
    replay.begin()
    rows = np.memmap("rows", "u1", "w+", shape=2)
    replay.guard.end()
    rows[1] = 2
    rows.flush()
    assert Path("rows").read_bytes() == b"\1\2" and not replay.warnings


def test_what_the_lost_worker_removed_or_moved_is_no_error(replay):
    Path("moved").write_text("kept")
    replay.begin(is_in_setup=False)
    os.remove("gone")
    shutil.rmtree("gone too")
    os.rename("source", "moved")
    assert Path("moved").read_text() == "kept"


def test_a_patched_function_can_be_pickled(replay):
    replay.begin()
    pickled = pickle.dumps((open, os.remove, shutil.rmtree))
    replay.guard.end()
    assert pickle.loads(pickled) == (open, os.remove, shutil.rmtree)


def test_a_lock_still_locks(replay):
    with FileLock("cache.lock"):
        replay.begin()
        with pytest.raises(Timeout):
            FileLock("cache.lock").acquire(timeout=0)


def test_nothing_is_left_of_the_guard_at_its_end(replay):
    def functions():
        return builtins.open, io.open, os.open, os.stat, shutil.rmtree, safetensors.torch.serialize_file

    Path("file").write_text("old")
    before = list(map(id, functions()))
    replay.begin()
    with open("file", "w") as file:
        stand_in = os.readlink(f"/proc/self/fd/{file.fileno()}")
    assert not set(map(id, functions())) & set(before)
    replay.guard.end()
    assert list(map(id, functions())) == before and not os.path.exists(stand_in)
