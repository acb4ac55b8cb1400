"""The tests, with nothing installed beforehand. Paths are relative to the clone.

python3 scripts/test.py [PYTEST ARGUMENTS]
"""

import sys

from environment import ROOT, launch

EXTRAS = ["dev", "langgraph", "local", "mcp", "openai-agents", "otel", "pydantic-ai", "temporal"]

if __name__ == "__main__":
    launch(["-m", "pytest", *sys.argv[1:]], EXTRAS, ROOT)
