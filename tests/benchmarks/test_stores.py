"""The stores' benchmark at small sizes, from its samples to the page."""

import asyncio
import re
import sys

import pytest

from benchmarks import stores
from benchmarks.compare.environments import ROOT
from benchmarks.compare.results import Results
from benchmarks.compare.tables import fill
from benchmarks.samples import storing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the gauges read /proc"),
]
# The arguments of each part's sample, which raises unless its work was done.
SMALL = {
    "waiting": (20,),
    "connections": (10,),
    "cpu": ("ours", 2, 2, 10, 4),
    "listing": (1_100,),
    "following": (3, 10, 0.01),
}


def test_the_samples_give_all_that_the_page_needs(postgres_server, tmp_path):
    results, setting = Results(tmp_path / "none"), dict.fromkeys(("date", "commit", "machine"))
    for part, cases in stores.parts(str, quick=True).items():
        taken = asyncio.run(storing.SAMPLES[part](postgres_server.new_database(), *SMALL[part]))
        samples = [case.label | taken for case in cases]
        results.parts[part] = {"setting": setting, "samples": samples, "done": True}
    (seen,) = results.samples("connections")
    assert 2 <= seen["most"] <= seen["ever"] <= 20

    page, texts = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8"), stores.blocks(results)
    assert set(re.findall(r"<!-- measured: (stores-\w+)", page)) == texts.keys()
    # Every engine has our figures here, so none of the three loads is at a third.
    assert fill(page, texts).count("| 1.000 | at most 0.333 | **no** |") == 3
