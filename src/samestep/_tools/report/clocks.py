"""A reading of the nodes' clocks, for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table

from samestep._protocol.clock import ClockReading
from samestep._protocol.phrases import name_time
from samestep._tools.report.views import plain


def show_clocks(reading: ClockReading) -> RenderableType:
    columns = "node", "offset", "within", "drift", "slowest out", "slowest in"
    table = Table(*columns, box=None, header_style="dim", pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    delays = sorted(reading.delays, key=lambda delay: delay.median_ns)
    outward = {delay.source: delay for delay in delays}
    inward = {delay.target: delay for delay in delays}
    for name, line in reading.lines.items():
        known = (f"{line.offset_ns:+,} ns", name_time(line.bound_ns), f"{line.drift * 1e6:+.3f} ppm") if line else ()
        slowest = [name_time(way[name].median_ns) if name in way else "-" for way in (outward, inward)]
        table.add_row(*map(plain, (name, *(known or ("not known", "-", "-")), *slowest)))
    method = "corrected over the mesh" if reading.is_mesh else "from pairs alone"
    return Group(plain(f"clocks against {reading.reference}, {method}", "bold"), table)
