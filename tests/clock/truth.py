"""Test hosts whose clocks are off by known amounts, and traffic that fills their queues."""

import random
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction

from samestep._clock.wall import SKEW_VARIABLE, Skew

SINK_PORT = 9


def draw_skews(names, seed=0, most_s=3):
    chance = random.Random(seed)
    since_ns = time.time_ns()
    drifts_ppm = [30, -30, *(chance.uniform(-30, 30) for _ in names[2:])]
    return {
        name: Skew(round(chance.uniform(-most_s, most_s) * 1e9), round(ppm, 3) / 1e6, since_ns)
        for name, ppm in zip(names, drifts_ppm, strict=True)
    }


def variables(skew):
    return {SKEW_VARIABLE: f"{skew.offset_ns},{skew.drift * 1e6!r},{skew.since_ns}"}


def real_time(skew, shown_ns):
    return skew.since_ns + round((shown_ns - skew.offset_ns - skew.since_ns) / (1 + Fraction(skew.drift)))


def true_offset(skew, reference, time_ns):
    """When the reference shows that time."""
    return skew.apply(real_time(reference, time_ns)) - time_ns


def true_drift(skew, reference):
    return (1 + skew.drift) / (1 + reference.drift) - 1


def errors(reading, skews):
    """The error and the stated bound of each offset that is known."""
    reference = skews[reading.reference]
    return [
        (abs(line.offset_ns - true_offset(skews[name], reference, reading.time_ns)), line.bound_ns)
        for name, line in reading.lines.items()
        if line and name != reading.reference
    ]


@contextmanager
def cross_traffic(network, flows, mbit_s, burst=32):
    """Bursts of full-size datagrams at random times, for each (source, target). `mbit_s` is each flow's mean."""
    chance = random.Random(1)
    stop = threading.Event()
    packet = bytes(1400)
    bursts_per_s = len(flows) * mbit_s * 1e6 / 8 / len(packet) / burst

    def pour():
        due = time.monotonic()
        while not stop.wait(due - time.monotonic()):
            source, target = chance.choice(flows)
            with suppress(BlockingIOError):
                for _ in range(burst):
                    sockets[source].sendto(packet, (network.address(target), SINK_PORT))
            due = max(due, time.monotonic() - 0.1) + chance.expovariate(bursts_per_s)

    with ExitStack() as stack:
        sockets = {host: stack.enter_context(network.udp_socket(host)) for host in network.hosts}
        for host, sock in sockets.items():
            sock.bind((network.address(host), SINK_PORT))  # never read: the kernel drops what doesn't fit
            sock.setblocking(False)
        thread = threading.Thread(target=pour)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        yield
