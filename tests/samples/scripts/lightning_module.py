# Stored checkpoints name lines of this file, so no line may move.
"""Lightning's Trainer under DDP, with a metric and a scheduler."""

import faults
import lightning as L
import outcome
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 8))
        self.error = MeanAbsoluteError()

    def training_step(self, batch, index):
        guess = self.layers(batch)
        faults.strike("forward", self.global_step)
        self.error(guess, batch)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return (guess - batch).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        outcome.log(self.global_step, outputs["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


L.seed_everything(1)
model = Model()
trainer = L.Trainer(
    default_root_dir=".",
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(torch.randn(20, 8), batch_size=2, shuffle=True))
outcome.save(model=model.layers, optimizer=trainer.optimizers[0], error=trainer.callback_metrics["error"])
