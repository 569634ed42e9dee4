"""This host's addresses, and sockets that listen on them."""

import ipaddress
import socket
from contextlib import suppress

LOOPBACK = "127.0.0.1"
EVERYWHERE = ""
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
    """Returns a listening socket, so that nothing can take the port before it is served."""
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
    """By name: the address of each interface that is up and leads off this host."""
    import psutil  # here, because every worker imports this module and few need it

    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    down = set()
    with suppress(OSError):  # some drivers fail psutil's query of their speed; a path that is down is only never used
        # Not `isup`, which also asks for a carrier: a link that is out now may come back.
        down = {name for name, stats in psutil.net_if_stats().items() if "up" not in stats.flags.split(",")}
    found = {}
    for name, entries in sorted(psutil.net_if_addrs().items()):
        hosts = [entry.address for entry in entries if entry.family == family]
        if is_ipv6:
            hosts = [host for host in hosts if _has_global_scope(host)]
        is_alias = ":" in name  # as in eth0:1, which is no path of its own
        if hosts and name not in down and not is_alias and not is_loopback(hosts[0]):
            found[name] = hosts[0]
    return found


def _has_global_scope(host: str) -> bool:
    address = ipaddress.IPv6Address(host)
    return not (address.is_loopback or address.is_link_local or address.is_site_local)
