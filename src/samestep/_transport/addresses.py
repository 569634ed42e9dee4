"""This host's addresses, and sockets that listen on them."""

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
EVERYWHERE = ""
_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
_BACKLOG = 4096


def name_address(address: tuple[str, int]) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def resolve(host: str) -> str:
    return LOOPBACK if host == "localhost" else str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def bind(host: str, port: int = 0) -> socket.socket:
    """Bound and kept, so that nothing can take the port before it is served."""
    if host == EVERYWHERE and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True)
    return socket.create_server((host, port), family=_family(host), backlog=_BACKLOG)


def port_of(sock: socket.socket) -> int:
    return int(sock.getsockname()[1])


def is_local(host: str) -> bool:
    return is_loopback(host) or source_towards(host) == host


def source_towards(host: str) -> str:
    """The address that packets to `host` would come from, or "". None is sent."""
    with suppress(OSError), socket.socket(_family(host), socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))
        return str(sock.getsockname()[0])
    return ""


def interfaces(is_ipv6: bool) -> dict[str, str]:
    """By name: the address of each that is up and leads off this host."""
    found: dict[str, str] = {}
    if is_ipv6:
        for digits, _, _, scope, _, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if scope == "00":
                found.setdefault(name, str(ipaddress.IPv6Address(int(digits, 16))))
        return dict(sorted(found.items()))
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with suppress(OSError):
                if struct.unpack_from("H", fcntl.ioctl(sock, _SIOCGIFFLAGS, request), 16)[0] & _IFF_UP:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(sock, _SIOCGIFADDR, request)[20:24])
    return {name: host for name, host in sorted(found.items()) if not is_loopback(host)}
