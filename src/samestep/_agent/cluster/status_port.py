"""Holds the page's port for the coordinator, and starts a process to serve it when the first visitor comes.

So a job that no one looks at pays nothing, and no visitor can hold up the agent's event loop.
"""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import suppress

from samestep._coordinator.recording import say
from samestep._protocol.cluster import Address
from samestep._rundir.run_directory import RunDirectory
from samestep._transport import addresses

ANY_PORT: Address = (addresses.LOOPBACK, 0)
_GRACE_S = 3.0  # a server that is killed along with its job is no cause for a warning
_LAST_PAGE_S = 5.0  # how long an ending agent waits for the server to tell the pages that are open


def _bind(address: Address) -> socket.socket | None:
    try:
        return addresses.bind(*address)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        say(f"warning: the status page can't listen on {addresses.name_address(address)} ({cause}); training goes on")
        return None if address == ANY_PORT else _bind(ANY_PORT)


class StatusPort:
    def __init__(self, address: Address | None, run: RunDirectory) -> None:
        self._run = run
        self.url = ""
        self._server: subprocess.Popen[bytes] | None = None
        self._socket = _bind(address) if address else None
        if self._socket:
            host, port = self._socket.getsockname()[:2]
            host = socket.gethostname() if host in ("0.0.0.0", "::") else host
            self.url = f"http://{addresses.name_address((host, port))}/"
            self._serving = asyncio.create_task(self._serve_on_demand(self._socket))
            self._serving.add_done_callback(self._close_descriptors)

    async def _serve_on_demand(self, listener: socket.socket) -> None:
        command = [
            sys.executable,
            "-P",
            "-m",
            "samestep._tools.status_server",
            str(listener.fileno()),
            str(self._run.path),
        ]
        has_warned = False
        while True:
            await _readable(listener.fileno())
            try:
                # It ends when its input does, so it can't outlive this process.
                self._server = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                cause = await _last_error_line(self._server)
            except OSError as error:
                cause = str(error)
            await asyncio.sleep(_GRACE_S)
            if not has_warned:
                say(f"warning: the status page's server ended ({cause}); the next visitor starts it again")
            has_warned = True
            self._stop_server()
            _drop_waiting_connections(listener)

    def _stop_server(self) -> None:
        if self._server:
            for pipe in filter(None, (self._server.stdin, self._server.stderr)):
                pipe.close()
            self._server.poll()
        self._server = None

    def _close_descriptors(self, _: object) -> None:
        """Runs after the task has ended, because a descriptor that it watches must not be closed and reused."""
        self._stop_server()
        if self._socket:
            self._socket.close()

    def close(self) -> None:
        if self._socket:
            self._serving.cancel()

    def announce(self) -> None:
        if self.url:
            say(f"the status page is at {self.url}")

    async def close_and_wait(self) -> None:
        """An agent kills its children as it ends. Before that, the server sends each open page how the job ended."""
        server = self._server
        self.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_PAGE_S):
                while server and server.poll() is None:
                    await asyncio.sleep(0.02)


async def _readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    loop.add_reader(fd, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(fd)


async def _last_error_line(server: subprocess.Popen[bytes]) -> str:
    assert server.stderr
    tail = b""
    while True:
        await _readable(server.stderr.fileno())
        more = os.read(server.stderr.fileno(), 4096)
        if not more:
            return tail.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        tail = tail[-4096:] + more


def _drop_waiting_connections(listener: socket.socket) -> None:
    """Otherwise a visitor that no server can answer would start one server after another."""
    listener.setblocking(False)
    with suppress(OSError):
        for _ in range(1000):
            listener.accept()[0].close()
