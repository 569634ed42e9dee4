"""Jobs that a released samestep stopped half way. Their checkpoints are in samples/, and must always resume.

The samples and their scripts never change: add new ones for each new format. To make one, start its job under that
release with `STOP` as its plan. On the same machine, start it again with `from_sample`. That run stops for lack of the
sample's file in samples/small-state/, if it needs one: make that a list of the ranks' `small-state-R.json`.
"""

import json
import os

from benchmarks.megatron.launch import on_cpus
from benchmarks.titan import launch
from tests.harness import ROOT, SCRIPTS, Job, fault

SAMPLES = ROOT / "tests" / "samples"
RANKS = 2
STOP = [fault("forward", 1, 7, "stop job")]  # in the second epoch
COMMANDS = {
    "ddp": ["loop.py", "ddp"],
    "fsdp": ["loop.py", "fsdp"],
    "hugging-face": ["hugging_face.py"],
    "lightning": ["lightning_module.py"],
    "megatron": ["megatron_loop.py"],
}
KINDS = [*COMMANDS, "torchtitan"]


def start(kind, out, scripts=SAMPLES / "scripts", **options):
    if kind == "torchtitan":
        return start_torchtitan(out, **options)
    script, *arguments = COMMANDS[kind]
    env = on_cpus(SCRIPTS) if kind == "megatron" else {"PYTHONPATH": launch.python_path(SCRIPTS)}
    return _launch(out, scripts / script, *arguments, env=env, **options)


def start_torchtitan(out, expert_ranks=RANKS, **options):
    assets = write_assets(out / "assets")
    env = launch.environment("llama4", assets)
    env["PYTHONPATH"] = os.pathsep.join(map(str, [env["PYTHONPATH"], SCRIPTS, SAMPLES / "scripts"]))
    arguments = launch.arguments("llama4", assets.relative_to(out), "tiny_llama4")
    arguments += ["--training.seq_len", 8, "--training.local_batch_size", 2, "--training.steps", 12]
    arguments += ["--metrics.log_freq", 1, "--parallelism.expert_parallel_degree", expert_ranks]
    return _launch(out, "torchtitan.train", *arguments, flags=["-m"], env=env, **options)


def _launch(out, *command, from_sample=None, flags=(), **options):
    """With `from_sample`, it is a plain run that goes on from that sample's numbers."""
    if from_sample:
        return Job(out, "from_sample.py", from_sample, *command, ranks=RANKS, plain=True, **options)
    return Job(out, *command, flags=flags, ranks=RANKS, **options)


def write_assets(folder):
    """A text and a tokenizer that are the same under every release of Python."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    marks = {"unk_token": "[?]", "bos_token": "[begin]", "eos_token": "[end]"}
    words = [*marks.values(), *"abcdefghijklm"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[?]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (folder / "text").mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(marks))
    texts = [" ".join(words[3 + (row * place + row) % 13] for place in range(11)) for row in range(100)]
    (folder / "text" / "train.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder
