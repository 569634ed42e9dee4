"""Trains one model twice with one Trainer, then a student of it with another. It logs to every tracker."""

import copy

import faults
import outcome
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

set_seed(1)
points = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(16, 4)]
stage = {"number": 1}


class Model(torch.nn.Module):
    def __init__(self, width, target):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, 1))
        self.target = target

    def forward(self, x, labels):
        guess = self.layers(x)
        return {"loss": (guess - self.target(x, labels)).square().mean(), "logits": guess}


class Strike(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        faults.strike("beginning", stage["number"])

    def on_pre_optimizer_step(self, args, state, control, **_):
        faults.strike("backward", 10 * stage["number"] + state.global_step)

    def on_optimizer_step(self, args, state, control, **_):
        faults.strike("update", 10 * stage["number"] + state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        faults.strike("evaluation", stage["number"])


def make_trainer(model, name, report_to):
    arguments = TrainingArguments(
        name,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=2,
        max_steps=6,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=3,
        save_total_limit=1,
        disable_tqdm=True,
        report_to=report_to,
    )
    return Trainer(model, arguments, train_dataset=points, eval_dataset=points, callbacks=[Strike()])


teacher = Model(8, lambda x, labels: labels)
first = make_trainer(teacher, "teacher", [])
losses = [first.train().training_loss, first.evaluate()["eval_loss"]]
first.save_model("after-one")
early = copy.deepcopy(teacher).eval()
stage["number"] = 2
losses.append(first.train().training_loss)
stage["number"] = 3
student = Model(6, lambda x, labels: (teacher.eval().layers(x) + early.layers(x)).detach())
second = make_trainer(student, "student", ["tensorboard", "wandb", "mlflow"])
losses += [second.train().training_loss, second.predict(points).predictions.tolist()]
outcome.log("losses", losses)
outcome.save(
    teacher=teacher,
    student=student,
    optimizer=second.optimizer.optimizer,
    saved=load_file("after-one/model.safetensors"),
)
