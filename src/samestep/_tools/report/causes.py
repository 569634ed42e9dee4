"""Which of an incident's faults came first, as far as their bounds can tell."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from samestep._protocol.events import AnyEvent, Fault, RunStarted
from samestep._protocol.phrases import name_time

_MOST_FAULTS = 16


def is_before(first: Fault, second: Fault) -> bool:
    """Whether `first` certainly happened before `second`, given the bounds of their clocks."""
    if first.node == second.node and first.monotonic_ns is not None and second.monotonic_ns is not None:
        return first.monotonic_ns < second.monotonic_ns - second.lag_ns
    uncertainty_ns = _uncertainty_ns(first, second)
    return uncertainty_ns is not None and second.time_ns - first.time_ns > uncertainty_ns


def _uncertainty_ns(first: Fault, second: Fault) -> int | None:
    """How much later `second` may seem without having come later. None if their clocks can't be compared."""
    if first.bound_ns is None or second.bound_ns is None or first.base != second.base:
        return None
    return first.bound_ns + second.bound_ns + second.lag_ns


def first_causes(events: Sequence[AnyEvent]) -> dict[int, dict[str, Any]]:
    """By incident. The faults that ended a job are under the number that its next incident would have had."""
    faults: dict[int, dict[object, Fault]] = defaultdict(dict)
    earlier_runs: set[int] = set()
    for event in events:
        if isinstance(event, RunStarted):
            earlier_runs = set(faults)
        elif isinstance(event, Fault):
            if event.incident in earlier_runs:  # a resumed run uses that number again
                earlier_runs.remove(event.incident)
                faults[event.incident] = {}
            faults[event.incident].setdefault((event.node, event.rank, event.text), event)
    return {number: _explain(list(found.values())) for number, found in faults.items()}


def _explain(faults: list[Fault]) -> dict[str, Any]:
    faults.sort(key=lambda fault: fault.time_ns)
    # Collectives fail after any fault, often before it is seen. So one counts only if it surely came before them all.
    causes = [fault for fault in faults if not fault.is_symptom]
    early = [fault for fault in faults if fault.is_symptom and all(is_before(fault, cause) for cause in causes)]
    candidates = early + causes
    first = next((one for one in candidates if not any(is_before(other, one) for other in candidates)), candidates[0])
    others = [fault for fault in candidates if fault is not first]
    unordered = [fault for fault in others if not is_before(first, fault)]
    if unordered:
        more = f" (and {len(unordered) - 1} more)" if unordered[1:] else ""
        why = _why_unordered(first, unordered[0])
        text = f"the bounds can't order these: {_name(first)}; {_name(unordered[0])}{more}; {why}"
    elif others:
        text = f"first cause: {_name(first)}; {name_time(others[0].time_ns - first.time_ns)} later, {_name(others[0])}"
    else:
        text = f"first cause: {_name(first)}"
    shown = {id(fault) for fault in [first, *unordered, *others, *faults][:_MOST_FAULTS]}
    return {
        "text": text,
        "node": first.node,
        "rank": first.rank,
        "is_certain": not unordered,
        "faults": [_describe(fault, first) for fault in faults if id(fault) in shown],
    }


def _name(fault: Fault) -> str:
    return (
        f"node {fault.node} {fault.text}" if fault.rank is None else f"rank {fault.rank} on {fault.node} {fault.text}"
    )


def _why_unordered(first: Fault, rival: Fault) -> str:
    uncertainty_ns = _uncertainty_ns(first, rival)
    if uncertainty_ns is None:
        return "their clocks had not been compared"
    apart_ns = abs(rival.time_ns - first.time_ns)
    return f"they were seen {name_time(apart_ns)} apart, which is within their doubt of {name_time(uncertainty_ns)}"


def _describe(fault: Fault, first: Fault) -> dict[str, Any]:
    fields = {name: getattr(fault, name) for name in ("node", "rank", "text", "lag_ns", "bound_ns")}
    return {**fields, "after_ns": fault.time_ns - first.time_ns}
