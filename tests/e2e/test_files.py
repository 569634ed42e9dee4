"""The user's files, and the results of `samestep.once`, when code runs again."""

from tests.harness import Job, fault

SCRIPT = "write_files.py"


def files_of(job, rank):
    (folder,) = job.out.glob(f"rank{rank}-*")  # `once` made it, in the first of many processes
    return {path.name: path.read_bytes() for path in (folder / "files").iterdir()}


def test_replacements_and_a_resumed_run_leave_the_files_of_a_plain_run(oracle, tmp_path):
    plan = [
        fault("set-up", 0),
        fault("forward", 0, 6),
        fault("forward", 1, 9, "stop job"),
        fault("forward", 0, 11),
        fault("loop head", 1, 13, "move"),
    ]
    first = Job(tmp_path, SCRIPT, ranks=2, plan=plan)
    assert first.process.wait() and "is saved in" in first.console, first.console
    for copy in (first.run.path / "once").iterdir():
        copy.unlink()  # the checkpoint has them too
    job = Job(tmp_path, SCRIPT, ranks=2, plan=plan).wait()
    plain = oracle(SCRIPT, ranks=2)
    job.assert_same_as(plain).assert_lossless(("live", "disk"))
    for rank in range(2):
        assert files_of(job, rank) == files_of(plain, rank)
    assert (job.out / "name-0").read_text() == (job.out / "name-1").read_text()
    assert int((job.out / "pid-0").read_text()) == job.pids(0)[-1]
    assert "warning" not in job.console
