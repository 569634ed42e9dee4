"""TorchTitan's own trainer, started as `-m torchtitan.train`."""

import shutil
from functools import cache

import pytest

from benchmarks.titan import launch
from samestep._import_hooks import is_known_trainer
from tests.harness import SCRIPTS, Job, fault
from tests.stored_runs import start_torchtitan

STEPS = 14
FAULTS = [
    fault("forward", 3, 2),
    fault("backward", 0, 4),
    fault("protected", 1, 6),
    fault("update", 2, 8),
    fault("loop head", 1, 10, "move"),
]
LAYOUTS = {
    "llama4 hsdp+ep": {"data_parallel_replicate_degree": 2, "expert_parallel_degree": 2},
    "deepseek fsdp+tp+ep": {"tensor_parallel_degree": 2, "expert_parallel_degree": 2},
    "deepseek fsdp+pp": {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "1F1B"},
}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return launch.write_assets(tmp_path_factory.mktemp("assets"))


def start(out, assets, layout, *more, flags=(), gpu_env=None, **options):
    model = layout.split()[0]
    env = launch.environment(model, assets)
    env["PYTHONPATH"] += f":{SCRIPTS}"
    if gpu_env:
        env = gpu_env | env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{gpu_env['PYTHONPATH']}"}
    validation = ["--validator.enable", "--validator.freq", 12, "--validator.steps", 1]
    validation += ["--validator.dataloader.dataset", "c4_test", "--validator.dataloader.dataset_path", assets / "text"]
    arguments = [
        *launch.arguments(model, assets, "titan_plugin"),
        *(word for name, value in LAYOUTS[layout].items() for word in (f"--parallelism.{name}", value)),
        *("--training.seq_len", 32, "--training.local_batch_size", 2, "--training.steps", STEPS),
        *("--training.global_batch_size", 8),  # two rounds of accumulation where two ranks share the data
        *(validation if "tp" in layout else ()),
        *("--metrics.log_freq", 1, "--checkpoint.enable", "--checkpoint.interval", 6, *more),
    ]
    return Job(out, "torchtitan.train", *arguments, flags=[*flags, "-m"], env=env, **options)


@pytest.fixture(scope="module")
def plain_runs(assets, tmp_path_factory):
    return cache(lambda layout: start(tmp_path_factory.mktemp("plain"), assets, layout, plain=True).wait())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stock_trainer_ends_with_the_same_bits(layout, assets, plain_runs, tmp_path):
    plan = list(FAULTS)
    more = ["--checkpoint.async_mode", "async"]
    if layout == "deepseek fsdp+tp+ep":
        plan.append(fault("validation", 3, 12))
    job = start(tmp_path, assets, layout, *more, flags=["--spares", 1], plan=plan).wait()
    assert len(job.assert_same_as(plain_runs(layout)).assert_lossless()) == len(plan)
    assert "protected against" in job.console and "not protected" not in job.console
    assert (job.out / "outputs/checkpoint/step-6/.metadata").exists()
    first, replacement = ((job.out / f"propagations-{pid}").stat().st_size for pid in job.pids(3)[:2])
    assert replacement < first / 2, "a replacement reuses the shardings that its rank has worked out"


def test_a_job_that_began_at_its_own_checkpoint_is_protected(assets, plain_runs, tmp_path):
    layout = "llama4 hsdp+ep"
    checkpoint = "outputs/checkpoint/step-6"
    shutil.copytree(plain_runs(layout).out / checkpoint, tmp_path / checkpoint)
    plan = [fault("backward", 2, 7), fault("forward", 0, 13)]  # the second finds a newer checkpoint
    job = start(tmp_path, assets, layout, flags=["--spares", 1], plan=plan).wait()
    assert job.final() == plain_runs(layout).final()
    assert [int(line["key"]) for line in job.log(1)] == list(range(7, STEPS + 1))
    assert [incident["step"] for incident in job.assert_lossless()] == [6, 12]


def test_fsdp_alone_is_protected(tmp_path):
    """Its device mesh has fake groups, and the trainer sets a timeout on those too."""
    plain = start_torchtitan(tmp_path / "plain", expert_ranks=1, plain=True).wait()
    job = start_torchtitan(tmp_path, expert_ranks=1, plan=[fault("backward", 1, 4)]).wait()
    job.assert_same_as(plain).assert_lossless()


def test_only_known_releases_are_taken_on(tmp_path, monkeypatch):
    main_file = tmp_path / "torchtitan" / "train.py"
    version = tmp_path / "assets" / "version.txt"
    assert not is_known_trainer(main_file)
    version.parent.mkdir()
    for release, is_known in (("0.4.0\n", False), ("0.3.1\n", True)):
        version.write_text(release)
        assert is_known_trainer(main_file) == is_known
    monkeypatch.setenv("SAMESTEP_INTEGRATIONS", "0")
    assert not is_known_trainer(main_file)
