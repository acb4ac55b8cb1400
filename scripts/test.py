"""The tests, with nothing installed beforehand. Paths are relative to the clone.

python3 scripts/test.py [PYTEST ARGUMENTS]
"""

import os
import sys

from environment import ROOT, launch

EXTRAS = [
    *("bedrock", "dev", "langgraph", "local", "mcp", "openai-agents"),
    *("otel", "postgres", "pydantic-ai", "temporal", "vertex", "web"),
]

if __name__ == "__main__":
    # Tests start many Python processes, and each would compile every module that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    launch(["-m", "pytest", *sys.argv[1:]], EXTRAS, ROOT)
