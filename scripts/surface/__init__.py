"""What teamrunner promises: its Python names, its command line and its JSON."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
LISTING = ROOT / "tests" / "surface" / "pinned.txt"
REFERENCE = ROOT / "docs" / "api.md"
COMMAND = "python -m scripts.surface"
