"""Speed against the number of machines: `python -m bench.machines.chart docs/machines.svg`.

It simulates 1 to 8 machines with the costs that `bench.machines` measured, and prints the simulated speeds
beside the real ones. Two figures are fitted to the `stream` row: what a turn costs outside the kernel on one
machine, and how much longer than nominal the link to the second is. The other rows are predictions.
Simulated machines share neither memory bandwidth nor a core with the proxy.
"""

import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from bench.machines.figures import RESULTS, Figures
from bench.machines.rows import CONTEXT, ROWS, TOKENS
from bench.machines.simulated import SIMULATED, Setting, simulate
from bench.report import duration, parser_for, print_heading, print_table
from bench.speed.chart import svg_page, svg_text

MACHINES = range(1, 9)
_COLOURS = dict(zip(SIMULATED, ("#1f6feb", "#c2570c", "#1a7f37", "#6e7781"), strict=True))
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 470, 66, 356
_LABEL_HEIGHT = 14


def setting_of(figures: Figures) -> Setting:
    if not (figures.costs and figures.script and set(SIMULATED) <= figures.rows.keys()):
        missing = [name for name in SIMULATED if name not in figures.rows] + ["costs"] * (not figures.costs)
        sys.exit(f"first run: python -m bench.machines --only {' '.join(missing)}")
    one, two = (figures.rows["stream"].speeds[layout] for layout in ROWS["stream"].layouts)
    added = statistics.median(1 / split - 1 / whole for whole, split in zip(one, two, strict=True))
    kernel = figures.costs.turn([(CONTEXT + TOKENS // 2, 1)], figures.costs.blocks, 1)
    outside = max(0, 1 / statistics.median(one) - kernel)
    sending = 4 * figures.costs.width / figures.link.bytes_per_second
    link = figures.link._replace(round_trip=max(figures.link.round_trip, added - outside - sending))
    return Setting(figures.costs, outside, link, figures.script)


def draw(simulated: Mapping[str, list[float]], measured: Mapping[str, float], caption: str) -> str:
    """Of speeds against one machine's: `simulated` for each number of machines, and `measured` for two."""
    highest = int(max(*map(max, simulated.values()), *measured.values())) + 1

    def x(machines: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (machines - 0.7) / (MACHINES[-1] - 0.7)

    def y(ratio: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * ratio / highest

    def dot(across: float, down: float, colour: str, *, filled: bool) -> str:
        look = f'r="4.5" fill="{colour}"' if filled else f'r="2.5" fill="white" stroke="{colour}"'
        return f'<circle cx="{across:.1f}" cy="{down:.1f}" {look}/>'

    shapes = [svg_text(12, 22, "Speed, against one machine", 'font-weight="bold"'), svg_text(12, 40, caption)]
    for ratio in range(highest + 1):
        shapes.append(f'<path d="M{_LEFT} {y(ratio):.1f}H{_RIGHT}" stroke="#e4e7eb"/>')
        shapes.append(
            svg_text(_LEFT - 8, y(ratio) + 4, f"{ratio}\N{MULTIPLICATION SIGN}", 'text-anchor="end"')
        )
    shapes += [svg_text(x(count), _BOTTOM + 18, str(count), 'text-anchor="middle"') for count in MACHINES]
    shapes.append(svg_text(x(4.5), _BOTTOM + 36, "Machines, of one core each", 'text-anchor="middle"'))
    label = 0.0
    for name in sorted(simulated, key=lambda name: -simulated[name][-1]):
        colour, points = (
            _COLOURS[name],
            [(x(n), y(r)) for n, r in zip(MACHINES, simulated[name], strict=True)],
        )
        line = " ".join(f"{across:.1f},{down:.1f}" for across, down in points)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-dasharray="5 3"/>')
        shapes += [dot(*point, colour, filled=False) for point in points]
        label = max(label + _LABEL_HEIGHT, points[-1][1] + 4)
        shapes.append(svg_text(_RIGHT + 10, label, ROWS[name].title, f'fill="{colour}"'))
    shapes += [dot(x(2), y(ratio), _COLOURS[name], filled=True) for name, ratio in measured.items()]
    for row, word in enumerate(("Measured", "Simulated"), 1):
        shapes.append(dot(_LEFT + 16, _TOP + 16 * row, "#24292f", filled=word == "Measured"))
        shapes.append(svg_text(_LEFT + 28, _TOP + 16 * row + 4, word))
    return svg_page(shapes, _BOTTOM + 48)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="JSON")
    options = parser.parse_args()
    figures = Figures.read(options.results)
    setting = setting_of(figures)
    speeds = {name: [simulate(name, count, setting) for count in MACHINES] for name in SIMULATED}
    caption = f"{figures.model.rpartition('/')[2]} in int8, {figures.link}"
    print_heading(f"{caption}; fitted: {duration(setting.turn_seconds)} a turn and {setting.link}")
    print_table(
        ["Simulated tokens a second", *map(str, MACHINES), "Real 1", "Real 2"],
        (
            [ROWS[name].title, *(f"{speed:.1f}" for speed in [*speeds[name], *real])]
            for name in SIMULATED
            for real in [map(figures.rows[name].median, ROWS[name].layouts[:2])]
        ),
    )
    simulated = {name: [speed / each[0] for speed in each] for name, each in speeds.items()}
    measured = {name: statistics.median(figures.rows[name].ratios(ROWS[name].layouts[1])) for name in speeds}
    options.svg.write_text(draw(simulated, measured, caption))


if __name__ == "__main__":
    main()
