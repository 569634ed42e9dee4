"""A sender that never waits for the network, over real sockets."""

import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from samestep._snapshots.backups import wire
from samestep._snapshots.backups.sending import Sender
from samestep._snapshots.store import SnapshotStore
from samestep._transport import addresses, frames
from samestep._transport.blocking import serve_in_threads
from samestep._transport.outbox import Outbox

SECRET = "secret"
PIECE_BYTES = 64 << 10


@pytest.fixture
def peer():
    """Its address, and a function that returns its end of the next connection. It reads nothing by itself."""
    listener = addresses.bind(addresses.LOOPBACK)
    connections = queue.SimpleQueue()
    is_over = threading.Event()

    def hold(connection):
        connections.put(connection)
        is_over.wait()

    serve_in_threads(listener, SECRET, wire.AnyRequest | str, hold)
    yield listener.getsockname(), connections.get
    is_over.set()


def open_outbox(address, secret=SECRET):
    return Outbox(address, secret, str, frames.encode("first"))


def test_what_a_full_socket_refuses_follows_in_order(peer):
    address, accept = peer
    outbox = open_outbox(address)
    outbox.send(frames.encode("perhaps before it has connected"))
    connection = accept()
    assert [connection.receive(), connection.receive()] == ["first", "perhaps before it has connected"]
    for _ in range(3):
        large = os.urandom(32 << 20)
        outbox.send(large)
        later = b""
        for start in range(0, len(large), PIECE_BYTES):  # each read makes room, which no later message may take
            assert connection.read(PIECE_BYTES) == large[start : start + PIECE_BYTES]
            later += (small := os.urandom(100))
            outbox.send(small)
        assert connection.read(len(later)) == later
    connection.send("answer")
    assert (outbox.receive(), outbox.error) == ("answer", "")
    outbox.end("done")


def test_its_end_wakes_a_wait_for_a_peer_that_reads_nothing_and_closes_the_socket(peer):
    address, accept = peer
    outbox = open_outbox(address)
    outbox.send(bytes(32 << 20))
    connection = accept()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(outbox.receive)
        assert connection.receive() == "first"
        outbox.end("aborted")
        assert answer.result() is None
    outbox.send(b"ignored")
    with pytest.raises(ConnectionError):
        connection.read(32 << 20)


def test_a_failure_names_the_peer_and_the_cause(peer):
    address, accept = peer
    refused = open_outbox(address, "guess")
    assert refused.receive() is None
    assert f":{address[1]} failed: the peer has another secret" in refused.error
    cut = open_outbox(address)
    accept().interrupt()
    assert cut.receive() is None
    assert f":{address[1]} failed" in cut.error


def test_the_answer_to_an_interrupted_flush_does_not_count_for_the_next(peer):
    address, accept = peer
    sender = Sender(SnapshotStore.create(0), 0, [address], SECRET, generation=1)
    connection = accept()

    def interrupt_the_flush():
        assert [connection.receive(), connection.receive()] == [wire.Open(1), wire.Sync()]
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        connection.send(wire.Answer())

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt_the_flush)
            sender.flush()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not sender.flush()
