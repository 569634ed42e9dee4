"""Which of the first steps a replacement runs again."""

from collections import Counter

from tests.harness import Job, fault

BUILDERS = ["hook", "file", "collective", "other_shape", "torchscript"]


def test_a_second_step_runs_again_only_if_it_built_more_than_buckets(oracle, tmp_path):
    """With three ranks, other buckets would give other sums. Rank 0 chooses them, and rank 2 is told."""
    plan = [fault("loop head", 2, 15), fault("loop head", 0, 17)]
    job = Job(tmp_path, "train_lazily.py", ranks=3, flags=["--spares", 1], plan=plan).wait()
    job.assert_same_as(oracle("train_lazily.py", ranks=3)).assert_lossless()
    for rank in (2, 0):
        warm_ups = Counter((job.out / f"warm-ups-{job.pids(rank)[1]}").read_text().split())
        assert warm_ups == {"buckets": 1, "nothing": 1, **dict.fromkeys(BUILDERS, 2)}
