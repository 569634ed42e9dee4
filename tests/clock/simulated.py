"""Hosts that exchange probes over a made-up network with queues. Their stamps go through the real estimator."""

import random

from samestep._clock import tree
from samestep._clock.estimator import OffsetEstimator
from samestep._clock.packets import Received, Sent
from samestep._clock.survey import survey
from samestep._clock.wall import Skew
from samestep._protocol.clock import PeerOffset, ProbeReport
from tests.clock.truth import errors

START_NS = 1_800_000_000 * 10**9
WINDOW_NS = 2 * 10**9
SPACING_NS = 50_000


def trip_ns(chance, wire_ns, load):
    """Three switches, each busy with that chance, and some noise in the two stamps."""
    queued_ns = sum(chance.expovariate(1 / 20_000) for _ in range(3) if chance.random() < load)
    return round(wire_ns + queued_ns + chance.expovariate(1 / 100))


def exchange(estimator, near, far, trip, pairs, begin_ns=START_NS, span_ns=WINDOW_NS):
    """`trip(is_out)` gives each packet's true delay."""
    for index in range(pairs):
        for is_out, (source, target) in ((True, (near, far)), (False, (far, near))):
            first_ns = begin_ns + (2 * index + is_out) * span_ns // (2 * pairs)
            times_ns = first_ns, first_ns + SPACING_NS
            arrivals_ns = [target.apply(time_ns + trip(is_out)) for time_ns in times_ns]
            estimator.add(Sent(1, *map(source.apply, times_ns)), Received(1, *arrivals_ns), is_out)


def simulate(seed, hosts=256, pairs=50, load=0.4):
    """The errors and bounds of all offsets: from pairs alone, and corrected over the mesh."""
    chance = random.Random(seed)
    names = [f"host{index}" for index in range(hosts)]
    skews = {name: Skew(round(chance.uniform(-3e9, 3e9)), chance.uniform(-30e-6, 30e-6), START_NS) for name in names}
    probe_report = {}
    for index, name in enumerate(names):
        now_ns = skews[name].apply(START_NS + WINDOW_NS)
        edges = []
        for peer in [names[other] for other in sorted(tree.neighbours(index, hosts)) if other > index]:
            wire_ns = chance.uniform(2000, 6000)
            estimator = OffsetEstimator(2 * WINDOW_NS)
            loads = {is_out: chance.uniform(0.5, 1.5) * load for is_out in (True, False)}
            trip = lambda is_out: trip_ns(chance, wire_ns, loads[is_out])  # noqa: B023, E731
            exchange(estimator, skews[name], skews[peer], trip, pairs)
            edges.append(PeerOffset(peer, 1, estimator.estimate(now_ns)))
        probe_report[name] = ProbeReport(0, 1, now_ns, tuple(edges))
    now_ns = probe_report[names[0]].now_ns
    return [errors(survey(probe_report, names[0], now_ns, is_mesh), skews) for is_mesh in (False, True)]
