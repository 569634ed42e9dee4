"""Mistakes with CUDA streams. Each function says whether it got the right value, with or without the wait it needs."""

import json
import os

import torch


def write_on_a_side_stream(waits):
    values = torch.zeros(4, device="cuda")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        values.add_(1)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    return values.sum().item() == 4


def read_on_a_side_stream(waits):
    values = torch.ones(4, device="cuda")
    side = torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return values.sum().item() == 4


def read_a_pinned_copy(waits):
    on_host = torch.zeros(4, pin_memory=True)
    on_host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if waits:
        torch.cuda.current_stream().synchronize()
    return on_host.sum().item() == 4


def reuse_pinned_memory(waits):
    on_host = torch.ones(4).pin_memory()
    values = on_host.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    on_host.zero_()
    return values.sum().item() == 4


def free_what_a_side_stream_reads(waits):
    values = torch.ones(4, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = values * 1
    if waits:
        values.record_stream(side)
    del values
    torch.ones(1, device="cuda").item()
    side.synchronize()
    return copy.sum().item() == 4


def use_after_a_fork():
    if not os.fork():
        try:
            torch.ones(1, device="cuda")
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    return "allowed" if os.wait()[1] else "refused"


hazards = [
    write_on_a_side_stream,
    read_on_a_side_stream,
    read_a_pinned_copy,
    reuse_pinned_memory,
    free_what_a_side_stream_reads,
]
results = {hazard.__name__: {"without the wait": hazard(False), "with it": hazard(True)} for hazard in hazards}
print(json.dumps({**results, "after a fork": use_after_a_fork()}))
