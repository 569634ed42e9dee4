"""What torch's compilers and autograd have built in this process."""

import gc
import sys

import torch


def count_compilations() -> int:
    """By torch.compile. It also rises when a function is compiled again, as for other shapes."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return sum(frames.FRAME_COMPILE_COUNTER.values()) if frames else 0


def may_build_in_second_run() -> bool:
    """TorchScript fuses kernels in a function's second run, and CUDA graphs are captured after a first one."""
    if torch._C._last_executed_optimized_graph() is not None:
        return True
    kind = torch.cuda.CUDAGraph
    return torch.cuda.is_initialized() and any(type(each) is kind for each in gc.get_referrers(kind))


def count_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
