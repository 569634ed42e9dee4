"""Importing this makes torch's float32 functions round alike on every x86 processor.

MKL builds some of them, such as AdamW's square root, on approximate instructions that differ between Intel and AMD.
It does so even with MKL_CBWR=COMPATIBLE. Computing in float64 and then rounding hides that difference.
"""

import warnings
from functools import partial

import torch

IN_MKL = [
    "acos",
    "asin",
    "atan",
    "cos",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "log",
    "log10",
    "log2",
    "sin",
    "sqrt",
    "tan",
    "tanh",
]


def through_float64(kernel, keys, tensor):
    if tensor.dtype != torch.float32:
        return kernel.call_boxed(keys, tensor)
    return kernel.call_boxed(keys, tensor.double()).float()


def in_place(name, tensor):
    return tensor.copy_(getattr(torch, name)(tensor))


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):  # about replacing a kernel
    for name in IN_MKL:
        original = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, partial(through_float64, original), "CPU", with_keyset=True)
        library.impl(f"{name}_", partial(in_place, name), "CPU")
