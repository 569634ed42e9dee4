"""With this folder on PYTHONPATH, Megatron-Core trains on CPUs and gloo: wherever it says "cuda", it gets the CPU.

Nothing here is needed on real GPUs, or on the simulated one.
"""

import functools
import sys
from contextlib import nullcontext
from importlib.machinery import PathFinder

FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "zeros_like", "empty_like")


class AfterMegatronsImport:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == "megatron.core" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_repair(module):
                execute(module)
                use_the_cpu()

            spec.loader.exec_module = execute_and_repair
        return spec


class OnlyStream:
    """Also its own events. The CPU has finished all work that it was given."""

    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _):
        pass

    def wait_event(self, _):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def on_the_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def use_the_cpu():
    import logging

    import torch
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    def as_if_moved(tensor, as_numpy=False, **_):
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    def type_as_on_a_gpu(tensor, *args, native=torch.Tensor.type, **kwargs):
        result = native(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    for name in FACTORIES:
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    torch.Tensor.type = type_as_on_a_gpu
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = OnlyStream
    stream = OnlyStream()
    torch.cuda.current_stream = lambda *_: stream
    torch.cuda.stream = lambda _: nullcontext()
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    token_dispatcher.maybe_move_tensor_to_cpu = as_if_moved
    # It warns when the CPU's generator moves inside a fork of the GPU's. Here they are one generator.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)


sys.meta_path.insert(0, AfterMegatronsImport)
