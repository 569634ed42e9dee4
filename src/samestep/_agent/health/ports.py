"""InfiniBand and Ethernet ports, from sysfs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from samestep._agent.health.readings import Port, SourceUnavailable

_INFINIBAND_ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "local_link_integrity_errors")
# In hw_counters/: first mlx5's, for InfiniBand and RoCE, and then EFA's.
_HARDWARE_ERRORS = ("rx_icrc_encapsulated",)
_HARDWARE_LOSSES = (
    "local_ack_timeout_err", "packet_seq_err", "req_transport_retries_exceeded",
    "retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events", "rx_drops",
)  # fmt: skip
_ETHERNET_ERRORS = ("rx_crc_errors", "rx_frame_errors", "tx_carrier_errors")  # of the wire, not of a full queue
_IFF_UP = 1
_ARPHRD_ETHER = 1


def read_ports(sysfs: str) -> list[Port]:
    """`sysfs` is /sys or a copy of it, of its class/ or of its class/infiniband/."""
    root = Path(sysfs)
    try:
        classes = root / "class" if "class" in os.listdir(root) else root
        adapters = classes / "infiniband" if classes != root or (root / "infiniband").is_dir() else root
        return [*_infiniband(adapters), *_ethernet(classes / "net")]
    except OSError as error:
        raise SourceUnavailable(f"network ports ({error.filename}: {error.strerror})") from None


def _text(path: Path) -> str:
    """Empty for what a port doesn't support, since drivers refuse to read that."""
    try:
        return " ".join(re.sub(rb"[^\s!-~]", b"", path.read_bytes()).decode().split())
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    if not re.fullmatch(r"0x[0-9a-f]+|\d+", text):
        return None
    return int(text, 16 if "x" in text else 10)


def _counters(folder: Path, names: tuple[str, ...]) -> dict[str, int]:
    return {name: count for name in names if (count := _number(folder / name)) is not None}


def _infiniband(adapters: Path) -> Iterator[Port]:
    for port in sorted(adapters.glob("*/ports/*")):
        state = _text(port / "state")
        if state:
            physical = _text(port / "phys_state")
            rate = _text(port / "rate")
            gbit_s = re.match(r"(\d+(?:\.\d+)?) Gb/sec", rate, re.IGNORECASE)
            hardware = port / "hw_counters"
            yield Port(
                name=f"{port.parent.parent.name}/{port.name}",
                is_up="ACTIVE" in state and (not physical or "LinkUp" in physical),
                state=f"state {state}, phys_state {physical}, rate {rate}",
                flaps=_number(port / "counters" / "link_downed"),
                errors=_counters(port / "counters", _INFINIBAND_ERRORS) | _counters(hardware, _HARDWARE_ERRORS),
                rate_gbit_s=float(gbit_s[1]) if gbit_s else None,
                losses=_counters(hardware, _HARDWARE_LOSSES),
            )


def _ethernet(interfaces: Path) -> Iterator[Port]:
    for interface in sorted(interfaces.glob("*")):
        # Virtual ones come and go with containers. The coordinator sees their outages for itself.
        if "/devices/virtual/" in str(interface.resolve()) or _number(interface / "type") not in (None, _ARPHRD_ETHER):
            continue
        state = _text(interface / "operstate")
        flags = _number(interface / "flags")
        if state and (flags is None or flags & _IFF_UP):
            yield Port(
                name=interface.name,
                is_up=state in ("up", "unknown"),
                state=f"operstate {state}",
                flaps=_number(interface / "carrier_down_count"),
                errors=_counters(interface / "statistics", _ETHERNET_ERRORS),
            )
