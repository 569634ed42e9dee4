"""Scripts for Hugging Face's and Lightning's trainers, which have no line for samestep."""

import csv

import pytest

from samestep._import_hooks import mentions_trainer
from samestep._snapshots.memory_limit import available_memory
from tests.harness import ROOT, Job, fault, samestep
from tests.hosts import need

SPARE = ["--spares", 1]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def assert_logged_once(job, plain):
    assert [line["key"] for line in job.log(0)] == [line["key"] for line in plain.log(0)]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_hugging_face_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_hugging_face(kind, oracle, tmp_path)


def check_hugging_face(kind, oracle, out, **options):
    plan = [
        fault("accumulating", 1, 0),
        fault("backward", 2, 3),
        fault("evaluation", 3, 5),
        fault("backward", 0, 9),  # in the second epoch
        fault("saving", 0, 10),
        fault("update", 0, 12),
        fault("loop head", 1, 14, "move"),
        fault("loop head", 0, 19),
        fault("saving", 2, 20),
        fault("end", 0),
    ]
    plain = oracle("train_hf.py", kind, **options)
    job = Job(out, "train_hf.py", kind, flags=SPARE, plan=plan, **options).wait()
    incidents = job.assert_same_as(plain).assert_lossless()
    assert [incident["kind"] for incident in incidents].count("planned") == 1
    assert_logged_once(job, plain)
    assert files_in(job.out / "saved") == files_in(plain.out / "saved")
    assert job.report()["steps"] == 28 and "not protected" not in job.console


def test_hugging_face_resumes_from_its_own_checkpoint_in_the_middle_of_an_epoch(oracle, tmp_path):
    env = {"RESUME": str(oracle("train_hf.py", "ddp").out / "saved" / "checkpoint-25")}
    plan = [fault("backward", 1, 25), fault("backward", 0, 27), fault("saving", 0, 30), fault("backward", 2, 37)]
    job = Job(tmp_path, "train_hf.py", "resumed", flags=SPARE, plan=plan, env=env).wait()
    job.assert_same_as(oracle("train_hf.py", "resumed", env=env)).assert_lossless()
    assert job.report()["steps"] == 42


def test_hugging_face_with_a_stream_that_rank_0_deals_out(oracle, tmp_path):
    plan = [fault("backward", 2, 3), fault("backward", 0, 8), fault("accumulating", 1, 9), fault("backward", 3, 14)]
    job = Job(tmp_path, "train_hf.py", "stream", flags=SPARE, plan=plan).wait()
    job.assert_same_as(oracle("train_hf.py", "stream")).assert_lossless()


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "manual"])
def test_lightning_ends_with_the_same_bits(kind, oracle, tmp_path):
    check_lightning(kind, oracle, tmp_path)


def check_lightning(kind, oracle, out, **options):
    epoch = 13 if kind == "manual" else 7
    plan = [
        fault("accumulating", 1, 0),
        fault("backward", 2, 3),
        fault("saving", 1, 5),
        fault("evaluation", 3, epoch),
        fault("backward", 0, epoch + 2),
        fault("accumulating", 2, epoch + 4),
        fault("saving", 0, 2 * epoch),
        fault("update", 0, 2 * epoch + 2),
        fault("loop head", 1, 2 * epoch + 3 + (kind == "manual"), "move"),
        fault("end", 0),
    ]
    script = "train_lightning.py"
    plain = oracle(script, kind, **options)
    job = Job(out, script, kind, flags=SPARE, plan=plan, **options).wait()
    incidents = job.assert_same_as(plain).assert_lossless()
    assert [incident["kind"] for incident in incidents].count("planned") == 1
    assert_logged_once(job, plain)
    assert files_in(job.out / "logs") == files_in(plain.out / "logs")
    tables = [(run.out / "logs/lightning_logs/version_0/metrics.csv").read_text() for run in (job, plain)]
    assert list(csv.reader(tables[0].splitlines())) == list(csv.reader(tables[1].splitlines()))
    assert job.report()["steps"] == 4 * epoch and "not protected" not in job.console


def test_lightning_resumes_from_its_own_checkpoint_in_the_middle_of_an_epoch(oracle, tmp_path):
    script = "train_lightning.py"
    env = {"RESUME": str(next(oracle(script, "ddp").out.rglob("every-step=25.ckpt")))}
    plan = [fault("backward", 1, 25), fault("backward", 0, 27), fault("saving", 0, 30), fault("backward", 2, 37)]
    job = Job(tmp_path, script, "ddp", flags=SPARE, plan=plan, env=env).wait()
    job.assert_same_as(oracle(script, "ddp", env=env)).assert_lossless()


@pytest.mark.parametrize("script", ["train_hf.py", "train_lightning.py"])
def test_a_stopped_trainer_goes_on_from_our_checkpoint(script, oracle, tmp_path):
    plan = [fault("backward", 1, 9, "stop job"), fault("backward", 0, 10)]
    first = Job(tmp_path, script, "ddp", plan=plan)
    assert first.process.wait() and "is saved in" in first.console, first.console
    job = Job(tmp_path, script, "ddp", flags=SPARE, plan=plan).wait()
    plain = oracle(script, "ddp")
    job.assert_same_as(plain).assert_lossless(("live", "disk"))
    assert "resumed from the checkpoint of step" in job.console
    assert_logged_once(job, plain)


def test_the_fine_tuning_example_ends_with_the_same_bits(oracle, tmp_path):
    need(available_memory() > 12 << 30, "four ranks of distilgpt2 need 12 GiB of free memory")
    command = ["finetune.py", "--samples", 12, "--context", 16, "--batch", 1, "--blocks", 1, "--epochs", 3]
    plan = [fault("saving", 0, 3), fault("backward", 0, 4), fault("loop head", 2, 5, "move")]
    plain = oracle(*command)
    job = Job(tmp_path, *command, flags=SPARE, plan=plan).wait()
    incidents = job.assert_same_as(plain).assert_lossless()
    assert [incident["kind"] for incident in incidents] == ["unplanned", "unplanned", "planned"]
    held_out = [float(line["values"][1]) for line in job.log(0) if line["values"][1] != "None"]
    assert held_out[-1] < held_out[0]
    weights = [(run.out / "finetuned" / "model.safetensors").read_bytes() for run in (job, plain)]
    assert weights[0] == weights[1]


def test_the_accelerate_example_passes_a_drill(tmp_path):
    example = ROOT / "examples" / "train_accelerate.py"
    done = samestep("drill", "--nproc-per-node", 3, "--faults", 5, example, "--samples", 4000, cwd=tmp_path)
    assert done.stdout.splitlines()[-1].startswith("SAME BITS"), done.stdout + done.stderr


def test_an_unknown_release_is_named_and_fails_as_under_torchrun(tmp_path):
    job = Job(tmp_path, "declined.py", "4.57.1", ranks=2).wait(status=1)
    assert "not protected, and runs as under torchrun: samestep does not know transformers 4.57.1" in job.console
    assert "rank 1 killed by SIGKILL" in job.console and not job.report()["incidents"]


def test_a_second_training_that_cannot_be_protected_says_so(tmp_path):
    console = Job(tmp_path, "declined.py", "installed", "4.57.1", ranks=2).wait(status=1).console
    assert console.count("trained 3") == 2 and "protected against" in console and "no step lost" not in console
    assert "not protected, and runs as under torchrun: samestep does not know transformers 4.57.1" in console
    assert "rank 1 killed by SIGKILL" in console


def test_the_integrations_can_be_turned_off(tmp_path):
    console = Job(tmp_path, "declined.py", "installed", ranks=1, env={"SAMESTEP_INTEGRATIONS": "0"}).wait().console
    assert "trained 3" in console and "it is not protected" in console and "protected against" not in console


@pytest.mark.parametrize(
    ("source", "is_trainer"),
    [
        ("from transformers import (\n    AutoModel,\n    Seq2SeqTrainer as T,\n)", True),
        ("def main():\n    import lightning.pytorch as pl\n    pl.Trainer()", True),
        ("\ufeffimport transformers\r\ntransformers.Trainer()\r\n", True),
        ("from trl import SFTTrainer", True),
        ("from lightning.pytorch.cli import LightningCLI", True),
        ("from transformers import AutoModel\nclass Trainer: ...\nTrainer()", False),
        ("import lightning as L\nfrom .mine import Trainer\nL.Fabric()  # not L.Trainer", False),
        ("from transformers import Trainer(", False),
    ],
)
def test_a_trainer_is_told_from_a_class_of_the_same_name(source, is_trainer, tmp_path):
    (tmp_path / "train.py").write_bytes(source.encode())
    assert mentions_trainer(tmp_path / "train.py") == is_trainer
