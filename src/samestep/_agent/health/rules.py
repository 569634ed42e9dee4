"""From readings to verdicts. Pure: the time is an argument."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from samestep._agent.health import nvml, xids
from samestep._agent.health.config import Config
from samestep._agent.health.readings import Gpu, LogEntry, Port
from samestep._protocol.clock import Jam
from samestep._protocol.health import Action, HealthVerdict

BURST_S = 60.0  # lines closer than this are one event
_MOST_LINES = 8
_STUCK_FLAPS = 255
_THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal slowdown", 0x40: "thermal slowdown", 0x80: "power brake"}


@dataclass(frozen=True)
class _Subject:
    name: str
    gpu: str = ""


def name_gpu(address: str, index: int | None = None) -> str:
    """By its address, which the kernel log and NVML agree on."""
    return f"GPU {address or index}" if address or index is not None else "a GPU"


class Rules:
    """Each `on_` method returns the verdicts that are new."""

    def __init__(self, node: str, config: Config, is_once: bool = False) -> None:
        """With `is_once` there is no history to go by, so what is wrong now counts at once."""
        self._node, self._config, self._limits, self._is_once = node, config, config.limits, is_once
        self._held: dict[str, dict[tuple[str, str], HealthVerdict]] = defaultdict(dict)  # by source
        self._logged: dict[tuple[str, str], tuple[HealthVerdict, float]] = {}  # with the time when it lapses
        self._heard: dict[tuple[str, str, Action], float] = {}
        self._totals: dict[tuple[str, str], int] = {}
        self._rises: dict[tuple[str, str], deque[tuple[float, int]]] = defaultdict(deque)
        self._since: dict[tuple[str, str], float] = {}
        self._jammed_at: dict[tuple[str, str], float] = {}
        self._was_up: set[str] = set()
        self._falls: dict[str, tuple[int, bool]] = {}  # by port: how often we saw it go down, and if it is up

    def position(self, now: float) -> list[HealthVerdict]:
        """Those that still call for an action."""
        verdicts = [verdict for held in self._held.values() for verdict in held.values()]
        verdicts += [verdict for verdict, until in self._logged.values() if now < until]
        return [verdict for verdict in verdicts if verdict.action != Action.IGNORE]

    def hold(self, source: str, verdicts: Iterable[HealthVerdict]) -> list[HealthVerdict]:
        """These are all that the source gives cause for now. One that goes on keeps its first words."""
        before = self._held[source]
        now = self._held[source] = {v.key: before.get(v.key, v) for v in verdicts if not self._is_ignored(v)}
        return [verdict for key, verdict in now.items() if key not in before]

    def _is_ignored(self, verdict: HealthVerdict) -> bool:
        names = {verdict.sign, verdict.subject, verdict.subject.partition("/")[0], verdict.gpu} - {""}
        return not names.isdisjoint(self._config.ignore)

    def _verdict(self, on: _Subject, action: Action, sign: str, what: str, *evidence: str) -> HealthVerdict:
        return HealthVerdict(self._node, action, sign, f"{on.name} {what}", evidence, on.name, on.gpu)

    def _rate(self, on: _Subject, sign: str, total: int, most: int, now: float, *notes: str) -> Iterator[HealthVerdict]:
        """The first reading only sets the base, and so does one after the counter was cleared."""
        key, window_s = (sign, on.name), self._limits.window_s
        rises, before, self._totals[key] = self._rises[key], self._totals.get(key, total), total
        if total > before:
            rises.append((now, total - before))
        while rises and now - rises[0][0] > window_s:
            rises.popleft()
        if (count := sum(rise for _, rise in rises)) >= most:
            evidence = f"{count} more within {window_s:g} s, where the limit is {most}; now {total} in all"
            yield self._verdict(on, Action.MOVE, sign, f"has had {count} {sign}", evidence, *notes)

    def _lasts(self, on: _Subject, sign: str, is_so: bool, now: float) -> bool:
        if not is_so:
            self._since.pop((sign, on.name), None)
            return False
        return self._is_once or now - self._since.setdefault((sign, on.name), now) >= self._limits.sustained_s

    def on_gpus(self, gpus: Sequence[Gpu], now: float) -> list[HealthVerdict]:
        return self.hold("gpus", [verdict for gpu in gpus for verdict in self._judge_gpu(gpu, now)])

    def _judge_gpu(self, gpu: Gpu, now: float) -> Iterator[HealthVerdict]:
        on, limits = _Subject(name_gpu(gpu.address, gpu.index), gpu.address), self._limits
        if gpu.lost:
            yield self._verdict(on, Action.LEAVE, "lost GPU", "is lost", gpu.lost)
            return
        most = {nvml.CORRECTED: limits.ecc_errors, nvml.NVLINK: limits.nvlink_errors}
        for sign, total in gpu.counters.items():
            yield from self._rate(on, sign, total, most.get(sign, 1), now)
        rows = f"{gpu.counters.get(nvml.REMAPPED)} rows are remapped"
        if gpu.has_remap_failed:
            yield self._verdict(on, Action.LEAVE, "failed remap", "could not remap a bad row of memory", rows)
        elif gpu.is_remap_pending:
            yield self._verdict(on, Action.MOVE, "pending remap", "needs a reset to remap a bad row of memory", rows)
        heat_c, limit_c = gpu.temperature_c, limits.gpu_temperature_c or gpu.slowdown_c
        heat = f"temperature {heat_c} C, limit {limit_c} C, clock event reasons {gpu.clock_events:#x}"
        causes = " and ".join(dict.fromkeys(name for bit, name in _THROTTLES.items() if gpu.clock_events & bit))
        is_throttled = self._lasts(on, "throttling", bool(causes), now)
        if self._lasts(on, "heat", bool(heat_c and limit_c and heat_c >= limit_c), now):
            yield self._verdict(on, Action.MOVE, "heat", f"is at {heat_c} C", heat)
        elif is_throttled:
            yield self._verdict(on, Action.MOVE, "throttling", f"is held back by {causes}", heat)
        self._was_up.update(f"{on.name} {link}" for link, is_up in gpu.nvlinks.items() if is_up)
        if down := [link for link, is_up in gpu.nvlinks.items() if not is_up and f"{on.name} {link}" in self._was_up]:
            yield self._verdict(on, Action.MOVE, "NVLink down", "has lost an NVLink", f"down, and up before: {down}")

    def on_ports(self, ports: Sequence[Port], now: float) -> list[HealthVerdict]:
        return self.hold("ports", [verdict for port in ports for verdict in self._judge_port(port, now)])

    def _judge_port(self, port: Port, now: float) -> Iterator[HealthVerdict]:
        on, limits = _Subject(port.name), self._limits
        if port.is_up:
            self._was_up.add(port.name)
        elif not (self._is_once or port.name in self._was_up):
            return  # it has no cable, say, and the job does without it
        if self._lasts(on, "link down", not port.is_up, now):
            yield self._verdict(on, Action.MOVE, "link down", "is down", port.state)
        # A port's own counter may be missing, or stuck at its ceiling of 255.
        falls, was_up = self._falls.get(port.name, (0, port.is_up))
        falls += was_up and not port.is_up
        self._falls[port.name] = falls, port.is_up
        flaps = falls if port.flaps in (None, _STUCK_FLAPS) else port.flaps
        yield from self._rate(on, "link flaps", flaps or 0, limits.link_flaps, now, port.state)
        counts = ", ".join(f"{name} {count}" for name, count in port.errors.items())
        yield from self._rate(on, "link errors", sum(port.errors.values()), limits.link_errors, now, counts)

    def on_jams(self, jams: Sequence[Jam], now: float) -> list[HealthVerdict]:
        self._jammed_at = {(j.direction, j.peer): self._jammed_at.get((j.direction, j.peer), now) for j in jams}
        verdicts = []
        for jam in jams:
            if now - self._jammed_at[jam.direction, jam.peer] >= self._limits.sustained_s:
                # A single path may be slow at either end, or between them.
                action = Action.MOVE if self._config.move_for_congestion and not jam.peer else Action.IGNORE
                on = _Subject(f"its path to {jam.peer}" if jam.peer else f"its {jam.direction} link")
                verdicts.append(self._verdict(on, action, "congestion", "is congested", *jam.evidence))
        return self.hold("delays", verdicts)

    def on_log(self, entries: Sequence[LogEntry], now: float) -> list[HealthVerdict]:
        """One verdict for each device's burst, with the gravest of its lines first."""
        bursts: dict[_Subject, dict[str, tuple[Action, str, str]]] = defaultdict(dict)
        for entry in entries:
            on = (
                _Subject(f"NVSwitch {entry.address}")
                if entry.is_switch
                else _Subject(name_gpu(entry.address), entry.address)
            )
            sign, (action, meaning) = xids.name(entry), xids.classify(entry, self._config.xid)
            heard_at, self._heard[sign, on.name, action] = self._heard.get((sign, on.name, action)), now
            is_graver = sign not in bursts[on] or action.gravity > bursts[on][sign][0].gravity
            if is_graver and (heard_at is None or now - heard_at > BURST_S) and sign not in self._config.ignore:
                bursts[on][sign] = action, meaning, entry.text
        verdicts = []
        for on, burst in bursts.items():
            if signs := sorted(burst, key=lambda sign: -burst[sign][0].gravity):
                what = "logged " + ", ".join(f"{sign} ({burst[sign][1]})" for sign in signs)
                lines = [burst[sign][2] for sign in signs[:_MOST_LINES]]
                verdicts.append(self._verdict(on, burst[signs[0]][0], signs[0], what, *lines))
        verdicts = [verdict for verdict in verdicts if not self._is_ignored(verdict)]
        lasts_s = {Action.LEAVE: float("inf"), Action.MOVE: self._limits.window_s}
        self._logged |= {
            v.key: (v, now + lasts_s.get(v.action, BURST_S)) for v in verdicts if v.action != Action.IGNORE
        }
        return verdicts
