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
_GRACE_S = 3.0  # an agent that ends kills its children before it closes this, which is no cause for a warning


def _bind(address: Address) -> socket.socket | None:
    try:
        return addresses.bind(*address)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        say(f"warning: the status page can't listen on {addresses.name_address(address)} ({cause}); training goes on")
        return None if address == ANY_PORT else _bind(ANY_PORT)


class StatusPort:
    def __init__(self, address: Address | None, run: RunDirectory) -> None:
        self._run, self.url = run, ""
        self._server: subprocess.Popen[bytes] | None = None
        self._socket = _bind(address) if address else None
        if self._socket:
            host, port = self._socket.getsockname()[:2]
            host = socket.gethostname() if host in ("0.0.0.0", "::") else host
            self.url = f"http://{addresses.name_address((host, port))}/"
            if address != ANY_PORT:
                say(f"the status page is at {self.url}")
            self._attending = asyncio.create_task(self._attend(self._socket))
            self._attending.add_done_callback(self._lock_up)

    async def _attend(self, listener: socket.socket) -> None:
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
                self._server = server = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                cause = await _last_words(server)
            except OSError as error:
                cause = str(error)
            await asyncio.sleep(_GRACE_S)
            if not has_warned:
                say(f"warning: the status page's server ended ({cause}); the next visitor starts it again")
            has_warned = True
            self._dismiss()
            _turn_away(listener)

    def _dismiss(self) -> None:
        if server := self._server:
            for pipe in filter(None, (server.stdin, server.stderr)):
                pipe.close()
            server.poll()
        self._server = None

    def _lock_up(self, _: object) -> None:
        """Only once the task no longer watches them may their numbers be used again."""
        self._dismiss()
        if self._socket:
            self._socket.close()

    def close(self) -> None:
        if self._socket:
            self._attending.cancel()


async def _readable(fd: int) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(fd)


async def _last_words(server: subprocess.Popen[bytes]) -> str:
    assert server.stderr
    words = b""
    while True:
        await _readable(server.stderr.fileno())
        if not (more := os.read(server.stderr.fileno(), 4096)):
            return words.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        words = words[-4096:] + more


def _turn_away(listener: socket.socket) -> None:
    """Or a visitor that no server can answer would have one started for ever."""
    listener.setblocking(False)
    with suppress(OSError):
        for _ in range(1000):
            listener.accept()[0].close()
