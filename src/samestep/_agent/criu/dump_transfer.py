"""Carries a dump from the old sandbox to the new one."""

import socket
from contextlib import closing

import msgspec

from samestep._agent.criu.criu import IMAGES, clear_images
from samestep._agent.criu.shared_memory import Files
from samestep._protocol.cluster import Address
from samestep._protocol.errors import SamestepError
from samestep._transport.acceptor import accept_members
from samestep._transport.blocking import Connection

_DIAL_S = 10.0
_SILENCE_S = 60.0
_CHUNK_BYTES = 1 << 20


class DumpManifest(msgspec.Struct):
    """What a restore needs besides CRIU's image files."""

    pid: int
    pipes: list[int]  # their inodes
    cuda_pids: list[int]
    gpus: list[str]
    shared_memory: Files
    sizes: dict[str, int] = {}  # of the files that follow


class DumpSender:
    """The sending end. Another thread can cancel it."""

    def __init__(self, address: Address, secret: str) -> None:
        self._address = address
        self._secret = secret
        self._connection: Connection | None = None
        self.is_cancelled = False

    def send(self, manifest: DumpManifest) -> None:
        sizes = {path.name: path.stat().st_size for path in IMAGES.iterdir()}
        with closing(Connection.open(self._address, self._secret, None, _DIAL_S)) as self._connection:
            if self.is_cancelled:
                raise SamestepError("the move was called off")
            self._connection.socket.settimeout(_SILENCE_S)
            self._connection.send(msgspec.structs.replace(manifest, sizes=sizes))
            for name in sizes:
                with (IMAGES / name).open("rb") as file:
                    self._connection.socket.sendfile(file)
                (IMAGES / name).unlink()

    def cancel(self) -> None:
        """The job must not wait for a spare that has gone silent."""
        self.is_cancelled = True
        if self._connection:
            self._connection.interrupt()


def accept(listener: socket.socket, secret: str) -> Connection:
    with listener, closing(accept_members(listener, secret)) as members:
        return Connection(next(members), DumpManifest)


def receive(connection: Connection) -> DumpManifest:
    clear_images()
    with closing(connection):
        connection.socket.settimeout(_SILENCE_S)
        manifest: DumpManifest = connection.receive()
        chunk = memoryview(bytearray(_CHUNK_BYTES))
        for name, size in manifest.sizes.items():
            if "/" in name:
                raise SamestepError(f"the dump names a file outside its folder, {name!r}")
            with (IMAGES / name).open("xb") as file:
                for at in range(0, size, _CHUNK_BYTES):
                    connection.read_into(chunk[: size - at])
                    file.write(chunk[: size - at])
    return manifest
