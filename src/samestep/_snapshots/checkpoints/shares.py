"""Divides the state that replicas share among them, so that each writes a part."""

import heapq
from collections.abc import Mapping, Sequence


def share_out(sizes: Mapping[str, int], ranks: Sequence[int]) -> dict[str, int]:
    """The rank that writes each unit. Every replica gets the same answer."""
    # Among equal loads the ranks are taken far apart, so that a few large units do not all land on one node.
    loads = [(0, f"{index:032b}"[::-1], rank) for index, rank in enumerate(ranks)]
    heapq.heapify(loads)
    writers = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, turn, rank = loads[0]
        writers[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], turn, rank))
    return writers
