"""Two probers with real kernel stamps, and a relay between them that mistreats their packets."""

import random
import socket
import struct
import time
from contextlib import ExitStack, closing, suppress

import pytest

from samestep._clock import nic, stamping
from samestep._clock.nic import NicClock
from samestep._clock.packets import PACKET_BYTES
from samestep._clock.prober import Prober, ProbeTiming
from samestep._clock.stamping import StampedSocket
from samestep._clock.survey import survey
from samestep._clock.wall import SystemClock
from tests.clock import truth
from tests.harness import wait_until

HOST = "127.0.0.1"
TEMPO = ProbeTiming(0.005, 0.1, window_s=30)


class Bench:
    def __init__(self, stack, secrets=("one", "one")):
        self.skews = truth.draw_skews("ab")
        self.sockets = {}
        self.probers = {}
        self.relays = {name: stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for name in "ab"}
        self.meddle = lambda target, packet: [(target, packet)]
        self.seen = []
        for relay in self.relays.values():
            relay.bind((HOST, 0))
            relay.setblocking(False)
        for name, secret in zip("ab", secrets, strict=True):
            self.sockets[name] = stack.enter_context(closing(StampedSocket(HOST, 0)))
            self.start(name, secret)

    def start(self, name, secret="one"):
        other = "b" if name == "a" else "a"
        self.probers[name] = Prober(name, self.sockets[name], secret, SystemClock(self.skews[name]), TEMPO)
        self.probers[name].meet({other: self.relays[other].getsockname()})

    def turn(self):
        for prober in self.probers.values():
            prober.tick()
            for name, relay in self.relays.items():
                with suppress(BlockingIOError):
                    while packet := relay.recv(512):
                        self.seen.append((name, packet))
                        for target, passed in self.meddle(name, packet):
                            relay.sendto(passed, (HOST, self.sockets[target].port))

    def read(self):
        """b's offset, if it is known. It is never outside its bound."""
        probe_report = {name: prober.probe_report() for name, prober in self.probers.items()}
        reading = survey(probe_report, "a", probe_report["a"].now_ns, is_mesh=True)
        assert all(error_ns <= bound_ns for error_ns, bound_ns in truth.errors(reading, self.skews))
        return reading.lines["b"]

    def settle(self, drift_shifts=1):
        for _ in range(drift_shifts):
            wait_until(lambda: self.turn() or self.read(), "an estimate", every_s=TEMPO.probe_s)
            time.sleep(TEMPO.probe_s)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_lost_repeated_late_and_foreign_packets_never_give_a_wrong_time(stack):
    bench = Bench(stack)
    chance = random.Random(0)
    late = []

    def meddle(target, packet):
        flipped = bytearray(packet)
        flipped[chance.randrange(len(packet))] ^= 1 << chance.randrange(8)
        junk = [bytes(flipped), packet[:-1], packet + b"x", b"", chance.randbytes(PACKET_BYTES), bytes(2000)]
        passed = [(target, chance.choice(junk)), chance.choice(bench.seen), ("b" if target == "a" else "a", packet)]
        fate = chance.choice(["lost", "late", "repeated", "passed", "passed", "passed"])
        late.extend([(target, packet)] * (fate == "late"))
        passed += [late.pop(chance.randrange(len(late)))] if len(late) > 5 else []
        return passed + [(target, packet)] * {"repeated": 3, "passed": 1}.get(fate, 0)

    bench.meddle = meddle
    bench.settle(drift_shifts=150)
    assert all(prober.foreign_packets > 50 for prober in bench.probers.values())


@pytest.mark.parametrize(("name", "step_ns"), [("a", 3600 * 10**9), ("b", -(10**9)), ("a", -20_000), ("b", 20_000)])
def test_a_stepped_clock_has_no_offset_until_it_is_measured_anew(name, step_ns, stack):
    bench = Bench(stack)
    bench.settle(drift_shifts=10)
    bench.skews[name].offset_ns += step_ns  # with packets on their way, and stamps unread
    assert bench.read() is None
    recorded = list(bench.seen)
    bench.meddle = lambda target, packet: [(target, packet), *([recorded.pop()] if recorded else [])]
    bench.settle(drift_shifts=30)


def test_a_peer_that_starts_again_with_another_clock_is_measured_anew(stack):
    bench = Bench(stack)
    bench.settle(drift_shifts=10)
    bench.skews["b"] = truth.draw_skews("ab", seed=1)["b"]
    bench.start("b")
    assert bench.read() is None
    bench.settle(drift_shifts=10)


def test_silence_widens_the_bound(stack):
    bench = Bench(stack)
    bench.settle(drift_shifts=10)
    bench.meddle = lambda target, packet: []
    bench.settle(drift_shifts=2)  # for what was on its way
    before = bench.read()
    bench.settle(drift_shifts=10)
    assert bench.read().bound_ns > before.bound_ns


def test_a_peer_with_another_secret_is_never_believed(stack):
    bench = Bench(stack, secrets=("one", "another"))
    wait_until(lambda: bench.turn() or min(p.foreign_packets for p in bench.probers.values()) >= 10, "five pairs")
    assert bench.read() is None


def test_a_driver_that_stamps_no_departure_only_widens_the_bound(stack):
    bench = Bench(stack)
    for one in bench.sockets.values():
        one._socket.setsockopt(socket.SOL_SOCKET, stamping._SO_TIMESTAMPING, stamping._SOFTWARE & ~2)
    bench.settle(drift_shifts=10)


class Adapter:
    """A stand-in for hardware: a clock of its own, and a stamp from it beside each of the kernel's."""

    WIRE_NS = 100  # from the kernel's stamp to the adapter's

    def __init__(self, native, seed):
        self._native = native
        self.clock = truth.draw_skews("ab", seed, most_s=37)["a"]

    def __getattr__(self, name):
        return getattr(self._native, name)

    def recvmsg(self, size, note_size, flags):
        data, notes, *rest = self._native.recvmsg(size, note_size, flags)
        for level, kind, body in list(notes):
            if (level, kind) == (socket.SOL_SOCKET, stamping._SO_TIMESTAMPING):
                seconds, nanoseconds = struct.unpack_from("2l", body)
                own_ns = self.clock.apply(seconds * 10**9 + nanoseconds + (self.WIRE_NS if flags else -10_000))
                notes = [(level, kind, body[:32] + struct.pack("2l", *divmod(own_ns, 10**9)))]
        return data, notes, *rest


def test_an_adapters_stamps_are_turned_into_system_time(stack):
    bench = Bench(stack)
    for seed, one in enumerate(bench.sockets.values()):
        adapter = one._socket = Adapter(one._socket, seed)
        one.use(NicClock(lambda clock=adapter.clock: clock.apply(time.time_ns())))
    bench.meddle = lambda target, packet: time.sleep(0.0001) or [(target, packet)]  # longer than the adapter gains
    wait_until(lambda: bench.settle() or all(one.has_nic_stamps for one in bench.sockets.values()), "its stamps")
    bench.settle(drift_shifts=20)


def test_an_adapters_clock_is_only_trusted_between_two_readings_with_no_step():
    clock = truth.draw_skews("ab")["a"]
    adapter = NicClock(lambda: clock.apply(time.time_ns()))
    adapter.compare()
    real_ns = time.time_ns()
    stamp_ns = clock.apply(real_ns)
    assert adapter.span(stamp_ns) is None
    adapter.compare()
    earliest_ns, latest_ns = adapter.span(stamp_ns)
    assert earliest_ns <= real_ns <= latest_ns
    stamp_ns = clock.apply(time.time_ns())
    clock.offset_ns += 37 * 10**9
    adapter.compare()
    assert adapter.span(stamp_ns) is None
    assert nic.find(HOST) is None
