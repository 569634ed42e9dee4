"""The pause after a kill and in a move: against the peers', the size of the state and the ranks, and by stage."""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks import incidents, stages
from benchmarks.arms import Arm, Failure, take_turns
from benchmarks.figures import print_table, spread
from benchmarks.models import Gpt, Llama4, add_gpt_options, sized_gpt
from benchmarks.titan import launch

TURN_STEPS = 12


def run(out, names, model, kills, moves=0, turn_steps=TURN_STEPS):
    """One failure in each turn after the first."""
    failures = [
        Failure(turn * turn_steps + 2, turn % model.ranks, turn > kills, 0.4) for turn in range(1, kills + moves + 1)
    ]
    steps = (len(failures) + 1) * turn_steps
    arms = [Arm(name, out / name, model, steps, turn_steps, failures, save_every=turn_steps) for name in names]
    take_turns(arms)
    return arms


def column(costs, key, planned=False):
    return [cost[key] for cost in costs if cost["planned"] == planned]


def phases(costs):
    return ", ".join(f"{median(column(costs, phase)):.2f}" for phase in incidents.PHASES)


def against_peers(out, options):
    peer_names = ["Restart"] if options.no_torchft else ["Restart", "TorchFT"]
    cases = {"eager": []} if options.eager else {"eager": [], "compiled": ["--compile"]}

    def row(name, arguments):
        arms = run(out / name, ["samestep", *map(str.lower, peer_names)], sized_gpt(options, arguments), options.rounds)
        ours, *peers = map(incidents.measure, arms)
        cells = [name, spread(column(ours, "pause"), 2), phases(ours)]
        for costs in peers:
            cells.append(f"{spread(column(costs, 'pause'), 1)}; {median(column(costs, 'imports')):.1f}")
            cells.append(spread(incidents.pause_ratios(ours, costs)))
            cells.append(spread(incidents.pause_ratios(ours, costs, without_python=True), 2))
        return cells

    heads = ["", "samestep, s", ", ".join(incidents.PHASES).capitalize()]
    for peer in peer_names:
        heads += [f"{peer}, s; of it Python starting", "Ours over it", "The same, with Python's start left out"]
    print_table(heads, (row(*case) for case in cases.items()))


def _send(port, data):
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.recv(1)
        sock.sendall(data)


def bare_bytes_per_s(count):
    """From one process's memory into another's, with no checksum."""
    data = b"1" * count
    target = memoryview(bytearray(count))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = multiprocessing.get_context("fork").Process(target=_send, args=(listener.getsockname()[1], data))
        sender.start()
        target[:] = data  # the fork has made its pages shared
        with listener.accept()[0] as sock:
            started = time.monotonic()
            sock.sendall(b"!")
            while len(target):
                target = target[sock.recv_into(target, 0, socket.MSG_WAITALL) :]
            took_s = time.monotonic() - started
    sender.join()
    return count / took_s


def against_size(out, options):
    def row(megabytes):
        model = Gpt(2, ["--batch", 32, "--frozen-mb", megabytes - 10])  # the model and its optimizer have 10
        (arm,) = run(out / str(megabytes), ["samestep"], model, options.rounds, moves=1, turn_steps=2 * TURN_STEPS)
        costs = incidents.measure(arm)
        rates = [record["copy_bytes_per_s"] for record in column(costs, "record")]
        bare = [bare_bytes_per_s(cost["record"]["copied_bytes"]) for cost in costs]
        return [
            f"{costs[0]['record']['copied_bytes'] / 1e6:,.0f} MB",
            spread(column(costs, "pause"), 2),
            phases(costs),
            f"{column(costs, 'pause', planned=True)[0]:.2f}; {arm.step_s():.2f}",
            f"{median(rates) / 1e9:.1f}; {spread([rate / 1e9 for rate in bare], 1)}",
            spread([rate / median(bare) for rate in rates], 2),
        ]

    heads = ["State a rank", "Kill, s", ", ".join(incidents.PHASES).capitalize(), "Move, s; a step"]
    print_table([*heads, "Copy, GB/s; a bare socket", "Over the socket's"], map(row, (10, 100, 500, 2000)))


def against_ranks(out, options):
    def row(ranks):
        (arm,) = run(out / str(ranks), ["samestep"], Gpt(ranks, ["--batch", 4]), options.rounds)
        costs = incidents.measure(arm)
        return [ranks, spread(column(costs, "pause"), 2), phases(costs), f"{arm.step_s():.2f}"]

    print_table(["Ranks", "Kill, s", ", ".join(incidents.PHASES).capitalize(), "A step, s"], map(row, (4, 8, 16)))


def by_stage(out, options):
    def row(name, model):
        with patch.dict(os.environ, STAGES="1"):
            (arm,) = run(out / name, ["samestep"], model, options.rounds)
        times = stages.read_ms(arm.out)
        cells = [f"{median(each[stage] for each in times):.0f}" for stage in stages.STAGES]
        return [name, *cells, spread([sum(each.values()) for each in times], 0)]

    models = {"eager": sized_gpt(options, [])}
    if not options.eager:
        models["compiled"] = sized_gpt(options, ["--compile"])
        models["titan"] = Llama4(launch.write_assets(out / "assets"), options.ranks)
    heads = ["A replacement's CPU, ms", *map(str.capitalize, stages.STAGES), "All"]
    print_table(heads, (row(*case) for case in models.items()))


def main():
    tables = {"peers": against_peers, "size": against_size, "ranks": against_ranks, "stages": by_stage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=f"any of {', '.join(tables)}")
    parser.add_argument("--rounds", type=int, default=3)
    peers = parser.add_argument_group("for the tables of peers and of stages")
    peers.add_argument("--eager", action="store_true", help="leave out all but the eager GPT")
    add_gpt_options(peers)
    options = parser.parse_args()
    for name in options.tables:
        with tempfile.TemporaryDirectory() as scratch:
            tables[name](Path(scratch), options)
            print()


if __name__ == "__main__":
    main()
