"""The speeds of a run as a small SVG bar chart. Each row has its own scale, from zero."""

from html import escape

from bench.speed.results import CONTENDERS, PEERD_ENGINES, QUANTIZE, SPEED_ROWS, Results

_WIDTH, _LABELS, _BARS, _LINE = 640, 160, 420, 18
_OURS, _THEIRS = "#1f6feb", "#9aa4af"


def svg_text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def svg_page(shapes: list[str], height: int) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def chart(results: Results, captions: list[str]) -> str:
    shapes, y = [], 4
    for caption in captions:
        shapes.append(svg_text(12, y := y + _LINE, caption))
    for row, title in SPEED_ROWS.items():
        if medians := results.medians(row):
            shapes.append(svg_text(12, y := y + _LINE + 10, title, 'font-weight="bold"'))
        for name, speed in medians.items():
            y += _LINE
            length, colour = (
                _BARS * speed / max(medians.values()),
                _OURS if name in (*QUANTIZE, *PEERD_ENGINES) else _THEIRS,
            )
            shapes += [
                svg_text(_LABELS - 8, y, CONTENDERS[name], 'text-anchor="end"'),
                f'<rect x="{_LABELS}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                svg_text(_LABELS + length + 6, y, f"{speed:.1f}"),
            ]
    return svg_page(shapes, y + 14)
