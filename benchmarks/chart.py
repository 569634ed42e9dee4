"""Progress against time, as an SVG file."""

from xml.sax.saxutils import escape

WIDTH = 760
HEIGHT = 360
LEFT = 60
TOP = 40
RIGHT = 20
BOTTOM = 44
COLOURS = ["#888888", "#d55e00", "#cc79a7", "#0072b2"]


def _ticks(most):
    gap = next(size * 10**power for power in range(-2, 9) for size in (1, 2, 5) if most / (size * 10**power) <= 8)
    return [gap * count for count in range(int(most / gap) + 1)]


def _corners(points, least_s):
    """Leaves out the points of steady progress."""
    kept = points[:1]
    for before, point, after in zip(points, points[1:], points[2:], strict=False):
        if point[0] - kept[-1][0] > least_s or max(point[0] - before[0], after[0] - point[0]) > 1:
            kept.append(point)
    return [*kept, points[-1]]


def draw(lines, title):
    """`lines` has, for each name, points of seconds and steps."""
    most_s, most_steps = (max(point[axis] for points in lines.values() for point in points) for axis in (0, 1))

    def x(seconds):
        return round(LEFT + seconds / most_s * (WIDTH - LEFT - RIGHT), 1)

    def y(step):
        return round(HEIGHT - BOTTOM - step / most_steps * (HEIGHT - TOP - BOTTOM), 1)

    def text(left, top, words, anchor="start", colour="#333333"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', text(LEFT, 22, title)]
    for step in _ticks(most_steps):
        parts.append(f'<path d="M{x(0)} {y(step)}H{x(most_s)}" stroke="#e5e5e5"/>')
        parts.append(text(LEFT - 8, y(step) + 4, f"{step:,}", "end"))
    parts += [text(x(60 * minute), y(0) + 18, f"{minute:g}", "middle") for minute in _ticks(most_s / 60)]
    parts.append(text(x(most_s / 2), HEIGHT - 8, "minutes", "middle"))
    for index, ((name, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        (_, held) = points[0]
        path = []
        for seconds, step in _corners(points, most_s / 150):
            path += [f"{x(seconds)},{y(held)}"] * (step < held) + [f"{x(seconds)},{y(step)}"]
            held = step
        parts.append(f'<polyline points="{" ".join(path)}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(LEFT + 14, TOP + 20 + 18 * index, f"{name}: {points[-1][0] / 60:.1f} min", colour=colour))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])
