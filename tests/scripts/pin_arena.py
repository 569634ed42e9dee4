"""Copies a chunk from the GPU to an arena and back, across three pages, and prints what it saw."""

import json
import os

import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import files
from samestep._snapshots.arena import PAGE_BYTES, Arena, pages_of
from samestep._snapshots.staging import DoubleBuffer, current_position

OFFSET = PAGE_BYTES - 256
CHUNK_BYTES = PAGE_BYTES + 1000
device = torch.device("cuda", 0)
accelerator.claim(device)
file = files.MemoryFile(os.memfd_create("arena"))
arena = Arena(file)
buffers = DoubleBuffer(device)


def copy_there_and_back():
    expected = torch.randint(256, (CHUNK_BYTES,), dtype=torch.uint8)
    source = buffers.next()
    source.view(CHUNK_BYTES).copy_(expected)
    source.follow(current_position(device))
    arena.write(source, CHUNK_BYTES, OFFSET)
    buffers.drain()
    seen = {"the file has it": files.read(file, CHUNK_BYTES, OFFSET) == expected.numpy().tobytes()}
    target = buffers.next()
    arena.read(target, CHUNK_BYTES, OFFSET)
    buffers.drain()
    seen["it came back"] = target.view(CHUNK_BYTES).cpu().equal(expected)
    seen["pinned pages"] = sum(page.is_pinned() for page in arena._pages.values())
    arena.release(pages_of(OFFSET, CHUNK_BYTES))
    seen["bytes left"] = os.fstat(file.fd).st_blocks * 512
    return seen


print(json.dumps([copy_there_and_back(), copy_there_and_back()]))  # the second pins what the first has released
