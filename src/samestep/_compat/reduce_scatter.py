"""gloo's reduce-scatter of one tensor, with a wait that can time out.

torch does it as an all-reduce of a copy, and takes the rank's part out inside a `wait` that ignores timeouts. Such a
wait can be given up only if another thread makes it, which costs two thread switches. These are the same steps, and
so the same messages and the same bits: a peer may use either.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# A later release may do it in another way. Raise this only once tests/unit/test_short_path.py passes on that release.
_IS_KNOWN = tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 13)
_NAMES = ("_reduce_scatter_base", "reduce_scatter_single")
_NO_TIMEOUT = timedelta(0)


class _Work:
    def __init__(self, all_reduce: Any, output: torch.Tensor, part: torch.Tensor) -> None:
        self._all_reduce = all_reduce
        self._output = output
        self._part = part

    def is_completed(self) -> bool:
        return bool(self._all_reduce.is_completed())

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> None:
        self._all_reduce.wait(timeout)
        with torch._C._AutoDispatchBelowADInplaceOrView():  # autograd must not take the late copy for a change
            self._output.copy_(self._part)

    def get_future(self) -> Any:
        raise RuntimeError("gloo's reduce-scatter has no future; call wait() instead")


def start(group: Any, name: str, args: Sequence[Any], rank: int, size: int) -> _Work | None:
    """Returns None, and starts nothing, for all but the plain case. torch then does it, or raises its own error."""
    if not (_IS_KNOWN and name in _NAMES and len(args) == 3) or torch._C._len_torch_dispatch_stack():
        return None
    output, source, given = args
    if not (type(output) is type(source) is torch.Tensor and output.dtype == source.dtype):
        return None
    shape = output.shape
    if not (shape and shape[0] and source.shape == (shape[0] * size, *shape[1:])):
        return None
    options: Any = dist.AllreduceOptions()
    options.reduceOp = given.reduceOp
    options.timeout = given.timeout
    with torch._C._AutoDispatchBelowADInplaceOrView():
        total = source.clone()
        part = total.narrow(0, rank * shape[0], shape[0])
        return _Work(group.allreduce([total], options), output, part)
