"""TorchTitan imports this in the experiment. It notes the steps, and changes nothing in how they are trained."""

import os

import torch.distributed as dist

from benchmarks import probe
from benchmarks.titan.small import before, on_trainer

WARNED_AT = {int(step) for step in os.environ.get("SAVE_AT", "").split()}


def count_own_time(trainer):
    from benchmarks import own_time

    own_time.install()
    before(trainer.gc_handler, "run", lambda step: step == probe.TURN_STEPS + 1 and own_time.restart())
    before(trainer, "close", lambda: own_time.save(probe.OUT / f"own-{probe.RANK}", trainer.step - probe.TURN_STEPS))


def watch(trainer):
    checkpointer = trainer.checkpointer
    noted = [None]
    save = checkpointer.save
    should_save = checkpointer._should_save

    def save_and_note(step, last_step=False):
        save(step, last_step)
        if step in WARNED_AT:
            checkpointer._async_wait()
        if probe.ARM == "torchft":  # whose trainer also counts the steps that it could not commit
            trainer.step = step = trainer.ft_manager.manager.current_step()
        if step != noted[0]:
            probe.step_done(step)
        noted[0] = step

    # TorchTitan has no way to save on a warning. A tuned restart would have one.
    checkpointer._should_save = lambda step, last_step=False: step in WARNED_AT or should_save(step, last_step)
    checkpointer.save = save_and_note
    probe.timing(checkpointer, "load", "copy")
    if probe.ARM == "counted":
        count_own_time(trainer)
    before(trainer, "close", lambda: probe.save_digest(trainer.model_parts, trainer.optimizers))


on_trainer(watch)
probe.timing(dist, "init_process_group", "regroup")
if probe.ARM == "torchft":
    probe.time_torchft()
