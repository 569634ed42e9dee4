"""A UDP socket whose packets are stamped by the kernel, and by the adapter where it can."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from samestep._clock.nic import NicClock
from samestep._clock.packets import PACKET_BYTES
from samestep._protocol.cluster import Address
from samestep._transport import addresses

_SO_TIMESTAMPING = 37
_SOFTWARE = 1 << 1 | 1 << 3 | 1 << 4  # SOF_TIMESTAMPING_TX_SOFTWARE, RX_SOFTWARE and SOFTWARE
_HARDWARE = 1 << 0 | 1 << 2 | 1 << 6 | 1 << 14  # TX_HARDWARE, RX_HARDWARE, RAW_HARDWARE and OPT_TX_SWHW
_STAMPS = struct.Struct("6l")  # three timespecs: the kernel's, an unused one, the adapter's
_ERROR_QUEUE = int(socket.MSG_ERRQUEUE)
_MOST_IN_A_READ = 512  # a flood of foreign packets must not hold up the agent
_BUFFER_BYTES = 1 << 20
NIC_LAG_NS = 1_000_000  # an adapter's stamp that is further than this from the kernel's is of another clock


class StampedSocket:
    """A non-blocking socket. Nothing needs to wait on it, because the stamps are right however late they are read."""

    def __init__(self, host: str, port: int) -> None:
        is_dual = host == addresses.EVERYWHERE and socket.has_dualstack_ipv6()
        self._socket = socket.socket(socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
        self._is_ipv6 = self._socket.family == socket.AF_INET6
        self._nic: NicClock | None = None
        self.has_nic_stamps = False
        try:
            if self._is_ipv6:
                self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _SOFTWARE)
            self._socket.setblocking(False)
            self._socket.bind((host, port))
        except OSError:
            self._socket.close()
            raise
        self.port = addresses.port_of(self._socket)

    def close(self) -> None:
        self._socket.close()

    def use(self, nic: NicClock | None) -> None:
        with suppress(OSError):
            if nic and not self._nic:
                self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, _SOFTWARE | _HARDWARE)
                self._nic = nic

    def send(self, packet: bytes, address: Address) -> None:
        try:  # noqa: SIM105 (`suppress` would lengthen the gap within a pair)
            self._socket.sendto(
                packet, (f"::ffff:{address[0]}", address[1]) if self._is_ipv6 and ":" not in address[0] else address
            )
        except OSError:
            pass  # as if it were lost

    def departures(self) -> Iterator[tuple[bytes, int, bool]]:
        """Our own packets, each with a real time at which it had not left yet, and whether that is the adapter's."""
        for data, kernel_ns, span in self._read(_ERROR_QUEUE):
            if span:
                yield data[-PACKET_BYTES:], span[0], True
            elif kernel_ns:
                yield data[-PACKET_BYTES:], kernel_ns, False

    def arrivals(self) -> Iterator[tuple[bytes, int]]:
        """Each with a real time by which it had come. The kernel leaves the first few packets without one."""
        for data, kernel_ns, span in self._read(0):
            if span and kernel_ns - NIC_LAG_NS < span[1] < kernel_ns:
                self.has_nic_stamps = True
                yield data, span[1]
            elif kernel_ns:
                yield data, kernel_ns

    def _read(self, flags: int) -> Iterator[tuple[bytes, int, tuple[int, int] | None]]:
        found = []
        with suppress(OSError):
            for _ in range(_MOST_IN_A_READ):
                data, notes, _, _ = self._socket.recvmsg(512, 256, flags)
                for level, kind, body in notes:
                    if kind == _SO_TIMESTAMPING and level == socket.SOL_SOCKET:
                        found.append((data, _STAMPS.unpack_from(body)))
        if self._nic:
            self._nic.compare()
        for data, (seconds, nanoseconds, _, _, nic_seconds, nic_nanoseconds) in found:
            span = self._nic.span(nic_seconds * 10**9 + nic_nanoseconds) if self._nic and nic_seconds else None
            yield data, seconds * 10**9 + nanoseconds, span
