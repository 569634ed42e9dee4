"""Combines the reports of all nodes into one reading. Pure."""

import math
from collections.abc import Iterator, Mapping

from samestep._clock import mesh, tree
from samestep._clock.estimator import ESTIMATE_LIFETIME_NS
from samestep._protocol.clock import ClockLine, ClockReading, Delay, PeerOffset, ProbeReport


def survey(
    reports: Mapping[str, ProbeReport], reference: str, now_ns: int, is_mesh: bool, fresh_s: float = 4.0
) -> ClockReading:
    """`now_ns` is on the reference's clock. A node that has said nothing for `fresh_s` has no delays."""
    # An edge from before either clock's last step says nothing of them now.
    edges = [
        (name, edge)
        for name, report in reports.items()
        for edge in report.edges
        if edge.peer in reports and reports[edge.peer].era == edge.era
    ]
    links = [tree.ClockLink(name, edge.peer, edge.line) for name, edge in edges]
    lines = tree.chain(links, reference, now_ns)
    ages_ns = {name: now_ns + line.offset_ns - reports[name].now_ns for name, line in lines.items() if name in reports}
    if is_mesh:
        lines = mesh.correct(lines, links, reference)
    delays = [
        delay for name, edge in edges if ages_ns.get(name, 0) < fresh_s * 1e9 for delay in _delays(name, edge, lines)
    ]
    return ClockReading(
        reference,
        now_ns,
        {name: lines.get(name) if ages_ns.get(name, 0) < 2 * ESTIMATE_LIFETIME_NS else None for name in reports},
        tuple(delays),
        tuple(name for name, report in reports.items() if report.has_nic_stamps),
        is_mesh,
    )


def _delays(name: str, edge: PeerOffset, lines: Mapping[str, ClockLine]) -> Iterator[Delay]:
    shift_ns = 0
    bound_ns = edge.line.bound_ns
    near = lines.get(name)
    far = lines.get(edge.peer)
    if near and far:
        # On a path that has never been clear, other paths may know the offset better than its own probes do.
        at_ns = near.other_time(edge.line.at_ns)
        around_ns = near.bound_at(at_ns) + far.bound_at(at_ns)
        if around_ns < bound_ns:
            shift_ns = edge.line.offset_ns - (far.offset_at(at_ns) - near.offset_at(at_ns))
            bound_ns = around_ns
    for source, target, transit, by_ns in (
        (name, edge.peer, edge.out, shift_ns),
        (edge.peer, name, edge.back, -shift_ns),
    ):
        if transit:
            yield Delay(
                source, target, max(0, transit.median_ns + by_ns), max(0, transit.most_ns + by_ns), math.ceil(bound_ns)
            )


def rebased(reading: ClockReading, reference: str) -> ClockReading:
    """The same reading against another node, which must have a line."""
    base = reading.lines[reference]
    assert base
    now_ns = reading.time_ns + base.offset_ns
    back = base.reversed()
    lines = {name: line and tree.follow(back, line) for name, line in reading.lines.items()}
    return ClockReading(
        reference, now_ns, lines | {reference: ClockLine(now_ns)}, reading.delays, reading.nic_stamped, reading.is_mesh
    )
