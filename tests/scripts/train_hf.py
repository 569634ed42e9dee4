"""A Hugging Face script with no line for samestep. Only its faults and its logs are the tests'."""

import os
import sys
import tempfile

import faults
import outcome
import torch
from transformers import (
    EarlyStoppingCallback,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

kind = sys.argv[1]
on_gpu = os.environ.get("DEVICE") == "cuda"
set_seed(1)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes))
if kind == "fsdp":  # Accelerate shards only on GPUs, but Transformers itself does anywhere
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=4))
texts = (torch.randint(64, (104, 1)) + torch.arange(12)) % 64


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": text} for text in texts[:88])


def collate(samples):
    """Draws from the global generator, as masked language modelling does."""
    tokens = torch.stack([sample["input_ids"] for sample in samples])
    noisy = tokens.masked_fill(torch.rand(tokens.shape) < 0.1, 0)
    return {"input_ids": noisy, "labels": tokens}


class Strike(TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, **_):
        if kind == "zero":  # DeepSpeed updates within the backward call, before `on_pre_optimizer_step`
            model.lm_head.register_forward_hook(lambda *_: faults.strike("forward", state.global_step))
            model.lm_head.weight.register_hook(lambda _: faults.strike("in backward", state.global_step))
            inner = optimizer.optimizer.optimizer
            inner.register_step_post_hook(lambda *_: faults.strike("in update", state.global_step))

    def on_substep_end(self, args, state, control, **_):
        faults.strike("accumulating", state.global_step)

    def on_pre_optimizer_step(self, args, state, control, **_):
        faults.strike("backward", state.global_step)

    def on_optimizer_step(self, args, state, control, **_):
        faults.strike("update", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        faults.strike("evaluation", state.global_step)

    def on_step_end(self, args, state, control, **_):
        faults.strike("loop head", state.global_step)

    def on_train_end(self, args, state, control, **_):
        faults.strike("end")


class Log(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        steady = {name: value for name, value in logs.items() if "runtime" not in name and "second" not in name}
        outcome.log(f"{state.global_step} entry {len(state.log_history)}", steady)


class Average(TrainerCallback):
    """State with no state_dict(): a count, a list and a large tensor."""

    def __init__(self):
        self.updates = 0
        self.losses = []
        self.weights = torch.zeros(20_000)

    def on_step_end(self, args, state, control, model, **_):
        self.updates += 1
        first = next(model.parameters())
        first = getattr(first, "ds_tensor", first).detach()
        self.weights.mul_(0.9).add_(getattr(first, "to_local", lambda: first)().sum().cpu())

    def on_log(self, args, state, control, logs, **_):
        self.losses.append(logs.get("loss"))


class Saving(Trainer):
    def save_model(self, *args, **kwargs):
        super().save_model(*args, **kwargs)
        faults.strike("saving", self.state.global_step)  # which leaves a checkpoint with no optimizer in it


more = {
    "ddp": {"num_train_epochs": 4, "load_best_model_at_end": True, "eval_on_start": True},
    "fsdp": {"num_train_epochs": 4, "save_only_model": True},
    "accelerate fsdp": {"num_train_epochs": 4, "fsdp": True, "fsdp_config": {"version": 2}},
    "resumed": {"num_train_epochs": 6, "restore_callback_states_from_checkpoint": True},
    "stream": {"max_steps": 24, "load_best_model_at_end": True},
    "zero": {"num_train_epochs": 2, "load_best_model_at_end": True},
}[kind]
if kind == "zero":
    import zero

    more["deepspeed"] = zero.config(int(sys.argv[2]), "bf16")
    more["deepspeed"] |= {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    more["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
arguments = TrainingArguments(
    output_dir="saved",
    use_cpu=not on_gpu,
    ddp_backend="nccl" if on_gpu else "gloo",
    bf16=on_gpu,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-2,
    warmup_steps=3,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    save_total_limit=2,
    metric_for_best_model="loss",
    include_num_input_tokens_seen="all",
    ddp_find_unused_parameters=False,
    disable_tqdm=kind == "stream",
    **more,
)
average = Average()
trainer = Saving(
    model,
    arguments,
    data_collator=collate,
    train_dataset=Stream() if kind == "stream" else [{"input_ids": text} for text in texts],
    eval_dataset=[{"input_ids": text} for text in texts[:16]],
    callbacks=[Strike(), Log(), average, EarlyStoppingCallback(100, early_stopping_threshold=10.0)],
)
newest = get_last_checkpoint("saved") if os.path.isdir("saved") else None
result = trainer.train(resume_from_checkpoint=newest or os.environ.get("RESUME"))
history = [
    {name: value for name, value in entry.items() if "runtime" not in name and "second" not in name}
    for entry in trainer.state.log_history
]
outcome.save(
    model=zero.state_of(trainer.model_wrapped) if kind == "zero" else model,
    optimizer=None if kind == "zero" else trainer.optimizer.optimizer,
    scheduler=trainer.lr_scheduler,
    callbacks=[vars(average), trainer.pop_callback(EarlyStoppingCallback).early_stopping_patience_counter],
    history=history,
    loss=result.training_loss,
    metrics=trainer.evaluate()["eval_loss"],
)
