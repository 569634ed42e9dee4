"""A running job as Prometheus metrics. None has a series for each rank."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from samestep._protocol import messages as m
from samestep._protocol.clock import ClockReading
from samestep._protocol.events import RecoveryLevel
from samestep._protocol.health import Action
from samestep._tools.report.failures import all_incidents
from samestep._tools.report.history import RunHistory
from samestep._tools.report.state import RunState, state_of
from samestep._tools.report.time_breakdown import PAUSES, TimeBreakdown, break_down_time

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_KINDS = ("planned", "unplanned")
_BUCKETS_S = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, float("inf"))

Samples = Mapping[tuple[str, ...], float]


def _family(name: str, text: str, samples: float | Samples, *labels: str) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"samestep_{name}", text, labels=labels)
    for values, value in samples.items() if isinstance(samples, Mapping) else [((), samples)]:
        family.add_metric(values, value)
    return family


@dataclass(eq=False)
class _JobCollector(Collector):
    history: RunHistory
    clocks: ClockReading | None

    def collect(self) -> Iterator[Metric]:
        names = tuple(name.encode(errors="replace").decode() for name in (self.history.name, self.history.script))
        yield _family("run_info", "The run's directory and script.", {names: 1}, "run", "script")
        state = state_of(self.history)
        yield _family("coordinator_up", "Whether the coordinator answered.", state.is_answered)
        conditions: Samples = {(one,): one == state.condition for one in get_args(m.Condition)}
        yield _family("condition", "1 for the job's condition, which is finer than its state.", conditions, "condition")
        yield _family("inexact_reasons", "Reasons why the result may not be exact.", len(state.status.inexact))
        if state.is_answered:
            yield from _of_status(state)
            yield from _of_checkpoints(self.history, state.status)
        yield from _of_incidents(self.history)
        yield from _of_time(self.history, break_down_time(self.history))
        if self.clocks:
            yield from _of_clocks(self.clocks)


def _of_status(run_state: RunState) -> Iterator[Metric]:
    status = run_state.status
    states: Samples = {(state,): state == status.state for state in get_args(m.JobState)}
    yield _family("state", "1 for the job's state.", states, "state")
    yield _family("step", "The step that every rank has reached.", status.step)
    yield _family("ranks", "The world size.", len(status.ranks))
    yield _family("unprotected_ranks", "Ranks with state that has no copy.", run_state.unprotected_ranks)
    if status.last_step_age_s is not None:
        yield _family("last_step_age_seconds", "The time since the job finished a step.", status.last_step_age_s)
    ready = sum(spare.ready for spare in status.spares)
    yield _family("spares", "Spare workers.", {("true",): ready, ("false",): len(status.spares) - ready}, "ready")
    # Nodes that a job has not been told of may be meant as spares, so then a want of none is not known.
    if status.spares_wanted or status.spare_nodes_wanted is not None:
        workers = len(status.ranks) // max(1, len({rank.node for rank in status.ranks}))
        wanted = status.spares_wanted + workers * (status.spare_nodes_wanted or 0)
        yield _family("spares_wanted", "Spare workers that the job is meant to have.", wanted)


def _of_checkpoints(history: RunHistory, status: m.Status) -> Iterator[Metric]:
    yield _family("checkpoint_interval_seconds", "How often one is due, or 0 for never.", status.checkpoint_every_s)
    if history.attempts:
        written_at = history.checkpoints[-1][0] if history.checkpoints else 0.0
        age_s = max(0.0, status.time - max(written_at, history.attempts[-1].began_at))
        yield _family("checkpoint_age_seconds", "The time since the last one, or since the job was started.", age_s)


def _of_incidents(history: RunHistory) -> Iterator[Metric]:
    """Every series is there from the start, or `increase` would miss its first count."""
    incidents = [record.incident for record in history.records]
    counts: Counter[tuple[str, ...]] = Counter(
        {(kind, recovery_level): 0 for kind in _KINDS for recovery_level in get_args(RecoveryLevel)}
    )
    counts.update((incident.kind, incident.recovery) for incident in incidents)
    yield _family("incidents_total", "Planned moves and recoveries.", counts, "kind", "recovery")
    failures = sum(record.is_failure for record in all_incidents(history))
    yield _family("failures_total", "Failures, with those that ended the job.", failures)
    yield _family("steps_lost_total", "Steps done again from a checkpoint.", sum(i.steps_lost for i in incidents))
    inexact = sum(len(record.inexact) for record in history.records)
    yield _family("inexact_total", "Values that a recovery may not have restored exactly.", inexact)
    verdicts: Samples = {(str(action),): history.verdict_counts[action] for action in Action}
    yield _family("health_verdicts_total", "What the health checks found.", verdicts, "action")
    pauses = HistogramMetricFamily("samestep_pause_seconds", "The pause of each incident.", labels=["kind"])
    for kind in _KINDS:
        pauses_s = [incident.pause_s for incident in incidents if incident.kind == kind]
        buckets = [(str(top).replace("inf", "+Inf"), sum(pause <= top for pause in pauses_s)) for top in _BUCKETS_S]
        pauses.add_metric([kind], buckets, sum(pauses_s))
    yield pauses


def _of_time(history: RunHistory, breakdown: TimeBreakdown) -> Iterator[Metric]:
    phases: Samples = {(phase,): breakdown.parts_s[phase] for phase in PAUSES}
    yield _family("paused_seconds_total", "Time in pauses that are over.", phases, "phase")
    waited_s = breakdown.detailed_s["spare_wait"]
    yield _family("spare_wait_seconds", "Time spent waiting for a spare, also in a pause that is not over.", waited_s)
    if breakdown.training_s:
        goodput = breakdown.parts_s["useful"] / breakdown.training_s
        yield _family("goodput_ratio", "The share of the time since set-up that went into progress.", goodput)
    if history.attempts and history.attempts[-1].advanced_at:
        at = history.attempts[-1].advanced_at
        yield _family("last_progress_timestamp_seconds", "When the job was last seen to train.", at)
    if history.checkpoints:
        yield _family("last_checkpoint_timestamp_seconds", "When the last one was written.", history.checkpoints[-1][0])


def _of_clocks(reading: ClockReading) -> Iterator[Metric]:
    lines = {(node,): line.moved_to(reading.time_ns) for node, line in reading.lines.items() if line}
    offsets: Samples = {node: line.offset_ns / 1e9 for node, line in lines.items()}
    yield _family("clock_offset_seconds", "How far a node's clock is ahead of the reference's.", offsets, "node")
    bounds: Samples = {node: line.bound_ns / 1e9 for node, line in lines.items()}
    yield _family("clock_bound_seconds", "How wrong that offset may be.", bounds, "node")
    yield _family("clock_unknown_nodes", "Nodes that no probes tie to the reference.", len(reading.lines) - len(lines))
    delays: Samples = {(delay.source, delay.target): delay.median_ns / 1e9 for delay in reading.delays}
    yield _family("one_way_delay_seconds", "The median of the latest probes.", delays, "source", "target")


def render_metrics(history: RunHistory, clocks: ClockReading | None = None) -> bytes:
    return generate_latest(_JobCollector(history, clocks))
