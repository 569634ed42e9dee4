"""Takes checksums and batches of reads on the simulated GPU, and prints what it saw."""

import json
import sys
from collections import Counter

import torch

from samestep import _accelerator as accelerator
from samestep._snapshots import checksums, device_reads, digests, packing
from samestep._snapshots.serialization import deserialize, serialize_later
from samestep._worker.state.registry import Registry

SLICES = 16
CHUNK_BYTES = 256 << 10
packing._DEVICE_CHUNK_BYTES = CHUNK_BYTES
accelerator.claim(torch.device("cuda", 0))
torch.manual_seed(0)
HOST = [
    torch.rand(700, 300),
    torch.rand(2, CHUNK_BYTES // 4),  # each row is a chunk
    torch.rand(33).bfloat16(),
    torch.tensor(3),
    torch.rand(0),
    torch.rand(5) > 0.5,
    torch.rand(2, 70_000),  # each row is more than a chunk
]


def state(change=None):
    copies = [tensor.clone() for tensor in HOST]
    if change:
        change(copies)
    return [*(tensor.cuda() for tensor in copies[:-2]), copies[-2], copies[-1].cuda()]


def both(sources):
    return digests.digest(sources), digests.sliced_digests(sources, SLICES, lambda: None)


def flip(index, position):
    return lambda copies: copies[index].view(-1).view(torch.uint8)[position].bitwise_xor_(1)


def exchange_chunks(copies):
    copies[1] = copies[1].flip(0)


def transpose_in_memory(copies):
    copies[0] = copies[0].t().contiguous().t()


def cost(action):
    before = Counter(sys.modules["_simgpu"].counters())
    action()
    return Counter(sys.modules["_simgpu"].counters()) - before


def compare_changes():
    changes = {
        "nothing": None,
        "strides": transpose_in_memory,
        "first bit": flip(0, 0),
        "odd size": flip(2, -1),
        "scalar": flip(3, 7),
        "on the host": flip(5, 2),
        "last bit": flip(6, -1),
        "order of chunks": exchange_chunks,
        "training": lambda copies: copies[0].mul_(1.001),
    }
    whole, slices = both(state())
    found = {name: both(state(change)) for name, change in changes.items()}
    return {name: [new != whole, sum(map(int.__ne__, parts, slices))] for name, (new, parts) in found.items()}


def read_in_one_batch(values):
    reads = device_reads.DeviceReads()
    pending = [serialize_later(value, reads) for value in values]
    expected = [value.clone() for value in values]
    for value in values:
        value.zero_()
    return all(torch.equal(deserialize(blob()), value) for blob, value in zip(pending, expected, strict=True))


def large_checksums():
    module = torch.nn.Module()
    module.register_buffer("table", HOST[0].cuda())
    module.register_buffer("count", torch.zeros((), device="cuda"))
    registry = Registry({"model": module})
    found = {"not asked for": registry.capture().large_checksum}
    found["waits"] = cost(lambda: registry.capture(checksums_large=True))["host waits"]
    found["first"] = registry.capture(checksums_large=True).large_checksum
    module.count += 1
    found["small change"] = registry.capture(checksums_large=True).large_checksum
    found["other name"] = Registry({"other": module}).capture(checksums_large=True).large_checksum
    module.table.data[5, 5] += 1
    found["large change"] = registry.capture(checksums_large=True).large_checksum
    return found


seen = {"changes": compare_changes(), "large": large_checksums()}
mask = torch.eye(4, checksums.ROW_BYTES // 8, dtype=torch.int64)
seen["masks differ"] = digests.digest([mask.cuda()]) != digests.digest([mask.flip(0).cuda()])
sources = [torch.rand(1 << 20).cuda() for _ in range(4)]
seen["cost"] = cost(lambda: digests.digest(sources))
seen["cost in slices"] = cost(lambda: digests.sliced_digests(sources, SLICES, lambda: None))
device_reads._MOST_BATCH_BYTES = 4 << 20
seen["batch"] = read_in_one_batch([torch.rand(size).cuda() for size in (3, 0, 300_000, 1 << 20, 7)])
print(json.dumps(seen))
