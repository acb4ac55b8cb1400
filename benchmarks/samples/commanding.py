"""A new process that is given a goal: `python -m benchmarks.samples.commanding WHO URL MODEL GOAL`.

WHO is `command`, for `teamrunner run`, or `script`, which only sends one request. The caller times
it from outside.
"""

import os
import sys

from benchmarks.samples.loopback import loopback_only


def command(url: str, model: str, goal: str) -> None:
    from teamrunner.cli import main

    os.environ["OPENAI_API_KEY"] = "not-a-real-key"
    sys.argv = ["teamrunner", "run", goal, "--model", f"openai/{model}", "--base-url", url]
    try:
        main()
    except SystemExit as ended:
        if ended.code:
            raise


def script(url: str, model: str, goal: str) -> None:
    import httpx

    # A bare `import pydantic` loads next to nothing.
    from pydantic import BaseModel  # noqa: F401

    request = {"model": model, "messages": [{"role": "user", "content": goal}]}
    httpx.post(f"{url}/chat/completions", json=request).raise_for_status()


if __name__ == "__main__":
    who, *arguments = sys.argv[1:]
    with loopback_only():
        {"command": command, "script": script}[who](*arguments)
    print("\n{}")
