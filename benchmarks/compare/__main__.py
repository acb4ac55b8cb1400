"""Measure teamrunner beside its peers, and write the figures into docs/benchmarks.md.

It installs what it needs under .venv-benchmarks, and saves each sample there as it goes. Run again,
it goes on where it stopped; a part begins afresh if the code or the machine has changed.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.compare.chart import TITLE, chart
from benchmarks.compare.environments import HOME, ROOT, Failed
from benchmarks.compare.parts import parts
from benchmarks.compare.results import Results
from benchmarks.compare.sampling import current_setting, measure
from benchmarks.compare.tables import blocks, fill

PARTS = list(parts(quick=False))
PICTURE = "images/benchmarks.svg"


def write_page(results: Results, docs: Path) -> None:
    page = docs / "benchmarks.md"
    texts = blocks(results) | {"chart": f"![{TITLE}]({PICTURE})"}
    filled = fill(page.read_text(encoding="utf-8"), texts)
    (docs / PICTURE).write_text(chart(results), encoding="utf-8")
    page.write_text(filled, encoding="utf-8")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python3 -m benchmarks.compare", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    which.add_argument("--report", action="store_true", help="only write out the saved samples")
    parser.add_argument("--again", action="store_true", help="drop those parts' saved samples")
    parser.add_argument("--quick", action="store_true", help="small sizes; the docs are left alone")
    parser.add_argument("--repeats", type=int, help="samples of each case (5; 1 if quick)")
    parser.add_argument(
        "--patience",
        type=float,
        default=60,
        metavar="SECONDS",
        help="repeat no case whose samples have taken this long (60)",
    )
    options = parser.parse_args(argv)
    if options.repeats is None:
        options.repeats = 1 if options.quick else 5
    if options.repeats < 1 or not options.patience > 0:
        parser.error("--repeats and --patience must be above 0")
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    results = Results(HOME / ("quick.json" if options.quick else "results.json"))
    if not options.report:
        cases = parts(options.quick)
        if options.again:
            results.parts = {k: part for k, part in results.parts.items() if k not in options.only}
        for name in options.only:
            setting = current_setting()
            measure(results, name, cases[name], setting, options.repeats, options.patience)
    print("\n\n".join(blocks(results).values()), end="\n\n")
    if missing := [name for name in PARTS if not results.has(name)]:
        print(f"The docs are left alone until these parts are done: {' '.join(missing)}")
    elif options.quick:
        (HOME / "quick.svg").write_text(chart(results), encoding="utf-8")
        print(f"These sizes are too small to judge by. The chart is {HOME / 'quick.svg'}")
    else:
        write_page(results, ROOT / "docs")
        print(f"Wrote docs/benchmarks.md and docs/{PICTURE}")


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(f"error: {error}\nThe samples so far are saved: the same command goes on.")
    except KeyboardInterrupt:
        sys.exit(130)
