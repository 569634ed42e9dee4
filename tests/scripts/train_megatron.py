"""Trains with Megatron-Core, keeps Megatron's own checkpoints, and offers every moment of a job to `faults`."""

import sys

import faults
import layouts
import megatron_layouts
import outcome
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.serialization import get_default_load_sharded_strategy
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.rerun_state_machine import RerunDataIterator, get_rerun_state_machine
from megatron.core.transformer.moe import moe_utils

import samestep
from samestep._protocol.points import Policy

EVALUATE_EVERY = 6
SAVE_EVERY = 8


def inner_optimizers(optimizer):
    return [each.optimizer for each in optimizer.chained_optimizers]


def watch_moments(job, chunks, optimizer):
    layer = chunks[-1].get_submodule(next(name for name, _ in chunks[-1].named_modules() if name.endswith(".mlp")))
    layer.register_forward_hook(lambda *_: faults.strike("forward", job.steps_done) if layer.training else None)
    next(layer.parameters()).register_hook(lambda _: faults.strike("backward", job.steps_done))
    first, *_ = inner_optimizers(optimizer)
    first.register_step_post_hook(lambda *_: faults.strike("update", job.steps_done))
    faults.watch_inner_moments(job)


def sharded_state(chunks, optimizer):
    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    state = {f"model{index}": chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(chunks)}
    return state | {"optimizer": optimizer.sharded_state_dict(state, metadata=metadata)}


def saved_folders():
    return sorted(str(path.parent) for path in faults.OUT.glob("megatron-*/metadata.json"))


def read_weights(chunks, folder):
    """Into copies, and in the way that has the most collectives."""
    wanted = {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    for shard in dist_checkpointing.dict_utils.nested_values(wanted):
        if torch.is_tensor(shard.data):
            shard.data = torch.zeros_like(shard.data)
    strategy = FullyParallelLoadStrategyWrapper(
        get_default_load_sharded_strategy(folder), parallel_state.get_data_parallel_group()
    )
    loaded = dist_checkpointing.load(wanted, folder, strategy)
    return [loaded[key] for key in wanted]


def main():
    words = sys.argv[1].split()
    steps = int(sys.argv[2])
    device = layouts.start_ranks()
    faults.strike("set-up")
    setup = megatron_layouts.build(words)
    chunks = setup.chunks
    optimizer = setup.optimizer
    scheduler = setup.scheduler
    for folder in saved_folders()[:1]:  # a replacement finds a checkpoint that the first worker did not
        read_weights(chunks, folder)
    caching = TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=1, cached_metadata=True)
    save_strategy = FullyParallelSaveStrategyWrapper(caching, parallel_state.get_data_parallel_group(), True)
    batches = [megatron_layouts.batch_of(500 + step) for step in range(steps)]
    data = RerunDataIterator(iter(torch.utils.data.DataLoader(batches, batch_size=None)))
    job = samestep.attach(model=chunks, optimizer=optimizer, scheduler=None if "unattached" in words else scheduler)
    watch_moments(job, chunks, optimizer)

    @job.step
    def accumulate(batch):
        with chunks[0].no_sync():
            output, loss_of = megatron_layouts.forward(1.0, iter(batch), chunks[0])
            loss_of(output)[0].backward()

    def clear_gradients():
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()

    @job.step
    def train_step(step, batch):
        faults.strike("spare warm-up")
        if "accumulate" not in words:
            clear_gradients()
        overflows = "fp16" in words and step % 8 == 7  # the update is then skipped
        batch = next(data) if "unattached" in words else batch
        while get_rerun_state_machine().should_run_forward_backward(None):
            losses = megatron_layouts.run_passes(chunks, batch, factor=1e6 if overflows else 1.0)
        is_updated, gradient_norm, _ = optimizer.step()
        if is_updated:
            scheduler.step(1)
        if "accumulate" in words:
            clear_gradients()
        faults.strike("tail", job.steps_done)
        return [each["loss"] for each in losses], gradient_norm

    def gather_weights():
        for chunk in chunks if "gather" in words else ():
            chunk.start_param_sync(force_sync=True)

    @job.protect
    def evaluate():
        for chunk in chunks:
            chunk.eval()
        with torch.no_grad():
            losses = megatron_layouts.run_passes(chunks, megatron_layouts.batch_of(1000), forward_only=True)
        faults.strike("protected", job.steps_done)
        total = sum((each["loss"] for each in losses), torch.zeros((), device=device))
        dist.all_reduce(total)
        for chunk in chunks:
            chunk.train()
        return total.item()

    @job.protect
    def save():
        gather_weights()
        folder = faults.OUT / f"megatron-{job.steps_done}"
        folder.mkdir(exist_ok=True)
        # It grows, so that the places within one save's files are not those within the other's.
        history = ShardedObject("history", "x" * 100 * job.steps_done, (dist.get_world_size(),), (dist.get_rank(),))
        state = sharded_state(chunks, optimizer) | {"history": history}
        request = dist_checkpointing.save(state, str(folder), save_strategy, async_sharded_save=True)

        def write(*args):
            request.async_fn(*args)
            faults.strike("written", job.steps_done)

        request.finalize_fns.insert(0, lambda: faults.strike("saving", job.steps_done))  # the metadata
        queue = AsyncCallsQueue()
        queue.schedule_async_request(request._replace(async_fn=write))
        queue.maybe_finalize_async_calls(blocking=True)

    @job.protect
    def read_back():
        gather_weights()
        faults.strike("loading")
        return [outcome.describe(read_weights(chunks, folder)) for folder in saved_folders()]

    # As Megatron's own loops do, for the first step.
    for chunk in chunks if "gather" in words else ():
        chunk.disable_forward_pre_hook(param_sync=False)
    for step in job.iterate(range(steps)):
        if not faults.is_offline():
            outcome.announce()
        faults.strike("loop head", job.steps_done)
        if "accumulate" in words and step % 2:
            accumulate(megatron_layouts.batch_of(step))
        else:
            losses, gradient_norm = train_step(step, megatron_layouts.batch_of(step))
            expert_losses = {
                name: each["values"] for name, each in moe_utils.get_moe_layer_wise_logging_tracker().items()
            }
            outcome.log(step, losses, gradient_norm, optimizer.get_loss_scale(), expert_losses)
        for chunk in chunks if "gather" in words and step == 0 else ():
            chunk.enable_forward_pre_hook()
        if job.steps_done % EVALUATE_EVERY == 0:
            outcome.log(f"evaluation {step}", evaluate())
        if job.steps_done % SAVE_EVERY == 0 and "save" in words:
            save()

    saved_weights = read_back()
    if faults.driver():  # or each step would begin with a copy of all state
        assert Policy.UNDO not in faults.driver().progress.policy
    inner = inner_optimizers(optimizer)
    outcome.save(
        model=chunks,
        optimizer=inner,
        main_weights=[each.get_parameters() for each in optimizer.chained_optimizers],
        scheduler=scheduler,
        generators=tensor_parallel.get_cuda_rng_tracker().get_states(),
        saved_weights=saved_weights,
    )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":  # Megatron's save starts a process that imports this file
    main()
