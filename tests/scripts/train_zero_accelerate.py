"""A loop of one's own under Accelerate, which makes the DeepSpeed engine and calls its `step()`."""

import sys

import faults
import outcome
import torch
import zero
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import nn
from torch.utils.data import DataLoader

import samestep

config = zero.config(int(sys.argv[1]), "fp32") | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
accelerator = Accelerator(
    gradient_accumulation_steps=2,
    deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config),
    kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
optimizer.register_step_post_hook(lambda *_: faults.strike("update", job.steps_done))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
loader = DataLoader(torch.randn(64, 16), batch_size=4, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
job = samestep.attach(model=model, optimizer=optimizer, scheduler=scheduler, accelerator=accelerator)


@job.step
def train_step(batch):
    with accelerator.accumulate(model):
        loss = (model(batch) - batch).square().mean()
        faults.strike("forward", job.steps_done)
        loss.register_hook(lambda _: faults.strike("backward", job.steps_done))
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.detach()


@job.protect
def save():
    accelerator.save_state("saved")
    faults.strike("saving", job.steps_done)


for _ in job.iterate(range(2)):
    for batch in job.iterate(loader):
        faults.strike("loop head", job.steps_done)
        loss = train_step(batch)
        outcome.log(job.steps_done, loss, scheduler.get_last_lr())
    save()
outcome.save(**zero.state_of(model))
