"""Trainers that samestep can't protect, or is told not to. Rank 1 dies in the last of them."""

import os
import signal
import sys

import torch
import transformers
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        if os.environ["RANK"] == "1" and not releases:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": super().forward(x).sum()}


release = transformers.__version__
releases = sys.argv[1:]
while releases:
    sys.modules["transformers"].__version__ = releases.pop(0).replace("installed", release)
    arguments = TrainingArguments("saved", use_cpu=True, max_steps=3, disable_tqdm=True, save_strategy="no")
    print("trained", Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 8).train().global_step)
