"""The processes of one save or load. One leads, and each other node has a helper that does that node's part."""

import logging
import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from samestep._protocol.messages import Help, Load, Save
from samestep._snapshots.checkpoints import reading, writing
from samestep._snapshots.checkpoints.parts import (
    PartContext,
    PartMessage,
    PartOrder,
    PartResult,
    ReadPart,
    Survey,
    WritePart,
)
from samestep._snapshots.checkpoints.places import describe_error
from samestep._transport.blocking import Connection, keep_alive, serve_in_threads

_log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_TICK_S = 0.5


class _HelperHello(PartMessage):
    group: int


class _Moving(PartMessage):
    """The helper has made progress."""


class _CannotHelp(PartMessage):
    reason: str


def _send(connection: Connection, message: PartMessage) -> None:
    """The list of a node's chunks may be longer than a control message may be."""
    data = msgspec.msgpack.encode(message)
    connection.socket.sendall(_LENGTH.pack(len(data)) + data)


def _receive(connection: Connection, expected: Any) -> Any:
    return msgspec.msgpack.decode(connection.read(_LENGTH.unpack(connection.read(_LENGTH.size))[0]), type=expected)


def _do_part(context: PartContext, group: int, order: PartOrder) -> PartResult:
    match order:
        case Survey():
            return writing.survey(context, group, order.request)
        case WritePart():
            return writing.write_part(context, group, order)
        case ReadPart():
            return reading.read_part(context, group, order)


class Team:
    """The leader's side. It does a node's part itself, over the network, if that node's helper can't."""

    def __init__(self, context: PartContext, request: Save | Load, listener: socket.socket) -> None:
        self._context = context
        self._request = request
        self._helpers: dict[int, Connection] = {}
        self._has_come = {group: threading.Event() for group in range(len(request.store_addresses))}
        self._come_by = time.monotonic() + request.patience_s
        self._own_work = threading.Lock()  # one group at a time, which bounds the memory
        for group in request.own_groups:
            self._has_come[group].set()
        serve_in_threads(listener, context.secret, _HelperHello, self._greet)

    def _greet(self, connection: Connection) -> None:
        group = _receive(connection, _HelperHello).group
        connection.socket.settimeout(self._request.patience_s)
        self._helpers.setdefault(group, connection)
        self._has_come[group].set()
        threading.Event().wait()  # the connection stays open until this process ends

    def run(self, order_for: Callable[[int], PartOrder]) -> list[Any]:
        """Has every group's part done at once, and returns the results by group. The first error ends it."""
        pool = ThreadPoolExecutor(len(self._has_come))
        parts = [pool.submit(self._run_part, group, order_for(group)) for group in self._has_come]
        pool.shutdown(wait=False)
        for part in as_completed(parts):
            part.result()
        return [part.result() for part in parts]

    def dismiss(self) -> None:
        for connection in list(self._helpers.values()):
            connection.interrupt()

    def _run_part(self, group: int, order: PartOrder) -> PartResult:
        while not self._has_come[group].wait(_TICK_S) and time.monotonic() < self._come_by:
            self._context.tick()
        if group in self._helpers:
            answer = self._ask(group, order)
            if not isinstance(answer, _CannotHelp):
                return answer
            _log.info("the part of group %d is done from here: %s", group, answer.reason)
        with self._own_work:
            return _do_part(self._context, group, order)

    def _ask(self, group: int, order: PartOrder) -> PartResult | _CannotHelp:
        connection = self._helpers[group]
        try:
            _send(connection, order)
            while True:
                answer: PartResult | _CannotHelp | _Moving = _receive(connection, PartResult | _CannotHelp | _Moving)
                self._context.tick()
                if not isinstance(answer, _Moving):
                    return answer
        except TimeoutError:
            # It may yet wake up and write, so no one else can take over its part.
            host = self._request.store_addresses[group][0]
            raise TimeoutError(f"the node at {host} made no progress for {self._request.patience_s:g} s") from None
        except ConnectionError:
            return _CannotHelp("its process has ended")


def help_leader(context: PartContext, request: Help) -> None:
    """Follows the leader's orders. The process exits as soon as the leader is gone, even in the middle of one."""
    connection = Connection.open(request.leader, context.secret, _HelperHello)
    keep_alive(connection.socket, idle_s=30)
    _send(connection, _HelperHello(request.group))
    orders: queue.SimpleQueue[PartOrder] = queue.SimpleQueue()
    sending = threading.Lock()

    def listen() -> None:
        with suppress(OSError):
            while True:
                orders.put(_receive(connection, PartOrder))
        os._exit(0)

    def tell(message: PartMessage) -> None:
        with sending:
            _send(connection, message)

    threading.Thread(target=listen, daemon=True).start()
    context = replace(context, tick=at_most_now_and_then(lambda: tell(_Moving())))
    while True:
        order = orders.get()
        try:
            tell(_do_part(context, request.group, order))
        except Exception as error:
            tell(_CannotHelp(describe_error(error, context.places)))


def at_most_now_and_then(report: Callable[[], None]) -> Callable[[], None]:
    reported_at = float("-inf")

    def tick() -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _TICK_S:
            reported_at = time.monotonic()
            report()

    return tick
