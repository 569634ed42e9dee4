"""Hugging Face's Trainer under DDP, with a callback that has state."""

import faults
import outcome
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed


class Average(TrainerCallback):
    def __init__(self):
        self.weight = torch.zeros(())

    def on_pre_optimizer_step(self, args, state, control, **_):
        faults.strike("forward", state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        self.weight.mul_(0.9).add_(next(model.parameters()).detach().sum())
        outcome.log(state.global_step, self.weight)


set_seed(1)
sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=16, attention_dropout=0.1, **sizes))
texts = (torch.randint(16, (20, 1)) + torch.arange(6)) % 16
arguments = TrainingArguments(
    output_dir="saved",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    num_train_epochs=3,
    learning_rate=1e-2,
    logging_steps=2,
    save_strategy="no",
    ddp_find_unused_parameters=False,
)
average = Average()
samples = [{"input_ids": text, "labels": text} for text in texts]
trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[average])
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
outcome.save(model=model, optimizer=trainer.optimizer.optimizer, average=average.weight, losses=losses)
