"""The calculator's model against cases worked out by hand and against brute force, and its advice on spares."""

import itertools
import math
import random
from dataclasses import asdict
from functools import partial
from statistics import mean

import pytest
from pytest import approx

from samestep._tools.goodput.model import Cluster
from samestep._tools.goodput.replay import NodeOutage, Replay, Trace
from tests.report.calculator import ask, shares, write_trace

# In 100 h, two nodes are down for 5 h and one for 7 h. The second fault on a comes while a is down.
BURST = [("a", 10, 20), ("b", 10, 15), ("a", 12, 13), ("c", 98, 100)]
INSTANT = "--detect 0 --failover 0 "


@pytest.fixture
def goodput(command):
    return partial(ask, command)


@pytest.fixture
def burst(tmp_path):
    return write_trace(tmp_path / "trace", BURST)


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--spares 16", {"spares": 0.2}),
        ("--spares 8", {"spares": 0.1, "waiting": 0.05 * 0.9}),
        ("--spares 12", {"spares": 0.15, "waiting": 0.05 * 0.85}),
        ("--spares 0", {"waiting": 0.12}),
        ("--job-gpus 64", {"displaced": 0.05 * 0.2 + 0.07 * 0.1}),
        ("--job-gpus 64 --spares 8", {"spares": 0.1, "displaced": 0.05 * 0.1}),
        ("--job-gpus 72", {"waiting": 0.05, "displaced": 0.07 * 0.1}),
    ],
)
def test_a_broken_node_is_charged_once(flags, parts, goodput, burst):
    answer = goodput(f"--gpus 80 {INSTANT} {flags} --trace", burst)
    assert {part: share for part, share in answer["parts"]["migration"].items() if share} == approx(parts)
    assert answer["strategies"]["migration"]["share"] == approx(sum(parts.values()))


def test_a_burst_shares_one_recovery_but_not_one_spare(goodput, burst):
    flags = "--gpus 80 --detect 0 --init 30m --failover 6m"
    answer = goodput(flags, "--trace", burst)
    # With nowhere to move, each strategy waits 12 h. It recovers once, since the trace ends with the last repair.
    assert shares(answer) == approx([0.13, 0.13, 0.121 + 0.05 * 0.88, 0.121])
    assert (answer["spares_for_99_percent"], answer["trace"]["covered_by_spares"]) == (16, 0.88)
    # The job holds 8 of 10 nodes. The burst misses it with chance 2/10 * 1/9, and the last fault with chance 2/10.
    parts = goodput(flags, "--spares", 16, "--trace", burst)["parts"]["hot_restart"]
    assert parts["recovering"] == approx((1 - 2 / 90 + 0.8) / 100, abs=5e-5)
    assert goodput("--gpus 80 --repair 1m --trace", burst)["spares_for_99_percent"] == 0


def hours_of_a_job_that_moves(faults, victims, nodes, job_size, spares, delay_h, span_h):
    """Follows every node hour by hour. Each fault strikes the healthy node whose place in line `victims` gives."""
    job = set(range(job_size))
    repaired_at = {}
    trains_from = 0
    hours = {"waiting": 0, "recovering": 0, "displaced": 0}
    for hour in range(span_h):
        healthy = [node for node in range(nodes) if repaired_at.get(node, 0) <= hour]
        for (_, start, end), victim in zip(faults, victims, strict=True):
            if start == hour:
                job |= set([node for node in healthy if node not in job][: job_size - len(job)])
                node = healthy.pop(victim)
                repaired_at[node] = end
                if node in job:
                    job.remove(node)
                    trains_from = max(trains_from, hour + delay_h)
        job |= set([node for node in healthy if node not in job][: job_size - len(job)])
        if len(job) < job_size:
            hours["waiting"] += 1
            trains_from = hour + 1 + delay_h
        else:
            hours["recovering"] += hour < trains_from
            hours["displaced"] += max(0, (nodes - job_size - spares) - (len(healthy) - job_size)) / nodes
    return hours


def hours_of_a_job_that_stays(faults, job, delay_h, span_h):
    waiting = {hour for node, start, end in faults if node in job for hour in range(start, min(span_h, end))}
    held_up = {hour for node, start, end in faults if node in job for hour in range(start, min(span_h, end + delay_h))}
    return {"waiting": len(waiting), "recovering": len(held_up - waiting), "displaced": 0}


@pytest.mark.parametrize("seed", range(40))
def test_the_replay_is_the_mean_over_every_way_that_the_faults_could_fall(seed):
    chance = random.Random(seed)
    nodes = 5
    span_h = 16
    job_size = chance.randint(1, nodes)
    spares = chance.randint(0, nodes - job_size)
    delay_h = chance.randint(0, 4)
    starts = sorted(chance.randrange(span_h) for _ in range(4))
    faults = [(node, start, start + chance.randint(1, 6)) for node, start in enumerate(starts)]

    healthy_counts = [nodes - sum(end > start for _, _, end in faults[:index]) for index, start, _ in faults]
    ways = {
        "migration": [
            hours_of_a_job_that_moves(faults, victims, nodes, job_size, spares, delay_h, span_h)
            for victims in itertools.product(*map(range, healthy_counts))
        ],
        "cold_restart": [
            hours_of_a_job_that_stays(faults, job, delay_h, span_h)
            for job in itertools.combinations(range(nodes), job_size)
        ],
    }

    trace = Trace([NodeOutage(str(node), start * 3600, end * 3600) for node, start, end in faults], span_h * 3600)
    delays_s = {"detect_s": delay_h * 3600, "failover_s": 0, "init_s": 0, "checkpoint_interval_s": 0}
    cluster = Cluster(nodes * 8, job_size * 8, 8, spares * 8, **delays_s)
    for strategy, outcomes in ways.items():
        expected = {part: mean(hours[part] for hours in outcomes) / span_h for part in outcomes[0]}
        expected["waiting"] *= 1 - spares / nodes
        losses = Replay(trace, 0, has_own_repairs=True).losses(cluster, strategy)
        assert asdict(losses) == approx(expected | {"spares": spares / nodes, "overhead": 0}, abs=1e-12), strategy


def test_the_formula_waits_for_a_repair_when_the_spares_run_out(goodput):
    flags = f"--gpus 800 --gpu-mtbf 8000h --repair 10h {INSTANT}"  # one node is down on average
    for nodes in range(6):
        enough = sum(math.exp(-1) / math.factorial(down) for down in range(nodes + 1))
        cost = goodput(flags, "--spares", nodes * 8)["strategies"]["migration"]
        assert cost["share"] == approx(1 - enough * (1 - nodes / 100), abs=5e-5)
    assert goodput(flags)["best_spares"]["migration"]["spares"] == 32


@pytest.mark.parametrize("flags", ["--job-gpus 512", "--spares 0", "--spares 8", "--spares 32", "--job-gpus 1016"])
def test_faults_at_a_steady_rate_replay_to_the_formula(flags, goodput, tmp_path):
    chance = random.Random(0)
    starts_h = [chance.uniform(0, 200_000) for _ in range(2000)]
    trace = write_trace(tmp_path / "trace", [(node, start, start + 2) for node, start in enumerate(starts_h)])
    answer = goodput(f"--gpus 1024 {flags} --trace", trace)
    assert shares(answer) == approx(shares(answer["trace"]["at_a_steady_rate"]), rel=0.03)


@pytest.mark.parametrize(
    ("flags", "fixed"),
    [
        ("--gpus 800 --repair 20h", "gpus"),
        ("--gpus 800 --job-gpus 800 --repair 20h", "gpus"),
        ("--gpus 800 --job-gpus 792 --repair 20h", "gpus"),
        ("--job-gpus 800 --spares 3 --repair 20h", "job_gpus"),
        ("--gpus 800 --trace TRACE", "gpus"),
    ],
)
def test_the_advice_is_what_the_command_gives_with_those_spares(flags, fixed, goodput, burst):
    flags = flags.replace("TRACE", str(burst))
    answer = goodput(flags)
    for choice in answer["by_spares"]:
        assert choice[fixed] == 800
        sizes = "--gpus {gpus} --job-gpus {job_gpus} --spares {spares}".format(**choice)
        assert goodput(f"{flags} {sizes}")["strategies"] == choice["strategies"]
    for strategy, best in answer["best_spares"].items():
        assert best["share"] == min(choice["strategies"][strategy]["share"] for choice in answer["by_spares"])
    assert answer["best_spares"]["migration"]["spares"] > 0 == answer["best_spares"]["cold_restart"]["spares"]


def test_the_best_of_thousands_of_numbers_is_found(goodput):
    flags = f"--gpus 100000 --blast-radius 1 --repair 30d {INSTANT}"
    answer = goodput(flags)
    best = answer["best_spares"]["migration"]
    assert best["spares"] > 2880 and len(answer["by_spares"]) < 250
    for spares in (best["spares"] - 1, best["spares"] + 1):
        assert goodput(flags, "--spares", spares)["strategies"]["migration"]["monthly_cost"] > best["monthly_cost"]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("", "the cluster is taken to have 24 GPUs"),
        ("--gpus 16", "names 3 nodes of 8 GPUs, more than --gpus 16 holds"),
        ("--gpus 80 --spares 12", "--spares 12 pays for 4 that stand in for nothing"),
    ],
)
def test_sizes_that_mislead_get_a_warning(flags, warning, goodput, command, burst):
    (text,) = goodput(f"{flags} --trace", burst)["warnings"]
    assert warning in text
    assert text in " ".join(command("goodput", *flags.split(), "--trace", burst).split())
    assert goodput("--gpus 24 --trace", burst)["warnings"] == []
