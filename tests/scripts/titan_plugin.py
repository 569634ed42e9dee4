"""TorchTitan imports this. It strikes the planned faults, and notes what the trainer logs and ends with."""

import os

import outcome
import torch
from faults import strike
from torch.distributed.pipelining import _utils
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from benchmarks.titan.small import before, on_trainer, small_deepseek  # noqa: F401


def watch(trainer):
    def striking(moment):
        return lambda *_, **__: strike(moment, trainer.step)

    def after_forward(_layer, _inputs, output):
        strike("forward" if torch.is_grad_enabled() else "validation", trainer.step)
        if output.requires_grad:
            output.register_hook(striking("backward"))

    def log(step, *losses_and_norm, extra_metrics):
        outcome.log(step, *losses_and_norm, extra_metrics)

    def save():
        optimizers = list(trainer.optimizers)
        schedulers = trainer.lr_schedulers
        outcome.save(model=trainer.model_parts, optimizers=optimizers, schedulers=schedulers, trainer=trainer)

    outcome.announce()
    layers = [layer for part in trainer.model_parts for layer in part.layers.values()]
    layers[-1].register_forward_hook(torch.compiler.disable(after_forward))
    trainer.optimizers.optimizers[0].register_step_post_hook(striking("update"))
    before(trainer.gc_handler, "run", striking("loop head"))
    before(trainer.checkpointer, "dcp_save", striking("protected"))
    before(trainer.metrics_processor, "log", log)
    before(trainer, "close", save)


on_trainer(watch)

# One byte for each sharding that this process works out itself.
propagations = os.open(f"{os.environ['OUT']}/propagations-{os.getpid()}", os.O_WRONLY | os.O_CREAT)
before(ShardingPropagator, "_propagate_tensor_meta_non_cached", lambda *_: os.write(propagations, b"."))

# A pipeline finds its shapes by running on uninitialised memory, and the experts' balance counts that run's tokens.
make_blank = _utils._make_tensor_from_meta
_utils._make_tensor_from_meta = lambda *args: make_blank(*args).zero_()
