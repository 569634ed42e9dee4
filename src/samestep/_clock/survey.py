"""Puts all nodes' sightings together. Pure."""

import math
from collections.abc import Iterator, Mapping

from samestep._clock import mesh, tree
from samestep._clock.gauge import FORGOTTEN_NS
from samestep._protocol.clock import ClockLine, Delay, Edge, Reading, Sightings


def survey(
    sightings: Mapping[str, Sightings], reference: str, now_ns: int, is_mesh: bool, fresh_s: float = 4.0
) -> Reading:
    """`now_ns` is on the reference's clock. A node that has said nothing for `fresh_s` has no delays."""
    # An edge from before either clock's last step says nothing of them now.
    edges = [
        (name, edge)
        for name, seen in sightings.items()
        for edge in seen.edges
        if edge.peer in sightings and sightings[edge.peer].era == edge.era
    ]
    links = [tree.Link(name, edge.peer, edge.line) for name, edge in edges]
    lines = tree.chain(links, reference, now_ns)
    ages_ns = {
        name: now_ns + line.offset_ns - sightings[name].now_ns for name, line in lines.items() if name in sightings
    }
    if is_mesh:
        lines = mesh.correct(lines, links, reference)
    delays = [
        delay for name, edge in edges if ages_ns.get(name, 0) < fresh_s * 1e9 for delay in _delays(name, edge, lines)
    ]
    return Reading(
        reference,
        now_ns,
        {name: lines.get(name) if ages_ns.get(name, 0) < 2 * FORGOTTEN_NS else None for name in sightings},
        tuple(delays),
        tuple(name for name, seen in sightings.items() if seen.has_nic_stamps),
        is_mesh,
    )


def _delays(name: str, edge: Edge, lines: Mapping[str, ClockLine]) -> Iterator[Delay]:
    shift_ns, bound_ns = 0, edge.line.bound_ns
    if (near := lines.get(name)) and (far := lines.get(edge.peer)):
        # On a path that has never been clear, other paths may know the offset better than its own probes do.
        at_ns = near.other_time(edge.line.at_ns)
        if (around_ns := near.bound_at(at_ns) + far.bound_at(at_ns)) < bound_ns:
            shift_ns, bound_ns = edge.line.offset_ns - (far.offset_at(at_ns) - near.offset_at(at_ns)), around_ns
    for source, target, transit, by_ns in (
        (name, edge.peer, edge.out, shift_ns),
        (edge.peer, name, edge.back, -shift_ns),
    ):
        if transit:
            yield Delay(
                source, target, max(0, transit.median_ns + by_ns), max(0, transit.most_ns + by_ns), math.ceil(bound_ns)
            )


def rebased(reading: Reading, reference: str) -> Reading:
    """Against another node, which must have a line."""
    base = reading.lines[reference]
    assert base
    now_ns, back = reading.time_ns + base.offset_ns, base.reversed()
    lines = {name: line and tree.follow(back, line) for name, line in reading.lines.items()}
    return Reading(
        reference, now_ns, lines | {reference: ClockLine(now_ns)}, reading.delays, reading.nic_stamped, reading.is_mesh
    )
