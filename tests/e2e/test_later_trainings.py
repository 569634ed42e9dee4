"""Scripts that train more than once, and what their trackers hold when rank 0 has been replaced."""

import os

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.titan import launch
from tests.harness import SCRIPTS, Job, fault
from tests.stored_runs import SAMPLES, write_assets

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_TRACKING_URI": "file:mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def scalars_by_run(folder, tag):
    runs = sorted({path.parent for path in folder.rglob("events.out.tfevents.*")})
    boards = [EventAccumulator(str(run), purge_orphaned_data=False).Reload() for run in runs]
    return [[(event.step, event.value) for event in board.Scalars(tag)] for board in boards]


def mlflow_metric_by_run(job, name):
    runs = sorted((job.out / "mlruns").glob("*/*/metrics"))
    return [[line.split()[1:] for line in (run / name).read_text().splitlines()] for run in runs]


def assert_one_wandb_run(job):
    """Offline, each process has a folder, and `wandb sync` joins those with one id."""
    ids = [path.name.rpartition("-")[2] for path in job.out.rglob("offline-run-*")]
    assert len(ids) > 1 and len(set(ids)) == 1


def run_both(script, plan, oracle, out):
    plain = oracle(script, ranks=2, env=OFFLINE)
    job = Job(out, script, ranks=2, flags=["--spares", 1], plan=plan, env=OFFLINE).wait()
    job.assert_same_as(plain).assert_lossless()
    assert "samestep: warning" not in job.console
    assert_one_wandb_run(job)
    return job, plain


def test_hugging_face(oracle, tmp_path):
    plan = [
        fault("evaluation", 0, 1),
        fault("beginning", 1, 2),
        fault("backward", 1, 23),
        fault("backward", 1, 30),
        fault("update", 0, 34),
        fault("evaluation", 0, 3),
    ]
    job, plain = run_both("train_hf_thrice.py", plan, oracle, tmp_path)
    assert scalars_by_run(job.out, "train/loss") == scalars_by_run(plain.out, "train/loss") != []
    assert mlflow_metric_by_run(job, "loss") == mlflow_metric_by_run(plain, "loss") != []
    assert job.report()["steps"] == 18


def test_lightning(oracle, tmp_path):
    plan = [
        fault("test", 0, 101),
        fault("forward", 0, 215),
        fault("forward", 1, 303),  # where DDP settles its buckets
        fault("loop head", 0, 305, "move"),
        fault("test", 0, 302),
    ]
    job, plain = run_both("fit_thrice.py", plan, oracle, tmp_path)
    assert [incident["kind"] for incident in job.report()["incidents"]].count("planned") == 1
    for name in ("loss", "tested"):
        assert scalars_by_run(job.out, name) == scalars_by_run(plain.out, name) != []
        assert mlflow_metric_by_run(job, name) == mlflow_metric_by_run(plain, name) != []
    tables = [[path.read_text() for path in sorted(run.out.glob("tables/*/*/metrics.csv"))] for run in (job, plain)]
    assert tables[0] == tables[1] and len(tables[0]) == 2


def test_torchtitan(tmp_path):
    assets = write_assets(tmp_path / "assets")
    env = launch.environment("llama4", assets) | OFFLINE
    env["PYTHONPATH"] = os.pathsep.join(map(str, [env["PYTHONPATH"], SCRIPTS, SAMPLES / "scripts"]))
    arguments = launch.arguments("llama4", assets, "tiny_llama4")
    arguments += ["--training.seq_len", 8, "--training.local_batch_size", 2, "--training.steps", 8]
    arguments += ["--metrics.log_freq", 1, "--metrics.enable_tensorboard", "--metrics.enable_wandb"]
    plan = [fault("loop head", 0, 6)]  # after step 5 was logged, and before a snapshot shows that
    job = Job(tmp_path, "torchtitan.train", *arguments, flags=["-m"], ranks=2, plan=plan, env=env).wait()
    assert len(job.assert_lossless()) == 1
    (losses,) = scalars_by_run(job.out, "loss_metrics/global_avg_loss")
    assert [step for step, _ in losses] == list(range(1, 9))
    assert_one_wandb_run(job)
