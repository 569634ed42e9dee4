"""Teachers, averages and schedulers that hang on a trainer or a callback, and are made or swapped in mid-run."""

import copy
import sys

import faults
import outcome
import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(32, 8)


def layers():
    return nn.Sequential(nn.Linear(8, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 8))


class Shadow:
    """An average in a plain object, with no state_dict()."""

    def __init__(self, module):
        self.count = 0
        self.weights = {name: param.detach().clone() for name, param in module.named_parameters()}

    def update(self, module):
        self.count += 1
        for name, param in module.named_parameters():
            self.weights[name].data.lerp_(param.data, 1 / self.count)


def follow(teacher, student):
    for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.3)


def lightning():
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, x):
            faults.strike("forward", self.trainer.fit_loop.total_batch_idx)
            target = x + teaching.teacher(x).detach() if teaching.teacher else x
            return (self.layers(x) - target).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
            optimizer.register_step_post_hook(lambda *_: faults.strike("update", self.global_step))
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    class Teaching(L.Callback):
        teacher = None

        def on_train_batch_end(self, trainer, module, outputs, *_):
            if trainer.global_step == 6:
                self.teacher = copy.deepcopy(module.layers).eval()
                trainer.shadow = Shadow(module)
            if self.teacher:
                follow(self.teacher, module.layers)
                trainer.shadow.update(module)
            outcome.log(trainer.fit_loop.total_batch_idx, outputs["loss"])
            faults.strike("loop head", trainer.global_step)

    model = Model()
    teaching = Teaching()
    averaging = L.pytorch.callbacks.StochasticWeightAveraging(1e-4, swa_epoch_start=3, annealing_epochs=3)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=5, callbacks=[teaching, averaging], **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(points, batch_size=4))
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    outcome.save(model=model, teacher=teaching.teacher, shadow=vars(trainer.shadow), epoch=scheduler.last_epoch)


def hugging_face():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Distilling(Trainer):
        def compute_loss(self, model, inputs, **_):
            faults.strike("forward", self.state.global_step)
            x = inputs["input"] + torch.randn(4, 8, generator=self.noise)
            follow(self.teacher, self.model)  # inside the step, so a redo must undo it
            return (model(x) - x - self.teacher(x).detach()).square().mean()

    class Swapping(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            faults.strike("update", state.global_step)

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step in (6, 12):
                decay = 1 - state.global_step / 100
                trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: decay**step)
                self.shadow = Shadow(model)
            if state.global_step >= 6:
                self.shadow.update(model)
            outcome.log(state.global_step, trainer.lr_scheduler.get_last_lr())
            faults.strike("loop head", state.global_step)

    arguments = TrainingArguments(
        "saved", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, max_steps=20, save_strategy="no"
    )
    swapping = Swapping()
    trainer = Distilling(layers(), arguments, train_dataset=[{"input": x} for x in points], callbacks=[swapping])
    trainer.teacher = layers()
    trainer.noise = torch.Generator().manual_seed(faults.RANK)
    trainer.train()
    outcome.save(model=trainer.model, teacher=trainer.teacher, shadow=vars(swapping.shadow))


{"lightning": lightning, "hugging face": hugging_face}[sys.argv[1]]()
