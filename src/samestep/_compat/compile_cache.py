"""The entries of torch.compile's caches on disk that this process has used or made.

They are the artifacts of `torch.compiler.save_cache_artifacts`. That function is not called here, since a second call
gives bytes from which `load_cache_artifacts` reads only the newer entries, and the script may be the second caller.
"""

import sys
from contextlib import suppress
from typing import NamedTuple

# In order of their worth for each byte. Not "pgo", with which Dynamo would make shapes dynamic sooner than it did.
_KINDS = ("autotune", "aot_autograd", "inductor")


class Artifact(NamedTuple):
    kind: str
    key: str
    content: bytes


def artifacts_in_use() -> list[Artifact]:
    """Of two with the same key, the later is the newer."""
    try:
        seen = list(sys.modules["torch.compiler._cache"].CacheArtifactManager._seen_artifacts)
    except (KeyError, AttributeError):
        return []
    return [Artifact(kind, each.key, each.content) for kind in _KINDS for each in seen if each.type() == kind]


def write_artifacts(artifacts: list[Artifact]) -> None:
    """Into this node's caches. What can't be written is compiled again."""
    for artifact in artifacts:
        with suppress(Exception):
            from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

            CacheArtifactManager._ensure_cache_artifacts_registered()
            CacheArtifactFactory.create(*artifact).populate_cache()
