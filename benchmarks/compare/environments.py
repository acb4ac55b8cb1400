"""A virtual environment for each library, made by uv under .venv-benchmarks."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".venv-benchmarks"

_OPENAI = "openai==3.77.0"
_LANGGRAPH = "langgraph==1.3.6"
_LANGCHAIN = [_LANGGRAPH, "langchain-openai==1.8.11", _OPENAI]
_MICROSOFT = ["agent-framework-core==1.26.0", "agent-framework-openai==1.18.2", _OPENAI]
# The least that each library's makers offer for calling an OpenAI model.
PINS = {
    "agno": ["agno==3.1.10", _OPENAI],
    "agent-framework": _MICROSOFT,
    "magentic": [*_MICROSOFT, "agent-framework-orchestrations==1.4.2"],
    "openai-agents": ["openai-agents==0.30.0", _OPENAI],
    "langgraph": _LANGCHAIN,
    "supervisor": [*_LANGCHAIN, "langchain==1.7.1"],
    "langgraph-sqlite": [_LANGGRAPH, "langgraph-checkpoint-sqlite==3.1.2"],
    "langgraph-postgres": [
        _LANGGRAPH,
        "langgraph-checkpoint-postgres==3.3.0",
        "psycopg[binary,pool]==3.3.11",
    ],
    "pydantic-ai": ["pydantic-ai-slim[openai]==2.85.0", _OPENAI],
    "crewai": ["crewai==1.15.44", "openai==2.54.0"],
    "aiohttp": ["aiohttp==3.14.5"],
}
# This holds the versions of all that those packages need in turn.
RELEASED_BEFORE = "2027-01-01T00:00:00Z"
_UV = "uv==0.13.15"

# A sample inherits no variable, so no key, proxy or tracing setting of the user's reaches it.
_VARIABLES = {
    "PATH": os.defpath,
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "ENABLE_INSTRUMENTATION": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OTEL_SDK_DISABLED": "true",
}


class Failed(Exception):
    """A step of the benchmark could not be done."""


@cache
def python_of(name: str) -> str:
    """Install what the environment lacks, and return its Python. Ours is the base install."""
    folder = HOME / name
    python = str(folder / "bin" / "python")
    print(f"Installing {name}", file=sys.stderr)
    _step(_uv(), "venv", "--quiet", "--allow-existing", "--python", sys.executable, str(folder))
    if name == "teamrunner":
        wanted = ["--reinstall-package", name, str(ROOT)]
    else:
        wanted = ["--exclude-newer", RELEASED_BEFORE, *PINS[name]]
    _step(_uv(), "pip", "install", "--quiet", "--exact", "--python", python, *wanted)
    return python


@cache
def installed(name: str, package: str) -> dict[str, Any]:
    """The package's version, and the size of its whole environment without bytecode."""
    (site,) = (HOME / name).glob("lib/*/site-packages")
    (record,) = site.glob(f"{package}-*.dist-info")
    files = (path for path in site.rglob("*") if path.is_file() and path.suffix != ".pyc")
    size = sum(path.stat().st_size for path in files)
    return {"version": record.stem.partition("-")[2], "installed_mb": size / 1e6}


def run_module(python: str, module: str, *arguments: object) -> dict[str, Any]:
    """Run a module in a new process with an empty home. Its last line is the JSON returned."""
    with tempfile.TemporaryDirectory() as home:
        ended = subprocess.run(
            [python, "-m", module, *map(str, arguments)],
            cwd=home,
            env=_VARIABLES | {"HOME": home, "TMPDIR": home, "PYTHONPATH": str(ROOT)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    if ended.returncode:
        command = " ".join(ended.args[2:])
        raise Failed(f"{command} ended with status {ended.returncode}\n{ended.stderr[-4_000:]}")
    return json.loads(ended.stdout.splitlines()[-1])


@cache
def _uv() -> str:
    own = HOME / "uv" / "bin"
    if found := shutil.which("uv") or shutil.which("uv", path=own):
        return found
    _step(sys.executable, "-m", "venv", str(own.parent))
    _step(str(own / "python"), "-m", "pip", "install", "--quiet", _UV)
    return str(own / "uv")


def _step(*command: str) -> None:
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        raise Failed(f"this failed: {' '.join(command)}")
