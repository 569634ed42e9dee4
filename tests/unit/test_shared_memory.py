"""The files in /dev/shm around a move by CRIU."""

import mmap
import os

from samestep._agent.criu import shared_memory
from samestep._worker.transparent import processes


def test_a_restore_first_removes_what_a_killed_restore_of_the_same_rank_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "_SHM", tmp_path)
    monkeypatch.setattr(processes, "list_all", lambda: [os.getpid()])
    (tmp_path / "batch").write_bytes(b"1")
    with open(tmp_path / "batch", "r+b") as file, mmap.mmap(file.fileno(), 1):
        (tmp_path / "batch").unlink()
        with shared_memory.packing() as files:
            pass
    for name in ("batch.cr.1f.ghost", "of another rank.cr.1f.ghost"):
        (tmp_path / name).touch()
    with shared_memory.unpacking(files):
        assert os.listdir(tmp_path) == ["of another rank.cr.1f.ghost"]
