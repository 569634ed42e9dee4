"""What the probes read, with no judgement in it."""

from dataclasses import dataclass, field


class SourceUnavailable(Exception):
    """Its text names the source and why it can't be read."""


@dataclass(frozen=True)
class Gpu:
    """What a GPU doesn't support is None, or left out."""

    index: int
    address: str = ""  # on the PCI bus, as the kernel log writes it
    uuid: str = ""
    lost: str = ""  # why it doesn't answer
    counters: dict[str, int] = field(default_factory=dict)
    is_remap_pending: bool = False
    has_remap_failed: bool = False
    temperature_c: int | None = None
    slowdown_c: int | None = None
    clock_events: int = 0
    nvlinks: dict[int, bool] = field(default_factory=dict)  # whether each is up
    used_bytes: int | None = None
    free_bytes: int | None = None
    is_exclusive: bool = False  # one process alone may use it
    recovery_action: int = 0  # what the driver asks for, as in Xid 154
    unread: tuple[str, ...] = ()  # the readings that the checks need and NVML does not give


@dataclass(frozen=True)
class Port:
    name: str
    is_up: bool
    state: str
    flaps: int | None = None
    errors: dict[str, int] = field(default_factory=dict)
    rate_gbit_s: float | None = None
    losses: dict[str, int] = field(default_factory=dict)  # these also rise if a peer dies or the fabric is congested


@dataclass(frozen=True)
class XidEntry:
    """An Xid or SXid line of the kernel log, or an Xid from NVML."""

    is_switch: bool  # an SXid
    code: int
    address: str
    text: str  # from the driver's first word on, and so the same in every form of the log
    pids: tuple[int, ...] = ()  # the processes that it names


@dataclass(frozen=True)
class CheckResult:
    """The result of one active check."""

    check: str
    ok: bool
    detail: str
    gb_s: float | None = None
