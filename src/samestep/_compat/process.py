"""torch's state in this process. Importing this module does not import torch."""

import inspect
import os
import sys
from contextlib import suppress
from typing import Any

# Answers that torch works out once in each process, and that hold for any rank.
_COMPILER_TABLES = (
    ("torch.overrides", "get_overridable_functions"),
    ("torch._inductor.codecache", "torch_key"),
    ("torch._inductor.cpu_vec_isa", "valid_vec_isa_list"),
)
_FUNCTION_NAMES = "torch._dynamo.funcname_cache"


def fill_compiler_tables() -> None:
    if "torch._inductor.compile_fx" in sys.modules:
        for module, function in _COMPILER_TABLES:
            with suppress(Exception):  # torch will meet the same error, if it needs the answer
                getattr(sys.modules[module], function)()


def files_read_by_dynamo() -> list[str]:
    """It tokenizes each file that it traces through, to name the functions in its stack traces."""
    return list(getattr(sys.modules.get(_FUNCTION_NAMES), "cache", ()))


def read_for_dynamo(path: str) -> None:
    sys.modules[_FUNCTION_NAMES].get_funcname(path, 1)


def has_started_cuda() -> bool:
    """In this process, or in the one that it was forked from."""
    torch = sys.modules.get("torch")
    return bool(torch and (torch.cuda.is_initialized() or torch.cuda._is_in_bad_fork()))


def bind_to_numa_node(mode: str) -> None:
    from torch.numa import binding

    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    bind: Any = binding._maybe_apply_numa_binding_to_current_process
    keyword = next(iter(inspect.signature(bind).parameters))  # gpu_index until torch 2.13, then device_index
    bind(**{keyword: int(os.environ["LOCAL_RANK"])}, numa_options=options)
