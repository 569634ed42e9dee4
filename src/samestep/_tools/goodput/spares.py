"""The cost with other numbers of spares, and the number that costs least."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from samestep._tools.goodput.model import STRATEGIES, Cluster, Failures, Losses, spares_to_cover

WithSpares = Callable[[int], Cluster | None]  # the same cluster with so many spare GPUs, unless they leave no job

_MOST_AT_ONCE = 128  # a wider range is tried in steps, and then again more finely around each strategy's best
_NEARLY_ALWAYS = 1 - 1e-7


@dataclass(frozen=True)
class Choice:
    """A cluster with some number of spares, and what each strategy loses on it."""

    cluster: Cluster
    losses: dict[str, Losses]


def evaluate(cluster: Cluster, failures: Failures) -> Choice:
    return Choice(cluster, {name: failures.losses(cluster, name) for name in STRATEGIES})


def cheapest(choices: list[Choice], strategy: str) -> Choice:
    """By the share of the bill that is lost, which also ranks clusters of different sizes. Fewer spares win a tie."""
    return min(choices, key=lambda choice: (min(1.0, choice.losses[strategy].total), choice.cluster.spares))


def _most_worth_trying(cluster: Cluster, with_spares: WithSpares, failures: Failures) -> int:
    """In nodes: somewhat more than are ever down, so that a plot shows the cost rise again."""
    nodes = 0
    for _ in range(10):  # spares that are added to a cluster fail too
        nodes = math.ceil(1.25 * failures.nodes_down(cluster).percentile(_NEARLY_ALWAYS)) + 2
        larger = with_spares(nodes * cluster.blast_radius)
        if larger is None:
            return min(nodes, (cluster.gpus - 1) // cluster.blast_radius)
        cluster = larger
    return nodes


def try_spares(given: Choice, with_spares: WithSpares, failures: Failures) -> list[Choice]:
    """The given choice, and others in whole nodes, in order of their spares. Each strategy's best is among them."""
    radius = given.cluster.blast_radius
    tried = {given.cluster.spares: given}

    def try_nodes(counts: range) -> None:
        for spares in {nodes * radius for nodes in (*counts, counts.stop - 1)} - tried.keys():
            cluster = with_spares(spares)
            if cluster is not None:
                tried[spares] = evaluate(cluster, failures)

    most = _most_worth_trying(with_spares(0) or given.cluster, with_spares, failures)
    step = max(1, math.ceil(most / _MOST_AT_ONCE))
    try_nodes(range(0, most + 1, step))
    covering = spares_to_cover(given.cluster, failures) // radius
    try_nodes(range(covering, covering + 1))
    while step > 1:
        finer = math.ceil(step / 8)
        for strategy in STRATEGIES:
            best = cheapest(list(tried.values()), strategy).cluster.spare_nodes
            try_nodes(range(max(0, best - step), min(most, best + step) + 1, finer))
        step = finer
    return [tried[spares] for spares in sorted(tried)]
