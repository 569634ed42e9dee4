"""What failures cost a cluster: the inputs, the parts of the cost, and the formula for a steady failure rate.

The formula is SemiAnalysis's, with a limit on where a job can move. When a node fails, the job takes a spare. If none
is left, it takes GPUs from other work. If there are none of those either, it waits for a repair. A "node" here is
whatever one failure takes out: `blast_radius` GPUs.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from samestep._tools.recovery_delay import CHECKPOINT_INTERVAL_S, redone_s, restart_delay_s

STRATEGIES = ("cold_restart", "hot_restart", "checkpointless", "migration")
MONTH_H = 720
YEAR_S = 365 * 86400
COVER = 0.99


@dataclass(frozen=True)
class Cluster:
    """The inputs of the model."""

    gpus: int
    job_gpus: int
    blast_radius: int
    spares: int = 0
    gpu_mtbf_s: float = 25_000 * 3600.0
    price: float = 4.0
    detect_s: float = 900.0
    repair_s: float = 900.0
    init_s: float = 600.0
    checkpoint_interval_s: float = CHECKPOINT_INTERVAL_S
    checkpoint_save_s: float = 60.0
    failover_s: float = 300.0
    checkpointless_overhead: float = 0.05
    migration_overhead: float = 0.0
    run_length_s: float = 30 * 86400.0

    @property
    def monthly_bill(self) -> float:
        return self.gpus * self.price * MONTH_H

    @property
    def job_mtbf_s(self) -> float:
        return self.gpu_mtbf_s / self.job_gpus

    @property
    def spare_nodes(self) -> int:
        """Spares that are fewer than a blast radius can't stand in for a node."""
        return self.spares // self.blast_radius

    @property
    def other_gpus(self) -> int:
        """Those that run other work."""
        return self.gpus - self.job_gpus - self.spares

    @property
    def nodes_outside_job(self) -> int:
        """With more nodes down than this, the job has nowhere to move."""
        return (self.gpus - self.job_gpus) // self.blast_radius

    def delay_s(self, strategy: str) -> float:
        """How much later the job ends for one failure, apart from any wait for a repair."""
        if strategy in ("cold_restart", "hot_restart"):
            return restart_delay_s(self.detect_s, 0.0, self.init_s, redone_s(self.checkpoint_interval_s))
        return self.detect_s + self.failover_s

    def overhead(self, strategy: str) -> float:
        overheads = {"checkpointless": self.checkpointless_overhead, "migration": self.migration_overhead}
        return overheads.get(strategy, 0.0)


@dataclass(frozen=True)
class Losses:
    """Shares of the bill that buy no training. A broken GPU that a spare stands in for counts only under `spares`."""

    spares: float
    waiting: float  # the job has nowhere to move, or does not move, until a repair ends
    recovering: float  # from a failure until the job is back at its step
    displaced: float  # other work has given up its GPUs to the job
    overhead: float

    @property
    def total(self) -> float:
        """From 1 on, the job never finishes. It is rounded so that parts which make up the whole give exactly 1."""
        return round(self.spares + self.waiting + self.recovering + self.displaced + self.overhead, 13)


@dataclass(frozen=True)
class NodesDown:
    """For each number of nodes, the share of the time in which so many are down."""

    counts: NDArray[np.int64]  # ascending
    shares: NDArray[np.float64]

    def share_over(self, nodes: int) -> float:
        return min(1.0, float(self.shares[self.counts > nodes].sum()))

    def percentile(self, share: float) -> int:
        """The fewest nodes that are not exceeded for this share of the time."""
        return int(self.counts[np.searchsorted(self.shares.cumsum(), share - 1e-12)])

    def displaced_share(self, cluster: Cluster) -> float:
        """The share of the bill that other work gives up once the spares are in use, while the job still runs."""
        gpus = np.clip((self.counts - cluster.spare_nodes) * cluster.blast_radius, 0, cluster.other_gpus)
        runs = self.counts <= cluster.nodes_outside_job
        return float((gpus * self.shares)[runs].sum()) / cluster.gpus


def charge(cluster: Cluster, strategy: str, waiting: float, recovering: float, displaced: float) -> Losses:
    """Turns the shares of the time in which the job waits and recovers into shares of the bill.

    Recoveries and overhead are charged on the whole bill, as in the published formula.
    """
    spares = cluster.spares / cluster.gpus
    return Losses(spares, waiting * (1 - spares), recovering, displaced, cluster.overhead(strategy) * (1 - waiting))


class Failures(Protocol):
    """When a cluster's nodes fail: at a steady rate, or as in a trace."""

    def nodes_down(self, cluster: Cluster) -> NodesDown: ...

    def losses(self, cluster: Cluster, strategy: str) -> Losses: ...


class SteadyRate:
    """Failures that come independently of each other, at the rate that the MTBF gives."""

    def nodes_down(self, cluster: Cluster) -> NodesDown:
        """The number of repairs under way is a Poisson variable, whatever the spread of their lengths."""
        mean = cluster.gpus * cluster.repair_s / cluster.gpu_mtbf_s
        # From here on every node is always down, and the bound keeps the table small.
        return _poisson(min(mean, 2 * cluster.gpus / cluster.blast_radius + 200))

    def losses(self, cluster: Cluster, strategy: str) -> Losses:
        recovering = cluster.delay_s(strategy) / cluster.job_mtbf_s
        if strategy == "cold_restart":  # as published: each failure costs the job a whole repair
            return Losses(cluster.spares / cluster.gpus, cluster.repair_s / cluster.job_mtbf_s, recovering, 0.0, 0.0)
        down = self.nodes_down(cluster)
        waiting = down.share_over(cluster.nodes_outside_job)
        return charge(cluster, strategy, waiting, recovering * (1 - waiting), down.displaced_share(cluster))


@lru_cache(maxsize=8)
def _poisson(mean: float) -> NodesDown:
    """Without the counts that are too unlikely to change a figure."""
    if not mean:
        return NodesDown(np.array([0]), np.array([1.0]))
    reach = 10 * math.sqrt(mean) + 20
    counts = np.arange(max(0, int(mean - reach)), int(mean + reach))
    # Each count is mean / count times as likely as the one before it.
    logs = np.cumsum(math.log(mean) - np.log(np.maximum(counts, 1)))
    weights = np.exp(logs - logs.max())
    return NodesDown(counts, weights / weights.sum())


def failure_chance(cluster: Cluster) -> float:
    return -math.expm1(-cluster.run_length_s / cluster.job_mtbf_s)


def best_interval_s(cluster: Cluster) -> float:
    """Young's formula for the checkpoint interval."""
    return math.sqrt(2 * cluster.checkpoint_save_s * cluster.job_mtbf_s)


def spares_to_cover(cluster: Cluster, failures: Failures) -> int:
    """The GPUs that stand in for all that are down for 99% of the time."""
    return min(cluster.gpus, failures.nodes_down(cluster).percentile(COVER) * cluster.blast_radius)
