"""The wait, the bill and how often "done" is right, as an SVG of bars."""

import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.compare.entrants import OUR_TEAM, TEAMS
from benchmarks.compare.results import Results
from benchmarks.compare.tables import number

TITLE = "The wait and the bill for teamrunner and four peers, and how often its done work is right"
QUALITY = Path(__file__).parents[1] / "quality.json"

_NAMES, _PANEL, _BAR = 232, 300, 230
_WIDTH, _ROW = _NAMES + 2 * _PANEL, 26
_OUTCOMES = {"right": "done and right", "wrong": "done but wrong", "undone": "not done"}
# A page's theme need not be the system's, so the picture brings its own background.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.bold { font-weight: 600 } .note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #0969da } .peer { fill: #818b98 }
.right { fill: #1a7f37 } .wrong { fill: #cf222e } .undone { fill: #c8d1da }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 } .peer { fill: #9198a1 }
  .right { fill: #3fb950 } .wrong { fill: #f85149 } .undone { fill: #4d5561 }
}
"""


def chart(results: Results) -> str:
    top = 44
    shapes = [*_teams(results, top)]
    top += _ROW * len(TEAMS) + 68
    quality = json.loads(QUALITY.read_text(encoding="utf-8"))
    shapes += _quality(quality, top)
    height = top + _ROW * len(quality["ways"]) + 34
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{TITLE}</title><style>{_STYLE}</style>",
        f'<rect class="card" x=".5" y=".5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
    ]
    return "\n".join([*frame, *shapes, "</svg>\n"])


def _teams(results: Results, top: int) -> Iterator[str]:
    (tasks,) = results.sizes("team")
    yield _text(16, top - 16, f"A goal of {tasks} tasks", "bold")
    for place, team in enumerate(TEAMS):
        yield _text(16, top + _ROW * place + 13, team.name, "bold" * (team is OUR_TEAM))
    panels = ("The wait, seconds", "seconds", 1), ("The bill, k input tokens", "billed", 1e-3)
    for place, (head, figure, scale) in enumerate(panels):
        medians = [results.median("team", figure, row=team.name) * scale for team in TEAMS]
        yield from _panel(_NAMES + _PANEL * place, top, head, medians)
    note = (
        "A mock model; shorter is better, and a pointed bar is cut short. "
        "Only teamrunner reviews each result, and redoes every fifth."
    )
    yield _text(16, top + _ROW * len(TEAMS) + 12, note, "note")


def _panel(left: int, top: int, head: str, medians: list[float]) -> Iterator[str]:
    # One far outlier would flatten every other bar.
    second, largest = sorted(medians)[-2:]
    scale = _BAR / min(largest, second * 1.25)
    yield _text(left, top - 16, head, "bold")
    for place, (team, value) in enumerate(zip(TEAMS, medians, strict=True)):
        y, length = top + _ROW * place, round(value * scale, 1)
        outline = f"h{length}v16" if length <= _BAR else f"h{_BAR - 8}l8 8l-8 8"
        yield _bar(left, y, outline, "ours" if team is OUR_TEAM else "peer")
        yield _text(
            left + min(length, _BAR) + 5, y + 13, number(value), "bold" * (team is OUR_TEAM)
        )


def _quality(quality: dict, top: int) -> Iterator[str]:
    yield _text(16, top - 16, f"{quality['problems']} problems, {quality['model']}", "bold")
    yield _text(_NAMES, top - 16, 'How often "done" is right', "bold")
    scale = (_PANEL + _BAR - 80) / quality["problems"]
    for place, (way, counts) in enumerate(quality["ways"].items()):
        x, y = _NAMES, top + _ROW * place
        yield _text(16, y + 13, way, "")
        for outcome in _OUTCOMES:
            length = round(counts[outcome] * scale, 1)
            yield _bar(x, y, f"h{length - 1:g}v16", outcome)
            x += length
        right, done = counts["right"], counts["right"] + counts["wrong"]
        yield _text(x + 5, y + 13, f"{right / done:.0%}: {right} of {done}", "")
    y = top + _ROW * len(quality["ways"])
    for place, (outcome, words) in enumerate(_OUTCOMES.items()):
        yield _bar(_NAMES + 130 * place, y + 2, "h11v11", outcome)
        yield _text(_NAMES + 130 * place + 16, y + 12, words, "note")


def _bar(x: float, y: float, outline: str, kind: str) -> str:
    return f'<path class="{kind}" d="M{x:g} {y:g}{outline}H{x:g}z"/>'


def _text(x: float, y: float, words: str, kind: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" class="{kind}">{escape(words)}</text>'
