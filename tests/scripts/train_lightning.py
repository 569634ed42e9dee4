"""A Lightning script with no line for samestep. Only its faults and its logs are the tests'."""

import os
import sys

import faults
import lightning as L
import outcome
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanAbsoluteError

kind = sys.argv[1]
device = os.environ.get("DEVICE", "cpu")
L.seed_everything(1)


class Noisy(Dataset):
    def __init__(self, count):
        self.points = torch.randn(count, 16)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(16), self.points[index].sum(0, keepdim=True)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))
        self.error = MeanAbsoluteError()
        self.seen = []
        self.automatic_optimization = kind != "manual"

    def configure_model(self):
        if kind == "fsdp":
            for module in (self.layers[0], self.layers):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        guess = self.layers(batch[0]).sum(1, keepdim=True)
        loss = nn.functional.mse_loss(guess, batch[1])
        self.error(guess, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.seen.append(index)
        faults.strike("accumulating" if index % 2 == 0 else "forward", self.global_step)
        if kind == "manual":
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_before_optimizer_step(self, optimizer):
        faults.strike("backward", self.global_step)

    def validation_step(self, batch, index):
        faults.strike("evaluation", self.global_step)
        self.log("held_out", (self.layers(batch[0]).sum(1, keepdim=True) - batch[1]).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        optimizer.register_step_post_hook(lambda *_: faults.strike("update", self.global_step))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Watch(L.Callback):
    total = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.total += outputs["loss"].item()
        if index % 2:
            faults.strike("loop head", trainer.global_step)

    def on_train_end(self, trainer, module):
        faults.strike("end")

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Log(L.pytorch.loggers.Logger):
    name = "log"
    version = 0

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        outcome.log(f"{step} {trainer.fit_loop.total_batch_idx} {min(metrics)} {max(metrics)}", metrics)


class Saving(ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        faults.strike("saving", trainer.global_step)


strategy = ModelParallelStrategy(4, 1) if kind == "fsdp" else "ddp"
precision = "16-mixed" if (device, kind) == ("cuda", "ddp") else None  # which brings a GradScaler
if kind == "zero":
    import zero

    strategy = DeepSpeedStrategy(stage=int(sys.argv[2]), reduce_bucket_size=1000, allgather_bucket_size=1000)
    precision = "bf16-mixed"
model = Model()
watch = Watch()
stopping = EarlyStopping("held_out", min_delta=1e9, patience=100)
best = Saving(monitor="held_out", save_top_k=2, save_last=True)
periodic = Saving(every_n_train_steps=5, filename="every-{step}")
trainer = L.Trainer(
    accelerator=device,
    precision=precision,
    devices=int(os.environ["WORLD_SIZE"]),
    strategy=strategy,
    max_epochs=6 if "RESUME" in os.environ else 2 if kind == "zero" else 4,
    log_every_n_steps=1,
    logger=[CSVLogger("logs"), Log()],
    callbacks=[watch, stopping, best, periodic, *[LearningRateMonitor()] * (kind == "ddp")],
    **({} if kind == "manual" else {"accumulate_grad_batches": 2}),
    gradient_clip_val=1.0 if kind in ("ddp", "zero") else None,
)
training = DataLoader(Noisy(104), batch_size=2, shuffle=True, num_workers=int(kind == "fsdp"))
trainer.fit(model, training, DataLoader(Noisy(16), batch_size=2), ckpt_path=os.environ.get("RESUME"))
outcome.save(
    model=zero.state_of(trainer.strategy.model) if kind == "zero" else model.layers,
    optimizer=None if kind == "zero" else trainer.optimizers[0],
    scheduler=trainer.lr_scheduler_configs[0].scheduler,
    callbacks=[watch.total, stopping.wait_count, os.path.basename(best.best_model_path)],
    seen=model.seen,
    metrics=dict(sorted(trainer.callback_metrics.items())),
)
