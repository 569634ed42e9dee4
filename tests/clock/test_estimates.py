"""The arithmetic, on made-up stamps whose truth is known."""

import random
from statistics import median

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from samestep._clock import tree
from samestep._clock.estimator import ESTIMATE_LIFETIME_NS, OffsetEstimator
from samestep._clock.fit import Pair, undistorted_points
from samestep._clock.survey import rebased, survey
from samestep._clock.wall import Skew
from samestep._protocol.clock import ClockLine, PeerOffset, ProbeReport
from tests.clock import truth
from tests.clock.simulated import START_NS, WINDOW_NS, exchange, simulate

NEAR = Skew(0, 0.0, START_NS)
FAR = Skew(2_000_000_000, 30e-6, START_NS)
skews = st.builds(Skew, st.integers(-(10**18), 10**18), st.floats(-5e-4, 5e-4), st.just(START_NS))


def error_of(line, far=FAR, near=NEAR):
    return abs(line.offset_ns - truth.true_offset(far, near, line.at_ns))


def window(estimator, number, trip, far=FAR, pairs=20):
    exchange(estimator, NEAR, far, trip, pairs, START_NS + number * WINDOW_NS)
    return estimator.estimate(START_NS + (number + 1) * WINDOW_NS)


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck), derandomize=True, database=None)
@given(skews, skews, st.integers(3, 30), st.lists(st.integers(2, 10**7), min_size=4, max_size=4), st.integers())
def test_the_truth_lies_within_the_bound_whatever_the_delays(near, far, pairs, sizes_ns, seed):
    chance = random.Random(seed)
    estimator = OffsetEstimator(10 * WINDOW_NS)
    exchange(estimator, near, far, lambda is_out: sizes_ns[is_out] + chance.randrange(sizes_ns[2 + is_out]), pairs)
    line = estimator.estimate(near.apply(START_NS + WINDOW_NS))
    assume(line)  # a few probes may leave the drift open
    for known, of, against in ((line, far, near), (line.reversed(), near, far)):
        for later in (known, known.moved_to(known.at_ns + 5 * WINDOW_NS)):
            assert error_of(later, of, against) <= later.bound_ns
    assert abs(line.drift - truth.true_drift(far, near)) <= line.drift_bound


def test_equal_delays_give_the_truth_and_a_constant_asymmetry_half_its_size():
    line = window(OffsetEstimator(WINDOW_NS), 0, lambda is_out: 5000)
    assert error_of(line) <= 2 and line.drift == pytest.approx(FAR.drift, abs=1e-9)
    line = window(OffsetEstimator(WINDOW_NS), 0, lambda is_out: 9000 if is_out else 1000)
    assert error_of(line) == pytest.approx(4000, abs=2) and line.bound_ns > 4000


def test_pairs_whose_spacing_changed_are_left_out():
    kept = [Pair((time, 500), (time + 1, 560)) for time in (0, 10, 20)]
    assert undistorted_points([*kept, Pair((30, 100), (31, 900))]) == [point for pair in kept for point in pair]


def test_too_few_probes_give_no_estimate():
    assert window(OffsetEstimator(WINDOW_NS), 0, lambda is_out: 5000, pairs=2) is None


@pytest.mark.parametrize(
    "changed", [Skew(FAR.offset_ns + 10**6, FAR.drift, START_NS), Skew(FAR.offset_ns - 10**6, 530e-6, START_NS)]
)
def test_a_jump_or_a_new_rate_that_no_one_announced_resets_the_estimate(changed):
    estimator = OffsetEstimator(2 * WINDOW_NS)
    window(estimator, 0, lambda is_out: 5000)
    assert error_of(window(estimator, 1, lambda is_out: 5000, changed), changed) <= 2


def test_a_silent_peers_bound_widens_until_it_is_forgotten():
    estimator = OffsetEstimator(WINDOW_NS)
    line = window(estimator, 0, lambda is_out: 5000)
    later_ns = line.at_ns + ESTIMATE_LIFETIME_NS // 2
    assert estimator.estimate(later_ns).bound_at(later_ns) > 10 * line.bound_ns
    assert estimator.estimate(line.at_ns + ESTIMATE_LIFETIME_NS) is None


def test_a_standing_queue_is_not_taken_for_an_offset():
    estimator = OffsetEstimator(WINDOW_NS)
    window(estimator, 0, lambda is_out: 5000)
    for number in range(1, 20):
        line = window(estimator, number, lambda is_out: 20_000_000 if is_out else 5000)
    assert error_of(line) <= line.bound_ns < 1_000_000
    out, back = (estimator.transit(is_out, line.at_ns - WINDOW_NS).median_ns for is_out in (True, False))
    assert (out, back) == (pytest.approx(20_000_000, abs=1000), pytest.approx(5000, abs=1000))


def triangle(wrong_by_ns=0, era_of_c=1):
    def edge(peer, offset_ns):
        return PeerOffset(peer, 1, ClockLine(START_NS, offset_ns, 0.0, 100))

    edges = {"a": (edge("b", 1000), edge("c", 3000 + wrong_by_ns)), "b": (edge("c", 2000),), "c": (), "d": ()}
    return {name: ProbeReport(0, era_of_c if name == "c" else 1, START_NS, found) for name, found in edges.items()}


def test_the_mesh_spreads_a_loops_surplus_and_can_be_switched_off():
    offsets_ns = [
        {name: line and line.offset_ns for name, line in survey(triangle(90), "a", START_NS, is_mesh).lines.items()}
        for is_mesh in (False, True)
    ]
    assert offsets_ns == [{"a": 0, "b": 1000, "c": 3090, "d": None}, {"a": 0, "b": 1030, "c": 3060, "d": None}]


def test_a_loop_that_can_not_close_widens_the_bounds():
    lines = survey(triangle(1_000_000), "a", START_NS, is_mesh=True).lines
    assert abs(lines["c"].offset_ns - 3000) <= lines["c"].bound_ns
    assert abs(lines["b"].offset_ns - 1000) <= lines["b"].bound_ns


def test_edges_from_before_a_step_are_not_used():
    assert survey(triangle(era_of_c=2), "a", START_NS, is_mesh=True).lines["c"] is None


def test_another_reference_can_be_chosen_afterwards():
    reading = rebased(survey(triangle(), "a", START_NS, is_mesh=False), "c")
    assert [line and line.offset_ns for line in reading.lines.values()] == [-3000, -2000, 0, None]
    assert (reading.time_ns, reading.lines["b"].bound_ns, reading.lines["c"].bound_ns) == (START_NS + 3000, 200, 0)


@pytest.mark.parametrize("count", [1, 2, 3, 8, 11, 12, 256, 2048])
def test_each_node_has_at_most_ten_peers_and_is_near_every_other(count):
    peers = [tree.neighbours(index, count) for index in range(count)]
    assert all(
        len(chosen) <= 10 and all(index in peers[other] for other in chosen) for index, chosen in enumerate(peers)
    )
    reached = {0}
    for _ in range(10):
        reached |= {other for index in reached for other in peers[index]}
    assert len(reached) == count


def test_the_mesh_beats_pairs_alone_on_256_hosts_with_queues():
    runs = [simulate(seed) for seed in (0, 1)]
    for alone, meshed in runs:
        assert len(alone) == len(meshed) == 255
        assert all(error_ns <= bound_ns for error_ns, bound_ns in alone + meshed)
        assert 2 * median(error_ns for error_ns, _ in meshed) < median(error_ns for error_ns, _ in alone)
