"""A reading of the nodes' clocks, for a terminal."""

from rich.console import Group, RenderableType

from samestep._protocol.clock import ClockReading
from samestep._protocol.phrases import name_time
from samestep._tools.report.views import plain, table


def show_clocks(reading: ClockReading) -> RenderableType:
    shown = table("node", "offset", "within", "drift", "slowest out", "slowest in")
    delays = sorted(reading.delays, key=lambda delay: delay.median_ns)
    outward = {delay.source: delay for delay in delays}
    inward = {delay.target: delay for delay in delays}
    for name, line in reading.lines.items():
        clock = ("not known", "-", "-")
        if line:
            clock = (f"{line.offset_ns:+,} ns", name_time(line.bound_ns), f"{line.drift * 1e6:+.3f} ppm")
        slowest = [name_time(way[name].median_ns) if name in way else "-" for way in (outward, inward)]
        shown.add_row(*map(plain, (name, *clock, *slowest)))
    method = "corrected over the mesh" if reading.is_mesh else "from pairs alone"
    return Group(plain(f"clocks against {reading.reference}, {method}", "bold"), shown)
