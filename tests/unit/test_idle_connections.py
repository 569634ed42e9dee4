"""Callers that connect to a port and say nothing, beside the job's members."""

import asyncio
import os
import resource
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from samestep._transport import addresses, frames, streams
from samestep._transport.acceptor import MOST_UNPROVED, accept_members
from samestep._transport.blocking import Connection, serve_in_threads
from tests.harness import wait_until

SECRET = "secret"
CALLERS = 3 * MOST_UNPROVED


@pytest.fixture(params=["threads", "asyncio"])
def address(request):
    """Of a server that sends each message back."""
    listener = addresses.bind(addresses.LOOPBACK)
    if request.param == "threads":
        serve_in_threads(listener, SECRET, str, lambda connection: connection.send(connection.receive()))
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)
        listener.close()
        return

    async def echo(stream):
        stream.send(await stream.receive())

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(streams.listen(listener, SECRET, str, echo))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield listener.getsockname()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    server.close()
    loop.close()


def is_served(address):
    with closing(Connection.open(address, SECRET, str)) as connection:
        connection.send("hello")
        return connection.receive() == "hello"


def count_open(callers):
    poller = select.poll()
    for caller in callers:
        poller.register(caller, select.POLLRDHUP)
    return len(callers) - len(poller.poll(0))


def test_a_member_gets_in_past_idle_callers_of_which_few_are_kept(address, monkeypatch, capfd):
    monkeypatch.setattr(frames, "HANDSHAKE_TIMEOUT_S", 100.0)  # so that only the bound can have closed them
    threads = threading.active_count()
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(CALLERS)]
        assert is_served(address)
        assert count_open(idle) <= MOST_UNPROVED
        assert threading.active_count() <= threads + 1
    assert capfd.readouterr().err == ""


def test_an_idle_caller_is_dropped_in_the_end(address, monkeypatch):
    monkeypatch.setattr(frames, "HANDSHAKE_TIMEOUT_S", 0.1)
    with socket.create_connection(address) as idle:
        wait_until(lambda: not count_open([idle]), "the server to close the connection")


def test_members_beyond_the_bound_wait_their_turn():
    with closing(addresses.bind(addresses.LOOPBACK)) as listener, ExitStack() as stack:
        own = frames.greeting(bytes(frames.NONCE_BYTES))
        callers = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(CALLERS)]
        for caller in callers:
            caller.sendall(own)

        def prove():
            for caller in callers:
                peer = caller.recv(frames.GREETING_BYTES, socket.MSG_WAITALL)
                caller.sendall(frames.proof(SECRET, False, own, peer) + b"first")

        stack.enter_context(ThreadPoolExecutor()).submit(prove)
        members = stack.enter_context(closing(accept_members(listener, SECRET)))
        for _ in callers:
            with next(members) as member:
                assert member.recv(5, socket.MSG_WAITALL) == b"first"


def test_a_port_serves_again_after_its_process_ran_out_of_descriptors(address, capfd, caplog):
    assert is_served(address)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.socket() as caller:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(OSError):
                os.dup(0)
            caller.connect(address)
            caller.settimeout(0.2)
            with pytest.raises(TimeoutError):
                caller.recv(1)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        connection = Connection.as_client(caller, SECRET, str)
        connection.send("hello")
        assert connection.receive() == "hello"
    assert capfd.readouterr().err == "" and not caplog.records


def test_shutting_the_listener_down_ends_the_wait():
    with closing(addresses.bind(addresses.LOOPBACK)) as listener, ThreadPoolExecutor() as pool:
        waiting = pool.submit(next, accept_members(listener, SECRET))
        listener.shutdown(socket.SHUT_RDWR)
        assert isinstance(waiting.exception(), OSError)
