"""On a GPU, with state in the script's variables: a prefetcher with a stream of its own, and a running loss."""

import os

import faults
import outcome
import torch
import torch.distributed as dist

import samestep

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 4).cuda())
optimizer = torch.optim.SGD(model.parameters(), 1e-2)
torch.manual_seed(1 + dist.get_rank())


class Prefetcher:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.preload()

    def preload(self):
        with torch.cuda.stream(self.stream):
            self.ahead = torch.randn(256, 512).pin_memory().cuda(non_blocking=True)

    def take(self):
        torch.cuda.current_stream().wait_stream(self.stream)
        batch = self.ahead
        batch.record_stream(torch.cuda.current_stream())
        self.preload()
        return batch


prefetcher = Prefetcher()
running = torch.zeros((), device="cuda")
job = samestep.attach(model=model, optimizer=optimizer)


@job.step
def step(_unused):
    global running
    loss = (model(prefetcher.take()) - running).square().mean()
    running = 0.9 * running + 0.1 * loss.detach()
    loss.backward()
    faults.strike("backward", job.steps_done)
    optimizer.step()
    faults.strike("update", job.steps_done)
    optimizer.zero_grad()


for index in job.iterate(range(16)):
    # In the last steps, the argument is one that a replacement can't have.
    step(torch.tensor([os.getpid() * (index >= 14)]).cuda())
    faults.strike("between", index)
    outcome.log(index, running)
outcome.save(model=model, optimizer=optimizer)
