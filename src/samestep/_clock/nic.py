"""The clock of a network adapter, whose stamps must be turned into system time."""

import ctypes
import fcntl
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from samestep._transport import addresses

_SIOCETHTOOL = 0x8946
_SIOCGHWTSTAMP = 0x89B1
_ETHTOOL_GET_TS_INFO = 0x41
_TX_ON = 1
_FILTER_ALL = 1
_TS_INFO = struct.Struct("IIi32x")
_CONFIG = struct.Struct("iii")
_READINGS_KEPT = 8


def _ask(interface: str, request: int, layout: struct.Struct, first: int = 0) -> tuple[int, ...]:
    buffer = ctypes.create_string_buffer(layout.pack(first, 0, 0))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, request, struct.pack("16sP16x", interface.encode(), ctypes.addressof(buffer)))
    return layout.unpack_from(buffer.raw)


def find(host: str) -> "NicClock | None":
    """The clock of the adapter with that address, if it already stamps all packets.

    Stamping is never turned on here, because that would disturb a PTP daemon.
    """
    with suppress(OSError):
        for interface in [name for name, own in addresses.interfaces(":" in host).items() if own == host]:
            _, sending, receiving = _ask(interface, _SIOCGHWTSTAMP, _CONFIG)
            index = _ask(interface, _SIOCETHTOOL, _TS_INFO, _ETHTOOL_GET_TS_INFO)[2]
            if (sending, receiving) == (_TX_ON, _FILTER_ALL) and index >= 0:
                clock_id = (~os.open(f"/dev/ptp{index}", os.O_RDONLY) << 3) | 3  # the kernel's FD_TO_CLOCKID
                return NicClock(lambda: time.clock_gettime_ns(clock_id))  # noqa: B023 (it returns at once)
    return None


class NicClock:
    """Converts the adapter's timestamps to system time, by interpolating between recent readings of both clocks."""

    def __init__(self, read_ns: Callable[[], int]) -> None:
        self._read_ns = read_ns
        self._readings: deque[tuple[int, int, int]] = deque(maxlen=_READINGS_KEPT)  # its time, between two of ours

    def compare(self) -> None:
        try:
            tries = [(time.time_ns(), self._read_ns(), time.time_ns()) for _ in range(3)]
        except OSError:
            self._readings.clear()
        else:
            self._readings.append(min(tries, key=lambda reading: reading[2] - reading[0]))

    def span(self, stamp_ns: int) -> tuple[int, int] | None:
        """The earliest and the latest system time that the stamp can stand for. It must lie between two readings."""
        for first, second in pairwise(self._readings):
            if first[1] <= stamp_ns < second[1]:
                part = stamp_ns - first[1]
                whole = second[1] - first[1]
                if abs(second[0] - first[0] - whole) > whole // 1000 + first[2] - first[0] + second[2] - second[0]:
                    return None  # one of the two clocks was stepped
                earliest, latest = (first[end] + (second[end] - first[end]) * part // whole for end in (0, 2))
                return earliest, latest + 1
        return None
