"""The cost of failures as they really came. Those of a burst share one recovery, but each needs its own spare."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from samestep._tools.goodput.model import Cluster, Losses, NodesDown, charge

Span = tuple[float, float]

_INSTANT = 1e-14  # a share of a trace's time that is only rounding


@dataclass(frozen=True)
class NodeOutage:
    node: str
    start_s: float  # from the start of the trace
    end_s: float | None


@dataclass(frozen=True)
class Trace:
    """A cluster's history of failures."""

    outages: list[NodeOutage]
    span_s: float

    @cached_property
    def nodes(self) -> int:
        return len({outage.node for outage in self.outages})

    @cached_property
    def mean_repair_s(self) -> float | None:
        repairs_s = [outage.end_s - outage.start_s for outage in self.outages if outage.end_s is not None]
        return sum(repairs_s) / len(repairs_s) if repairs_s else None

    @property
    def largest_burst(self) -> int:
        """The most nodes that failed at one moment."""
        starts = {(outage.node, outage.start_s) for outage in self.outages}
        return max(Counter(start_s for _, start_s in starts).values())


class _Timeline:
    """Spans of time, cut into pieces within which no span starts or ends, and no delay after either runs out.

    `started` and `ended` say how many spans have done so by each piece. `started_long_ago` and `ended_long_ago` leave
    out those that did so within the last `delay_s`.
    """

    def __init__(self, spans: list[Span], span_s: float, delay_s: float) -> None:
        starts_s, ends_s = np.array(spans, dtype=np.float64).T
        ends_s = np.maximum(ends_s, np.nextafter(starts_s, np.inf))  # so that a span ends after it starts
        starts_s = np.sort(starts_s)
        ends_s = np.sort(ends_s)
        edges_s = np.concatenate([[0.0, span_s], starts_s, ends_s, starts_s + delay_s, ends_s + delay_s])
        cuts_s = np.unique(np.minimum(edges_s, span_s))
        self.shares = np.diff(cuts_s) / span_s
        self.started = np.searchsorted(starts_s, cuts_s[:-1], "right")
        self.ended = np.searchsorted(ends_s, cuts_s[:-1], "right")
        self.started_long_ago = np.searchsorted(starts_s + delay_s, cuts_s[:-1], "right")
        self.ended_long_ago = np.searchsorted(ends_s + delay_s, cuts_s[:-1], "right")
        self.open_before_start = np.arange(len(spans)) - np.searchsorted(ends_s, starts_s, "right")
        self.open_before_end = np.searchsorted(starts_s, ends_s, "left") - np.arange(len(spans))

    def nodes_down(self) -> NodesDown:
        lasts = self.shares > _INSTANT
        shares = np.bincount((self.started - self.ended)[lasts], self.shares[lasts]).astype(np.float64)
        return NodesDown(np.arange(len(shares)), shares)


class Replay:
    """Runs a trace against clusters of any size, with any number of spares.

    The trace says when nodes failed, but not where the job was. A node that fails is therefore taken to be any of the
    healthy ones with the same chance, and the results are exact means over those chances.
    """

    def __init__(self, trace: Trace, repair_s: float, has_own_repairs: bool) -> None:
        """`repair_s` is for a fault with no end. Without `has_own_repairs`, it is for every fault."""
        self._span_s = trace.span_s
        self._spans_by_node: dict[str, list[Span]] = defaultdict(list)
        for outage in sorted(trace.outages, key=lambda outage: outage.start_s):
            end_s = outage.end_s if has_own_repairs and outage.end_s is not None else outage.start_s + repair_s
            self._spans_by_node[outage.node].append((outage.start_s, end_s))
        self._timeline = cache(self._make_timeline)
        self._down = cache(self._count_down)

    def _make_timeline(self, delay_s: float, longer_by_s: float = 0.0) -> _Timeline:
        merged = [
            span
            for spans in self._spans_by_node.values()
            for span in _merge([(start_s, end_s + longer_by_s) for start_s, end_s in spans])
        ]
        return _Timeline(merged, self._span_s, delay_s)

    def _count_down(self, longer_by_s: float) -> NodesDown:
        return self._make_timeline(0.0, longer_by_s).nodes_down()

    def nodes_down(self, cluster: Cluster) -> NodesDown:
        return self._down(0.0)

    def losses(self, cluster: Cluster, strategy: str) -> Losses:
        delay_s = cluster.delay_s(strategy)
        down = self.nodes_down(cluster)
        if strategy == "cold_restart":
            waiting = _share_with_node_in_job(down, cluster)
            held_up = _share_with_node_in_job(self._down(delay_s), cluster)
            return charge(cluster, strategy, waiting, max(0.0, held_up - waiting), 0.0)
        waiting = down.share_over(cluster.nodes_outside_job)
        recovering = _share_recovering(self._timeline(delay_s), cluster)
        return charge(cluster, strategy, waiting, recovering, down.displaced_share(cluster))


def _chance_to_miss_job(nodes_down: NDArray[np.int64], cluster: Cluster) -> NDArray[np.float64]:
    """For the next node to fail, if so many are down and none of them is the job's."""
    healthy_gpus = np.maximum(cluster.gpus - nodes_down * cluster.blast_radius, 1)
    return np.where(nodes_down < cluster.nodes_outside_job, 1 - cluster.job_gpus / healthy_gpus, 0.0)


def _share_with_node_in_job(down: NodesDown, cluster: Cluster) -> float:
    """The share of the time in which a job that never moves holds one of the nodes that are down."""
    all_miss = np.cumprod([1.0, *_chance_to_miss_job(down.counts[:-1], cluster)])
    return min(1.0, float(down.shares @ (1 - all_miss)))


def _share_recovering(timeline: _Timeline, cluster: Cluster) -> float:
    """The share of the time in which a job that moves has its GPUs, but was hit or had to wait within the delay."""
    # With running sums, the product over any run of failures is one subtraction. The floor stands for a certain hit.
    misses = np.maximum(_chance_to_miss_job(timeline.open_before_start, cluster), 1e-30)
    log_misses = np.concatenate([[0.0], np.cumsum(np.log(misses))])
    was_hit = -np.expm1(log_misses[timeline.started] - log_misses[timeline.started_long_ago])
    repairs_awaited = np.concatenate([[0], np.cumsum(timeline.open_before_end > cluster.nodes_outside_job)])
    has_waited = repairs_awaited[timeline.ended] > repairs_awaited[timeline.ended_long_ago]
    has_gpus = timeline.started - timeline.ended <= cluster.nodes_outside_job
    return float(timeline.shares @ (np.where(has_waited, 1.0, was_hit) * has_gpus))


def _merge(spans: list[Span]) -> list[Span]:
    """Joins the spans that overlap, so that a node with two faults at once counts as one node."""
    merged: list[Span] = []
    for start_s, end_s in spans:
        if merged and start_s <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end_s))
        else:
            merged.append((start_s, end_s))
    return merged
