"""The cost of failures as they really came. Those of a burst share one recovery, but each needs its own spare."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from samestep._tools.goodput.model import COVER, Cluster

Span = tuple[float, float]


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

    @property
    def nodes(self) -> int:
        return len({outage.node for outage in self.outages})

    @property
    def mean_repair_s(self) -> float | None:
        repairs_s = [outage.end_s - outage.start_s for outage in self.outages if outage.end_s is not None]
        return sum(repairs_s) / len(repairs_s) if repairs_s else None


class Replay:
    """Runs a trace against a cluster. Without `has_own_repairs`, every repair takes the cluster's `repair_s`."""

    def __init__(self, trace: Trace, cluster: Cluster, has_own_repairs: bool) -> None:
        self._trace = trace
        self._cluster = cluster
        self._down: dict[str, list[Span]] = defaultdict(list)
        for outage in sorted(trace.outages, key=lambda outage: outage.start_s):
            end_s = outage.end_s if has_own_repairs else None
            self._down[outage.node].append(
                (outage.start_s, outage.start_s + cluster.repair_s if end_s is None else end_s)
            )
        self._nodes_down = self._overlaps(span for spans in self._down.values() for span in _merge(spans))

    def _overlaps(self, spans: Iterable[Span]) -> dict[int, float]:
        """For each count, the share of the trace's time in which so many of the spans are open."""
        span_s = self._trace.span_s
        changes = sorted(edge for start_s, end_s in spans for edge in ((start_s, 1), (min(end_s, span_s), -1)))
        shares: dict[int, float] = defaultdict(float)
        count = 0
        last_s = 0.0
        for at_s, change in [*changes, (span_s, 0)]:
            if at_s > last_s:
                shares[count] += (at_s - last_s) / span_s
            count += change
            last_s = at_s
        return shares

    def _gpus(self, nodes: int) -> int:
        return min(self._cluster.gpus, nodes * self._cluster.blast_radius)

    def share_lost(self, strategy: str) -> float:
        """The mean over all placements of the job, of which each holds a failed node with the same chance."""
        cluster = self._cluster
        waits = strategy == "cold_restart"
        delay_s = cluster.delay_s(strategy)
        missed = 1 - cluster.job_gpus / cluster.gpus
        delays = (
            span
            for spans in self._down.values()
            for span in _merge([(start_s, (end_s if waits else start_s) + delay_s) for start_s, end_s in spans])
        )
        held_up = sum(share * (1 - missed**count) for count, share in self._overlaps(delays).items())
        idle = sum(share * self._gpus(count) / cluster.gpus for count, share in self._nodes_down.items())
        return held_up + (0.0 if waits else idle) + cluster.steady_share(strategy)

    def covered_by(self, spares: int) -> float:
        return min(1.0, sum(share for count, share in self._nodes_down.items() if self._gpus(count) <= spares))

    def spares_to_cover(self) -> int:
        return next(gpus for gpus in map(self._gpus, sorted(self._nodes_down)) if self.covered_by(gpus) >= COVER)

    def most_down(self) -> int:
        return max(self._nodes_down)

    def largest_burst(self) -> int:
        return max(Counter(outage.start_s for outage in self._trace.outages).values())


def _merge(spans: list[Span]) -> list[Span]:
    """Joins the spans that overlap, so that a node with two faults at once counts as one node."""
    merged: list[Span] = []
    for start_s, end_s in spans:
        if merged and start_s <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end_s))
        else:
            merged.append((start_s, end_s))
    return merged
