"""`samestep clock`, with no job."""

import itertools
import json
import os
import subprocess

import pytest

from samestep._cli import clock
from samestep._protocol.errors import SamestepError, UsageError
from tests.clock import truth
from tests.harness import PATIENCE_S, ROOT, SAMESTEP
from tests.hosts import Network


def start(network, host, peers, skew, *flags, listen=None, token="secret"):
    given = ["--listen", listen or network.endpoint(host, 7400), "--peers", ",".join(peers), "--for", "8", *flags]
    environment = os.environ | truth.variables(skew) | {"SAMESTEP_TOKEN": token}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*network.inside(host), *SAMESTEP, "clock", *given], env=environment, text=True, **pipes)


def assert_true_within_bounds(shown, skews):
    reference = skews[shown["reference"]]
    for peer, skew in skews.items():
        assert (
            abs(shown["offsets_ns"][peer] - truth.true_offset(skew, reference, shown["time_ns"]))
            <= shown["bounds_ns"][peer]
        )
        assert (
            abs(shown["drifts_ppm"][peer] - 1e6 * truth.true_drift(skew, reference)) <= shown["drift_bounds_ppm"][peer]
        )


def test_eight_hosts_with_cross_traffic_all_show_the_truth_within_their_bounds():
    with Network("abcdefgh") as network:
        peers = [network.endpoint(host, 7400) for host in network.hosts]
        skews = truth.draw_skews(peers)
        for host in network.hosts:
            network.throttle(host, 20)
        with truth.cross_traffic(network, list(itertools.permutations(network.hosts, 2)), mbit_s=1):
            runs = [
                start(network, host, peers, skews[peer], "--json")
                for host, peer in zip(network.hosts, peers, strict=True)
            ]
            outputs = [run.communicate(timeout=PATIENCE_S) for run in runs]
    for run, (out, error) in zip(runs, outputs, strict=True):
        assert (run.returncode, error) == (0, "")
        shown = json.loads(out)
        assert list(shown["offsets_ns"]) == peers and shown["offsets_ns"][peers[0]] == 0 and shown["mesh"]
        assert_true_within_bounds(shown, skews)
        assert all(delay["median_ns"] <= delay["most_ns"] for delay in shown["one_way_delays"])
        ways = {(delay["source"], delay["target"]) for delay in shown["one_way_delays"]}
        assert {source for source, _ in ways} == {target for _, target in ways} == set(peers)


def test_a_chosen_reference_pairs_alone_a_silent_peer_and_one_with_another_secret():
    with Network("abcde", ipv6=True) as network:
        a, b, c, silent, stranger = peers = [network.endpoint(host, 7400) for host in network.hosts]
        skews = truth.draw_skews([a, b, c])
        flags = ["--reference", b, "--no-mesh"]
        runs = [
            start(network, "a", peers, skews[a], *flags, "--json", listen="[::]:7400"),
            start(network, "b", peers, skews[b], *flags, "--json"),
            start(network, "c", peers, skews[c], *flags),
            start(network, "e", peers, skews[c], *flags, "--json", token=""),
        ]
        outputs = [run.communicate(timeout=PATIENCE_S) for run in runs]
    assert [run.returncode for run in runs] == [0, 0, 0, 1]
    for out, error in outputs[:2]:
        shown = json.loads(out)
        assert_true_within_bounds(shown, skews)
        assert (shown["reference"], shown["mesh"]) == (b, False)
        assert [shown[field][peer] for field in ("offsets_ns", "bounds_ns") for peer in (silent, stranger)] == [
            None
        ] * 4
        assert f"no offset for {silent}, {stranger} (" in error and "another secret" in error
    assert f"clocks against {b}, from pairs alone" in outputs[2][0] and outputs[2][0].count("not known") == 2
    assert set(json.loads(outputs[3][0])["offsets_ns"].values()) == {None}
    assert "no SAMESTEP_TOKEN" in outputs[3][1] and f"no answer from {b}" in outputs[3][1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--listen 127.0.0.1:7400", "go together"),
        ("--for 3", "go with --listen"),
        ("run --listen 127.0.0.1:1 --peers 127.0.0.1:1,127.0.0.1:2", "not both"),
        ("--listen 127.0.0.1 --peers 127.0.0.1:1,127.0.0.1:2", "give HOST:PORT"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1,127.0.0.1:70000", "give HOST:PORT"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1,,127.0.0.1:2", "give HOST:PORT"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1,localhost:1", "twice"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1", "two nodes or more"),
        ("--listen 127.0.0.1:3 --peers 127.0.0.1:1,127.0.0.1:2", "must be one of --peers"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1,127.0.0.1:2 --reference x", "choose one of"),
        ("--listen 127.0.0.1:1 --peers 127.0.0.1:1,127.0.0.1:2 --for 0", "above zero"),
    ],
)
def test_a_wrong_command_line_is_named(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        clock.main(arguments.split())


def test_an_old_run_has_no_clocks_but_a_timeline(tmp_path):
    run = str(ROOT / "tests" / "samples" / "run-1")
    with pytest.raises(SamestepError, match="no job is running"):
        clock.main([run])
    with pytest.raises(SamestepError, match="can't export"):
        clock.main([run, "--perfetto", str(tmp_path)])
    assert clock.main([run, "--perfetto", str(tmp_path / "trace.json")]) == 0
    marks = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"started", "progress", "ended"} <= {mark["name"] for mark in marks}
