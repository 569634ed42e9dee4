"""Measures TCP between nodes. The node that has the endpoint tells the others what to measure, round by round."""

import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import msgspec
from msgspec import Struct

from samestep._agent.health import network
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError
from samestep._protocol.health import HealthVerdict
from samestep._transport import addresses, frames
from samestep._transport.blocking import Connection, serve_in_threads

_SEND_S = 0.4
_TIMEOUT_S = 10.0
_TRIES = 3  # for a pair that looks slow: a busy CPU slows it for a moment, and a bad link always
_FAULTS = (OSError, frames.HandshakeRefused, msgspec.DecodeError)


class Arrival(Struct, tag=True):
    name: str
    address: Address  # where the node sends test data from
    nodes: int


class Fetch(Struct, tag=True):
    source: Address


class Rate(Struct, tag=True):
    gbit_s: float


class MeasuredLink(Struct, frozen=True):
    source: str
    target: str
    gbit_s: float


class Result(Struct, tag=True):
    links: tuple[MeasuredLink, ...] = ()
    verdicts: tuple[HealthVerdict, ...] = ()
    error: str = ""


def _send_until_closed(connection: Connection) -> None:
    block = bytes(1 << 20)
    connection.socket.settimeout(_TIMEOUT_S)
    while True:  # until the other end has had enough
        connection.socket.sendall(block)


def _measure(source: Address, secret: str) -> float:
    received = 0
    buffer = bytearray(1 << 20)
    with suppress(*_FAULTS), closing(Connection.open(source, secret, Rate, _TIMEOUT_S)) as connection:
        connection.socket.recv_into(buffer)
        began = time.monotonic()
        while (took_s := time.monotonic() - began) < _SEND_S:
            received += connection.socket.recv_into(buffer)
        return received * 8 / took_s / 1e9
    return 0.0


def join_sweep(name: str, nodes: int, endpoint: Address, listen_on: str, secret: str, timeout_s: float) -> Result:
    deadline = time.monotonic() + timeout_s
    where = addresses.name_address(endpoint)
    while True:
        try:
            leader = Connection.open(endpoint, secret, Fetch | Result, timeout_s + 10 * _TIMEOUT_S)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise SamestepError(f"no node answers at {where} ({error}); run the check on that host too") from None
            time.sleep(0.2)
    with closing(leader), addresses.bind(listen_on) as source:
        serve_in_threads(source, secret, Rate, _send_until_closed)
        try:
            leader.send(Arrival(name, (leader.socket.getsockname()[0], addresses.port_of(source)), nodes))
            while isinstance(order := leader.receive(), Fetch):
                # A loopback address can only be the leader's own.
                host = endpoint[0] if addresses.is_loopback(order.source[0]) else order.source[0]
                leader.send(Rate(_measure((host, order.source[1]), secret)))
        except _FAULTS as error:
            raise SamestepError(f"the node at {where} left the check ({error}); run it again on all nodes") from None
    assert isinstance(order, Result)
    if order.error:
        raise SamestepError(order.error)
    return order


def lead_sweep(listener: socket.socket, nodes: int, secret: str, timeout_s: float, least_gbit_s: float) -> None:
    members: list[tuple[Arrival, Connection]] = []
    arrived = threading.Semaphore(0)
    over = threading.Event()

    def admit(connection: Connection) -> None:
        members.append((connection.receive(), connection))
        arrived.release()
        over.wait()

    with ExitStack() as stack:
        stack.callback(over.set)
        serve_in_threads(stack.enter_context(listener), secret, Arrival | Rate, admit)
        deadline = time.monotonic() + timeout_s
        have_all_come = all(arrived.acquire(timeout=max(0.0, deadline - time.monotonic())) for _ in range(nodes))
        others = [arrival.name for arrival, _ in members if arrival.nodes != nodes]
        if not have_all_come:
            came = ", ".join(sorted(arrival.name for arrival, _ in members))
            result = Result(error=f"only {came} of {nodes} nodes came within {timeout_s:g} s; run the check on all")
        elif others:
            result = Result(error=f"node {others[0]} has another --nnodes than {nodes}; give every node the same")
        else:
            result = _sweep(sorted(members[:nodes], key=lambda member: member[0].name), least_gbit_s)
        for index, (_, connection) in enumerate(members):
            with suppress(OSError):
                connection.send(result if index < nodes else Result(error=f"{nodes} nodes were there before this one"))


def _sweep(members: Sequence[tuple[Arrival, Connection]], least_gbit_s: float) -> Result:
    given = [arrival.name for arrival, _ in members]
    names = [
        f"{arrival.name} ({arrival.address[0]})" if given.count(arrival.name) > 1 else arrival.name
        for arrival, _ in members
    ]
    gbit_s: dict[network.Pair, float] = {}

    def measure(pair: network.Pair) -> None:
        connection = members[pair[1]][1]
        connection.socket.settimeout(5 * _TIMEOUT_S)
        try:
            connection.send(Fetch(members[pair[0]][0].address))
            rate = connection.receive()
        except _FAULTS as error:
            raise SamestepError(f"node {names[pair[1]]} left the check ({error}); run it again on all nodes") from None
        gbit_s[pair] = max(gbit_s.get(pair, 0.0), rate.gbit_s)

    def run(rounds: list[list[network.Pair]]) -> None:
        for pairs in rounds:
            with ThreadPoolExecutor(len(pairs)) as pool:
                list(pool.map(measure, pairs))

    try:
        run([way for pairs in network.rounds(len(members)) for way in (pairs, [(b, a) for a, b in pairs])])
        for _ in range(_TRIES - 1):
            run(network.disjoint(network.find_slow(gbit_s, least_gbit_s)[0]))
    except SamestepError as error:
        return Result(error=str(error))
    links = tuple(MeasuredLink(names[a], names[b], round(rate, 4)) for (a, b), rate in sorted(gbit_s.items()))
    return Result(links, tuple(network.blame(names, gbit_s, least_gbit_s)))
