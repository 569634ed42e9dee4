"""Fits one model twice with one Trainer and once with another, with tests between. It logs to every tracker."""

import faults
import lightning as L
import outcome
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader

L.seed_everything(1)
points = torch.randn(24, 4)
stage = {"number": 1}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))

    def measure(self, name, batch):
        loss = (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()
        self.log(name, loss, sync_dist=True)
        return loss

    def training_step(self, batch):
        faults.strike("forward", 100 * stage["number"] + self.trainer.fit_loop.total_batch_idx)
        return self.measure("loss", batch)

    def on_train_batch_end(self, *_):
        faults.strike("loop head", 100 * stage["number"] + self.trainer.fit_loop.total_batch_idx)

    def validation_step(self, batch):
        self.measure("held_out", batch)

    def test_step(self, batch, index):
        faults.strike("test", 100 * stage["number"] + index)
        self.measure("tested", batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.3)


def make_trainer(**options):
    shared = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "log_every_n_steps": 1}
    return L.Trainer(enable_progress_bar=False, logger=[CSVLogger("tables"), *trackers], **shared, **options)


def load():
    return DataLoader(points, 2, shuffle=True)


trackers = [TensorBoardLogger("boards"), WandbLogger(), MLFlowLogger()]
model = Model()
first = make_trainer(max_epochs=2, callbacks=[ModelCheckpoint("saved", monitor="held_out", mode="max")])
first.fit(model, load(), DataLoader(points, 4))
if first.is_global_zero:
    torch.save(model.state_dict(), "after-fit.pt")
results = first.test(model, DataLoader(points, 4), ckpt_path="best", verbose=False)
stage["number"] = 2
first.fit_loop.max_epochs = 3
first.fit(model, load(), DataLoader(points, 4))
stage["number"] = 3
model.layers[2] = torch.nn.Linear(8, 1)
second = make_trainer(max_epochs=2, accumulate_grad_batches=3, enable_checkpointing=False)
second.fit(model, load())
results += second.test(model, DataLoader(points, 4), verbose=False)
outcome.log("results", results)
outcome.save(model=model.layers, optimizer=second.optimizers[0], saved=torch.load("after-fit.pt"))
