"""From readings to verdicts. Pure: the time is an argument."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import structs

from samestep._agent.health import nvml, xids
from samestep._agent.health.config import Config
from samestep._agent.health.readings import Gpu, Port, XidEntry
from samestep._protocol.clock import Congestion
from samestep._protocol.health import Action, HealthVerdict

BURST_S = 60.0  # lines closer than this are one event
_MOST_LINES = 8
_STUCK_FLAPS = 255
_THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal slowdown", 0x40: "thermal slowdown", 0x80: "power brake"}
_RECOVERY_ACTIONS = {
    1: (Action.LEAVE, "a reset"),
    2: (Action.LEAVE, "a reboot of its node"),
    3: (Action.MOVE, "an end to its peer-to-peer traffic"),
    4: (Action.LEAVE, "a reset, once its work has ended"),
}
_MONITOR = "monitor"  # the source of verdicts that `samestep monitor` has passed on


@dataclass(frozen=True)
class _Subject:
    name: str
    gpu: str = ""


@dataclass(frozen=True)
class _Classified:
    entry: XidEntry
    action: Action
    meaning: str


def name_gpu(address: str, index: int | None = None) -> str:
    """Prefers its address, which the kernel log and NVML agree on."""
    return f"GPU {address or index}" if address or index is not None else "a GPU"


def _is_covered(verdict: HealthVerdict, others: dict[tuple[str, str], HealthVerdict]) -> bool:
    return verdict.key in others and others[verdict.key].action.severity >= verdict.action.severity


class Rules:
    """Keeps the history that the thresholds need. Each `on_` method returns the verdicts that are new.

    A verdict on a reading holds while the reading stays bad. One on a line of the kernel log holds for a time that
    depends on its action.
    """

    def __init__(self, node: str, config: Config, is_once: bool = False) -> None:
        """With `is_once` there is no history to go by, so what is wrong now counts at once."""
        self._node = node
        self._config = config
        self._limits = config.limits
        self._is_once = is_once
        self._held: dict[str, dict[tuple[str, str], HealthVerdict]] = defaultdict(dict)  # by source
        self._logged: dict[tuple[str, str], tuple[HealthVerdict, float]] = {}  # with the time when it lapses
        self._logged_at: dict[tuple[str, str], float] = {}  # by verdict
        self._xid_pids: dict[tuple[str, str], set[int]] = {}  # by verdict
        self._last_logged_at: dict[tuple[str, str, Action], float] = {}
        # The next three are by sign and subject.
        self._totals: dict[tuple[str, str], int] = {}
        self._rises: dict[tuple[str, str], deque[tuple[float, int]]] = defaultdict(deque)
        self._bad_since: dict[tuple[str, str], float] = {}
        self._congested_since: dict[tuple[str, str], float] = {}
        self._best_rates: dict[str, float] = {}  # by port
        self._was_up: set[str] = set()
        self._falls: dict[str, tuple[int, bool]] = {}  # by port: how often we saw it go down, and if it is up

    def active_verdicts(self, now: float) -> list[HealthVerdict]:
        """The verdicts that still call for an action. Of two on the same thing, the more severe counts."""
        verdicts = {verdict.key: verdict for verdict in self._own_verdicts(now)}
        verdicts |= {key: v for key, v in self._held[_MONITOR].items() if not _is_covered(v, verdicts)}
        return list(verdicts.values())

    def verdicts_to_share(self, now: float) -> list[HealthVerdict]:
        """For other processes. An old Xid is left out, since nothing tells us when the GPU has been reset."""
        window_s = self._limits.window_s
        return [v for v in self.active_verdicts(now) if now - self._logged_at.get(v.key, now) < window_s]

    def on_monitor(self, verdicts: Sequence[HealthVerdict], now: float) -> list[HealthVerdict]:
        """Takes all of the node monitor's verdicts. Those that the job has come to by itself are not new."""
        actions = {verdict.key: verdict.action for verdict in verdicts}
        self._held[_MONITOR] = {key: v for key, v in self._held[_MONITOR].items() if actions.get(key) == v.action}
        own = {verdict.key: verdict for verdict in self._own_verdicts(now)}
        return [verdict for verdict in self.update_verdicts(_MONITOR, verdicts) if not _is_covered(verdict, own)]

    def is_known_from_monitor(self, verdict: HealthVerdict) -> bool:
        return _is_covered(verdict, self._held[_MONITOR])

    def _own_verdicts(self, now: float) -> list[HealthVerdict]:
        verdicts = [verdict for source, held in self._held.items() if source != _MONITOR for verdict in held.values()]
        verdicts += [verdict for verdict, until in self._logged.values() if now < until]
        return [verdict for verdict in verdicts if verdict.action != Action.IGNORE]

    def xid_pids(self, verdict: HealthVerdict) -> set[int] | None:
        """The processes that a verdict's Xid lines name, or None if it does not come from an Xid."""
        return self._xid_pids.get(verdict.key)

    def update_verdicts(self, source: str, verdicts: Iterable[HealthVerdict]) -> list[HealthVerdict]:
        """Replaces the source's verdicts, and returns the new ones. One that goes on keeps its first wording."""
        before = self._held[source]
        self._held[source] = {v.key: before.get(v.key, v) for v in verdicts if not self._is_ignored(v)}
        return [verdict for key, verdict in self._held[source].items() if key not in before]

    def _is_ignored(self, verdict: HealthVerdict) -> bool:
        names = {verdict.sign, verdict.subject, verdict.subject.partition("/")[0], verdict.gpu} - {""}
        return not names.isdisjoint(self._config.ignore)

    def _verdict(self, subject: _Subject, action: Action, sign: str, what: str, *evidence: str) -> HealthVerdict:
        return HealthVerdict(self._node, action, sign, f"{subject.name} {what}", evidence, subject.name, subject.gpu)

    def _judge_counter(
        self, subject: _Subject, sign: str, total: int, most: int, now: float, *notes: str
    ) -> Iterator[HealthVerdict]:
        """The first reading only sets the base, and so does one after the counter was cleared."""
        key = (sign, subject.name)
        window_s = self._limits.window_s
        rises = self._rises[key]
        before = self._totals.get(key, total)
        self._totals[key] = total
        if total > before:
            rises.append((now, total - before))
        while rises and now - rises[0][0] > window_s:
            rises.popleft()
        count = sum(rise for _, rise in rises)
        if count >= most:
            evidence = f"{count} more within {window_s:g} s, where the limit is {most}; now {total} in all"
            yield self._verdict(subject, Action.MOVE, sign, f"has had {count} {sign}", evidence, *notes)

    def _is_sustained(self, subject: _Subject, sign: str, is_bad: bool, now: float) -> bool:
        if not is_bad:
            self._bad_since.pop((sign, subject.name), None)
            return False
        return self._is_once or now - self._bad_since.setdefault((sign, subject.name), now) >= self._limits.sustained_s

    def on_gpus(self, gpus: Sequence[Gpu], now: float) -> list[HealthVerdict]:
        return self.update_verdicts("gpus", [verdict for gpu in gpus for verdict in self._judge_gpu(gpu, now)])

    def _judge_gpu(self, gpu: Gpu, now: float) -> Iterator[HealthVerdict]:
        subject = _Subject(name_gpu(gpu.address, gpu.index), gpu.address)
        limits = self._limits
        if gpu.lost:
            yield self._verdict(subject, Action.LEAVE, "lost GPU", "is lost", gpu.lost)
            return
        most = {nvml.CORRECTED: limits.ecc_errors, nvml.NVLINK: limits.nvlink_errors}
        for sign, total in gpu.counters.items():
            yield from self._judge_counter(subject, sign, total, most.get(sign, 1), now)
        if gpu.recovery_action:
            action, cure = _RECOVERY_ACTIONS.get(gpu.recovery_action, (Action.IGNORE, "a recovery"))
            evidence = f"NVML's recovery action is {gpu.recovery_action}"
            yield self._verdict(subject, action, f"recovery action {gpu.recovery_action}", f"needs {cure}", evidence)
        rows = f"{gpu.counters.get(nvml.REMAPPED)} rows are remapped"
        if gpu.has_remap_failed:
            yield self._verdict(subject, Action.LEAVE, "failed remap", "could not remap a bad row of memory", rows)
        elif gpu.is_remap_pending:
            yield self._verdict(
                subject, Action.MOVE, "pending remap", "needs a reset to remap a bad row of memory", rows
            )
        heat_c = gpu.temperature_c
        limit_c = limits.gpu_temperature_c or gpu.slowdown_c
        heat = f"temperature {heat_c} C, limit {limit_c} C, clock event reasons {gpu.clock_events:#x}"
        causes = " and ".join(dict.fromkeys(name for bit, name in _THROTTLES.items() if gpu.clock_events & bit))
        is_throttled = self._is_sustained(subject, "throttling", bool(causes), now)
        if self._is_sustained(subject, "heat", bool(heat_c and limit_c and heat_c >= limit_c), now):
            yield self._verdict(subject, Action.MOVE, "heat", f"is at {heat_c} C", heat)
        elif is_throttled:
            yield self._verdict(subject, Action.MOVE, "throttling", f"is held back by {causes}", heat)
        self._was_up.update(f"{subject.name} {link}" for link, is_up in gpu.nvlinks.items() if is_up)
        down = [link for link, is_up in gpu.nvlinks.items() if not is_up and f"{subject.name} {link}" in self._was_up]
        if down:
            yield self._verdict(
                subject, Action.MOVE, "NVLink down", "has lost an NVLink", f"down, and up before: {down}"
            )

    def on_ports(self, ports: Sequence[Port], now: float) -> list[HealthVerdict]:
        return self.update_verdicts("ports", [verdict for port in ports for verdict in self._judge_port(port, now)])

    def _judge_port(self, port: Port, now: float) -> Iterator[HealthVerdict]:
        subject = _Subject(port.name)
        limits = self._limits
        if port.is_up:
            self._was_up.add(port.name)
        elif not (self._is_once or port.name in self._was_up):
            return  # it has no cable, say, and the job does without it
        if self._is_sustained(subject, "link down", not port.is_up, now):
            yield self._verdict(subject, Action.MOVE, "link down", "is down", port.state)
        # A port's own counter may be missing, or stuck at its ceiling of 255.
        falls, was_up = self._falls.get(port.name, (0, port.is_up))
        if was_up and not port.is_up:
            falls += 1
        self._falls[port.name] = falls, port.is_up
        flaps = falls if port.flaps in (None, _STUCK_FLAPS) else port.flaps
        yield from self._judge_counter(subject, "link flaps", flaps or 0, limits.link_flaps, now, port.state)
        counts = ", ".join(f"{name} {count}" for name, count in port.errors.items())
        yield from self._judge_counter(
            subject, "link errors", sum(port.errors.values()), limits.link_errors, now, counts
        )
        counts = ", ".join(f"{name} {count}" for name, count in port.losses.items())
        losses = sum(port.losses.values())
        for verdict in self._judge_counter(subject, "lost packets", losses, limits.link_errors, now, counts):
            yield structs.replace(verdict, action=Action.IGNORE)  # the cause may be anywhere on the way
        yield from self._judge_rate(subject, port, now)

    def _judge_rate(self, subject: _Subject, port: Port, now: float) -> Iterator[HealthVerdict]:
        """A link with a bad lane comes up again at a lower rate. Ports are not compared, since they may differ."""
        rate = port.rate_gbit_s if port.is_up else None  # one that is down gives a default
        best = max(self._best_rates.get(port.name, 0.0), rate or 0.0)
        self._best_rates[port.name] = best
        expected = max(best, self._limits.port_gbit_s)
        if self._is_sustained(subject, "link rate", rate is not None and rate < expected, now):
            what = f"runs at {rate:g} Gbit/s, and not at {expected:g}"
            yield self._verdict(subject, Action.MOVE, "link rate", what, port.state)

    def on_congestion(self, congested_links: Sequence[Congestion], now: float) -> list[HealthVerdict]:
        self._congested_since = {
            (j.direction, j.peer): self._congested_since.get((j.direction, j.peer), now) for j in congested_links
        }
        verdicts = []
        for congestion in congested_links:
            if now - self._congested_since[congestion.direction, congestion.peer] >= self._limits.sustained_s:
                # A single path may be slow at either end, or between them.
                action = Action.MOVE if self._config.move_for_congestion and not congestion.peer else Action.IGNORE
                subject = _Subject(
                    f"its path to {congestion.peer}" if congestion.peer else f"its {congestion.direction} link"
                )
                verdicts.append(self._verdict(subject, action, "congestion", "is congested", *congestion.evidence))
        return self.update_verdicts("delays", verdicts)

    def on_log(self, entries: Sequence[XidEntry], now: float) -> list[HealthVerdict]:
        """Gives one verdict for each device's burst of lines."""
        bursts: dict[_Subject, dict[str, _Classified]] = defaultdict(dict)  # then by sign
        for entry in entries:
            if entry.is_switch:
                subject = _Subject(f"NVSwitch {entry.address}")
            else:
                subject = _Subject(name_gpu(entry.address), entry.address)
            sign = xids.name(entry)
            action, meaning = xids.classify(entry, self._config.xid)
            last_at = self._last_logged_at.get((sign, subject.name, action))
            self._last_logged_at[sign, subject.name, action] = now
            is_more_severe = sign not in bursts[subject] or action.severity > bursts[subject][sign].action.severity
            if is_more_severe and (last_at is None or now - last_at > BURST_S) and sign not in self._config.ignore:
                bursts[subject][sign] = _Classified(entry, action, meaning)
        verdicts = [self._judge_burst(subject, burst.values()) for subject, burst in bursts.items() if burst]
        verdicts = [verdict for verdict in verdicts if not self._is_ignored(verdict)]
        lasts_s = {Action.LEAVE: float("inf"), Action.MOVE: self._limits.window_s}
        for verdict in verdicts:
            if verdict.action != Action.IGNORE:
                self._logged[verdict.key] = verdict, now + lasts_s.get(verdict.action, BURST_S)
                self._logged_at[verdict.key] = now
        return verdicts

    def _judge_burst(self, subject: _Subject, burst: Iterable[_Classified]) -> HealthVerdict:
        """The most severe line comes first, and decides the action."""
        lines = sorted(burst, key=lambda line: -line.action.severity)
        worst = lines[0]
        what = "logged " + ", ".join(f"{xids.name(line.entry)} ({line.meaning})" for line in lines)
        shown = [line.entry for line in lines[:_MOST_LINES]]
        verdict = self._verdict(subject, worst.action, xids.name(worst.entry), what, *(entry.text for entry in shown))
        if not worst.entry.is_switch:
            self._xid_pids[verdict.key] = {pid for entry in shown for pid in entry.pids}
        return verdict
