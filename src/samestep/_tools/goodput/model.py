"""The cost of failures that come one at a time, at a steady rate. The formulas are SemiAnalysis's."""

import math
from dataclasses import dataclass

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
    checkpoint_interval_s: float = 3600.0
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

    def delay_s(self, strategy: str) -> float:
        """How much later the job ends for one failure, if it need not wait for the repair."""
        if strategy in ("cold_restart", "hot_restart"):
            return self.detect_s + self.checkpoint_interval_s / 2 + self.init_s
        return self.detect_s + self.failover_s

    def steady_share(self, strategy: str) -> float:
        overheads = {"checkpointless": self.checkpointless_overhead, "migration": self.migration_overhead}
        return self.spares / self.gpus + overheads.get(strategy, 0.0)


def share_lost(cluster: Cluster, strategy: str) -> float:
    """The share of the GPU bill that is lost. From 1 on, failures come faster than the job recovers from them."""
    waiting = cluster.job_gpus if strategy == "cold_restart" else cluster.blast_radius
    lost_gpu_s = cluster.delay_s(strategy) * cluster.job_gpus + cluster.repair_s * waiting
    return lost_gpu_s / cluster.gpu_mtbf_s + cluster.steady_share(strategy)


def failure_chance(cluster: Cluster) -> float:
    return -math.expm1(-cluster.run_length_s / cluster.job_mtbf_s)


def best_interval_s(cluster: Cluster) -> float:
    """Young's formula for the checkpoint interval."""
    return math.sqrt(2 * cluster.checkpoint_save_s * cluster.job_mtbf_s)


def spares_to_cover(cluster: Cluster) -> int:
    """In GPUs. The number of repairs under way is a Poisson variable, whatever the spread of their lengths."""
    mean = cluster.gpus * cluster.repair_s / cluster.gpu_mtbf_s
    if mean * cluster.blast_radius >= cluster.gpus:
        return cluster.gpus
    repairs = max(0, int(mean - 10 * math.sqrt(mean))) - 1
    covered = 0.0
    while mean and covered < COVER:
        repairs += 1
        covered += math.exp(repairs * math.log(mean) - mean - math.lgamma(repairs + 1))
    return min(cluster.gpus, max(0, repairs) * cluster.blast_radius)
