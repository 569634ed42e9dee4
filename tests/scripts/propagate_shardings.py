"""Runs DTensor operators as one rank of six, with the sharding results that an earlier process left in a file."""

import json
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from samestep._compat.sharding import ShardingCache

stored = Path(sys.argv[1])
dist.init_process_group("fake", rank=int(sys.argv[2]), world_size=6, store=FakeStore())
mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
propagator = DTensor._op_dispatcher.sharding_propagator
native = propagator.propagate_op_sharding_non_cached
cache = ShardingCache()
cache.install(tensor)
cache.add(pickle.loads(stored.read_bytes()) if stored.exists() else {})
cache.begin_recording()
cached = propagator.propagate_op_sharding_non_cached
reused = []
computed = []


def describe(result):
    """More than `==` compares: a placement's class, and all arguments of a redistribution."""
    redistribution = result.redistribute_schema and result.redistribute_schema.args_schema
    return repr((result, redistribution))


def compare(schema):
    hits = cache.hits
    result = cached(schema)
    (reused if cache.hits > hits else computed).append(str(schema.op))
    expected = native(schema)
    if cache.hits > hits:
        assert result == expected and describe(result) == describe(expected), (result, expected)
    return result


def make(on, placements, *shape):
    return tensor.ones(*shape, device_mesh=on, placements=placements)


@register_sharding(torch.ops.aten.tanh.default)
def shard_tanh(_):
    return [([Replicate()], [Replicate()])]


propagator.propagate_op_sharding_non_cached = compare
propagator.propagate_op_sharding = type(propagator.propagate_op_sharding)(compare)
rows = make(mesh, [Replicate(), Shard(0)], 7, 6)  # the last rank's shard is shorter
rows.view(7, 2, 3)
rows.tanh()
rows.to(torch.int32) * 2.5
(make(mesh, [Shard(0), Shard(1)], 4, 6) @ make(mesh, [Replicate(), Shard(0)], 6, 4)).exp()
torch.linalg.vector_norm(make(mesh["tp"], [Shard(0)], 6), 3)
DTensor.from_local(torch.ones(2, 2), mesh, [_StridedShard(0, split_factor=3), Shard(0)]).neg()
DTensor.from_local(torch.ones(2), mesh["dp"], [Partial("max")]).clone()
torch.nn.functional.embedding(make(mesh["tp"], [Replicate()], 2).long(), make(mesh["tp"], [Shard(0)], 6, 2))
weights = [torch.nn.Parameter(make(mesh[name], [Shard(0)], 6, 2)) for name in ("dp", "tp")]
for weight in weights:
    weight.grad = torch.ones_like(weight)
torch.optim.AdamW(weights, foreach=True).step()
stored.write_bytes(pickle.dumps(cache.end_recording()))
print(json.dumps({"reused": reused, "computed": computed}))
