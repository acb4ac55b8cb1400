"""The peers' table as an SVG of bars."""

from collections.abc import Iterator
from html import escape

from benchmarks.compare.entrants import BY_HAND, ENTRANTS, OURS
from benchmarks.compare.results import Results
from benchmarks.compare.tables import COLUMNS, number, smaller_sizes

TITLE = "CPU, memory, wall time and import time of teamrunner, six peers and code written by hand"

_NAMES, _PANEL, _BAR = 232, 164, 104
_TOP, _ROW = 44, 26
# A page's theme need not be the system's, so the picture brings its own background.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #0969da } .peer { fill: #818b98 } .hand { fill: #c8d1da }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 } .peer { fill: #9198a1 } .hand { fill: #4d5561 }
}
"""


def chart(results: Results) -> str:
    width, height = _NAMES + _PANEL * len(COLUMNS), _TOP + _ROW * len(ENTRANTS) + 34
    smaller = smaller_sizes(results)
    note = "Medians; shorter is better. A pointed bar is cut short."
    note += "".join(f" {name} ran at {size}." for name, size in smaller.items())
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{TITLE}</title><style>{_STYLE}</style>",
        f'<rect class="card" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        _text(16, height - 14, note, "note"),
    ]
    for place, entrant in enumerate(ENTRANTS):
        shapes.append(_text(16, _TOP + _ROW * place + 13, entrant.name, "bold" * (entrant is OURS)))
    for place, (head, source) in enumerate(COLUMNS.items()):
        medians = [results.median(*source, row=entrant.name) for entrant in ENTRANTS]
        shapes += _panel(_NAMES + _PANEL * place, head, medians)
    return "\n".join([*shapes, "</svg>\n"])


def _panel(left: int, head: str, medians: list[float]) -> Iterator[str]:
    # One far outlier would flatten every other bar.
    second, largest = sorted(medians)[-2:]
    scale = _BAR / min(largest, second * 1.25)
    yield _text(left, _TOP - 16, head, "bold")
    for place, (entrant, value) in enumerate(zip(ENTRANTS, medians, strict=True)):
        kind = "ours" if entrant is OURS else "hand" if entrant in BY_HAND else "peer"
        top, length = _TOP + _ROW * place, round(value * scale, 1)
        outline = f"h{length}v16" if length <= _BAR else f"h{_BAR - 8}l8 8l-8 8"
        yield f'<path class="{kind}" d="M{left} {top}{outline}H{left}z"/>'
        end = left + min(length, _BAR) + 5
        yield _text(end, top + 13, number(value), "bold" * (entrant is OURS))


def _text(x: float, y: float, words: str, kind: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" class="{kind}">{escape(words)}</text>'
