"""`teamrunner run` from a clone, with nothing installed beforehand.

python3 scripts/run.py "GOAL" --model local/medium
"""

import os
import sys

from environment import launch

if __name__ == "__main__":
    arguments = sys.argv[1:]
    # llama.cpp has no build for some machines, where hosted models should still work.
    words = [*arguments, os.environ.get("TEAMRUNNER_MODEL", "")]
    local = any(word.lower().lstrip().startswith(("local/", "--model=local/")) for word in words)
    # With -P, no file in the current folder can stand in for a module.
    launch(["-P", "-m", "teamrunner", "run", *arguments], ["local"] if local else [])
