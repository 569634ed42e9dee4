"""The names under which a checkpoint stores a model's tensors: those of the bare model's `state_dict()`."""

import torch

from samestep._snapshots.serialization import deserialize

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(keyword: str, is_ddp: bool, path: str) -> str:
    """`path` without the names that DDP, `torch.compile` and activation checkpointing add."""
    words = [word for word in path.split(".") if word and word not in _WRAPPER_NAMES]
    if is_ddp and words[:1] == ["module"]:
        words = words[1:]
    return ".".join([keyword, *words])


def read_names(own_state: bytes) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The small buffers, and the other names of tied parameters. It imports none of the script's classes."""
    _, _, blobs, _, _, names = deserialize(own_state, lambda _: None, only_tensors=True)
    modules, aliases = deserialize(names)
    buffers = {
        plain_name(key, is_ddp, f"{path}.{name}"): tensor
        for key, is_ddp in modules.items()
        for path, saved in deserialize(blobs[key], lambda _: None, only_tensors=True)[1].items()
        for name, tensor in saved.items()
        if isinstance(tensor, torch.Tensor)
    }
    return buffers, aliases
