import re
from pathlib import Path

from teamrunner.core.state import MOVES


def test_the_manual_draws_exactly_the_moves_that_a_task_can_make():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(\w+) --> (\w+): (\w+)", page)) == {
        (source.name.lower(), target.name.lower(), move)
        for move, (sources, target) in MOVES.items()
        for source in sources
    }
