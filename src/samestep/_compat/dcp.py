"""The one private record in the metadata of `torch.distributed.checkpoint`."""

from torch.distributed.checkpoint.filesystem import _StorageInfo

DCP_VERSION = "1.0.0"


def storage_info(file: str, offset: int, length: int) -> object:
    return _StorageInfo(file, offset, length)
