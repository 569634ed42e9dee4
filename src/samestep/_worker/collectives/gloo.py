"""Builds a gloo backend, and wakes whoever waits in it.

`abort()` doesn't wake a collective whose peer is frozen. Shutting down the backend's sockets does.
"""

import fcntl
import os
import socket
import struct
import termios
import threading
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from samestep._compat import c10d

# All members are present before connecting starts, so this only bounds the wait for one that has just died.
CONNECT_TIMEOUT = timedelta(seconds=30)
_MOST_TRIES = 1000
_LONGEST_WAIT_S = 10.0
_LOOP = "gloo_tcp_loop"
_TCP_ESTABLISHED = 1
_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's tcp_info
_IDLE_SPIN_NS = 5_000_000  # a loop that has run this long and read nothing never will

Address = tuple[str, int]
_device_lock = threading.Lock()
_demoted: set[str] = set()  # loops that have gone quiet, and may now get too little time to show it


def _list_sockets() -> list[tuple[int, str]]:
    """Each descriptor, with a name that belongs to its socket alone."""
    found = []
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            name = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:
            continue
        if name.startswith("socket:"):
            found.append((int(descriptor), name))
    return found


def _sockets(except_for: Container[str] = ()) -> Iterator[socket.socket]:
    for descriptor, name in _list_sockets():
        if name in except_for:
            continue
        try:
            copy = os.dup(descriptor)
        except OSError:
            continue
        try:
            # SOCK_NONBLOCK only stops Python from applying its default timeout to a socket that isn't ours.
            sock = socket.socket(socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
        except OSError:
            os.close(copy)
            continue
        with sock:
            yield sock


def _listeners(except_for: set[str]) -> set[Address]:
    found = set()
    for sock in _sockets(except_for):
        with suppress(OSError):
            address = sock.getsockname()
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and isinstance(address, tuple):
                found.add(address[:2])
    return found


def open_devices(host: str | None, is_failover: bool) -> tuple[list[Any], set[Address], set[str]]:
    """The devices on GLOO_SOCKET_IFNAME, else on `host`, else of torch's choice; their addresses; their threads.

    gloo does not say where a device listens, but each opens one listening socket. If more than that many have appeared,
    another thread has opened one too. An abort must never close the script's own connections, so we begin again.
    """
    with _device_lock:
        for _ in range(_MOST_TRIES):
            sockets_before = {name for _, name in _list_sockets()}
            threads_before = list_threads()
            devices = _create_devices(host, is_failover)
            listeners = _listeners(except_for=sockets_before)
            if len(listeners) <= len(devices):
                return devices, listeners, list_threads() - threads_before
    raise RuntimeError("another thread keeps opening listening sockets, so gloo's own can't be told from them")


def _create_devices(host: str | None, is_failover: bool) -> list[Any]:
    gloo: Any = dist.ProcessGroupGloo
    interfaces = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
    if host and (is_failover or not interfaces):
        return [gloo.create_device(hostname=host) for _ in range(len(interfaces) or 1)]
    return [gloo.create_device(interface=name) for name in interfaces] or [gloo.create_default_device()]


def connect(store: dist.Store, rank: int, size: int, devices: list[Any], timeout: timedelta) -> Any:
    return c10d.new_gloo(store, rank, size, devices, CONNECT_TIMEOUT, timeout)


def _connections(listeners: set[Address]) -> Iterator[socket.socket]:
    """Every connection that was made to one of `listeners`, whichever end of it is ours."""
    for sock in _sockets() if listeners else ():
        with suppress(OSError):  # a listener has no peer, and is gloo's to close
            if sock.getpeername()[:2] in listeners or sock.getsockname()[:2] in listeners:
                yield sock


def shut_down_connections(listeners: set[Address]) -> None:
    for sock in _connections(listeners):
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


def bytes_moved(listeners: set[Address]) -> int:
    """How much those connections have delivered so far, in both directions."""
    total = 0
    for sock in _connections(listeners):
        with suppress(OSError, struct.error):
            total += sum(_BYTE_COUNTS.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)))
    return total


def list_threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def await_quiet(threads: set[str]) -> None:
    """After an abort: returns once none of these threads can write to a tensor any more.

    That is when gloo's are asleep. But an event loop spins for good on a message whose buffer a failed collective has
    freed, so a loop is also quiet once it has run for a while without reading a byte.
    """
    quiet_looks = 0
    deadline = time.monotonic() + _LONGEST_WAIT_S
    _demoted.intersection_update(list_threads())
    unread: dict[int, bytes] = {}
    ran_ns_then: dict[str, int] = {}
    while quiet_looks < 3 and time.monotonic() < deadline:
        time.sleep(0.005)
        busy = {thread: name for thread in threads - _demoted if (name := _name_if_busy(thread))}
        loops = [thread for thread, name in busy.items() if name == _LOOP]
        if loops:
            ran_ns = {thread: _ran_ns(thread) for thread in loops}
            unread_now = _unread_on_dead_connections()
            if unread_now != unread:
                unread = unread_now
                ran_ns_then = {}
            for thread in loops:
                if ran_ns[thread] - ran_ns_then.setdefault(thread, ran_ns[thread]) >= _IDLE_SPIN_NS:
                    del busy[thread]
        quiet_looks = 0 if busy else quiet_looks + 1


def demote_loops(threads: set[str]) -> None:
    """For a backend that can't be freed for a long time: if its loop spins, that must not slow the training."""
    for thread in threads:
        with suppress(OSError):
            if Path(f"/proc/self/task/{thread}/comm").read_text().strip() == _LOOP:
                _demoted.add(thread)
                os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))


def _name_if_busy(thread: str) -> str:
    try:
        name, _, rest = Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")
    except OSError:
        return ""
    return name.partition("(")[2] if "gloo" in name and not rest.startswith("S") else ""


def _ran_ns(thread: str) -> int:
    try:
        return time.clock_gettime_ns(~int(thread) << 3 | 6)  # Linux's name for that thread's CPU clock
    except OSError:
        return 0


def _unread_on_dead_connections() -> dict[int, bytes]:
    unread = {}
    for sock in _sockets():
        with suppress(OSError):
            if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_ESTABLISHED:
                unread[os.fstat(sock.fileno()).st_ino] = fcntl.ioctl(sock, termios.FIONREAD, bytes(4))
    return {inode: count for inode, count in unread.items() if any(count)}
