"""The job's TCPStore, in a process of its own: no rank takes it down, and the agent need not import torch."""

import asyncio
import os
import signal
import sys

from samestep._agent.children import Children, signal_group
from samestep._protocol.errors import SamestepError
from samestep._transport import addresses

_SERVER = """
import gc, os, resource, signal, sys, warnings
gc.disable()
# torch's store keeps every connection, so idle ones must not use up the usual 1,024 descriptors.
resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
warnings.simplefilter("ignore")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
from torch.distributed import TCPStore
store = TCPStore(sys.argv[1], int(sys.argv[2]), is_master=True, wait_for_workers=False, master_listen_fd=os.dup(0))
signal.pause()
"""
_MOST_RESTARTS = 10


class Store:
    """The agent keeps the listening socket, so the port stays the same when the server is started again."""

    def __init__(self, children: Children, address: str, port: int) -> None:
        self._children = children
        self._restarts = 0
        try:
            # Early clients wait in its backlog.
            self._socket = addresses.bind(address and addresses.resolve(address), port)
        except OSError as error:
            raise SamestepError(
                f"can't listen on {address}:{port} ({error.strerror}); choose another --master-addr or --master-port"
            ) from None
        self.port = addresses.port_of(self._socket)
        self._pid: int | None = None
        self._is_wanted = False

    def start(self) -> None:
        if not self._is_wanted:
            self._is_wanted = True
            self._restarts = 0
            if self._pid is None:  # else it is still ending, and is started again when it has
                self._start()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-c", _SERVER, self._socket.getsockname()[0], str(self.port)]
        # The server looks up each client's name, for a log line, and all others wait while it does.
        variables = os.environ | {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        self._pid = self._children.start(command, variables, self._on_exit, stdin_fd=self._socket.fileno())

    def _on_exit(self, _status: int) -> None:
        self._pid = None
        self._restarts += 1
        if not self._is_wanted:
            return
        if self._restarts <= _MOST_RESTARTS:
            self._start()
        else:
            self._socket.close()  # so that clients fail instead of waiting

    def stop(self) -> None:
        self._is_wanted = False
        if self._pid:
            signal_group(self._pid, signal.SIGKILL)

    async def wipe(self) -> None:
        """Ends the process that has the keys. It can be started again meanwhile."""
        old = self._pid
        self.stop()
        while old is not None and self._pid == old:
            await asyncio.sleep(0.01)
